// A connection to the daemon: the hello, and one reply for each command.

#include "daemon/connection.h"

#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "memory/canary.h"
#include "memory/proc_mem.h"
#include "util/msan.h"
#include "util/process.h"

enum { REPEAT_AFTER_NS = 1000 * 1000 };

union rights {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(sizeof(((struct exchange *)0)->received))];
};

static int dial(private_fd *home, enum fd_heredity heredity)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	int len = snprintf(address.sun_path, sizeof(address.sun_path), "%s/" SOCKET_NAME, settings()->run_dir);
	if (len < 0 || (size_t)len >= sizeof(address.sun_path)) {
		notice(RUN_DIR_ENV " is too long for a socket's address: %s", settings()->run_dir);
		return -ENAMETOOLONG;
	}
	int fd = REAL(socket)(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
	if (fd < 0)
		return -errno;
	if (TEMP_FAILURE_RETRY(REAL(connect)(fd, (struct sockaddr *)&address, sizeof(address))) == 0)
		return fd_make_private(home, fd, heredity);

	int error = errno;
	REAL(close)(fd);
	if (error == EACCES) {
		notice("no permission for %s; join the group that roced's \"group\" setting names, and log in again",
		       address.sun_path);
		return -EACCES;
	}
	errno = error;
	notice("nothing listens on %s (%m); start roced, or set " RUN_DIR_ENV " to its run directory", address.sun_path);
	return -ENODEV;
}

ssize_t send_message(int socket, struct iovec head, struct iovec rest, const int *fds, size_t count)
{
	union rights rights = {0};
	struct iovec parts[] = {head, rest};
	struct msghdr message = {.msg_iov = parts, .msg_iovlen = COUNT(parts)};
	if (count > 0) {
		rights.header = (struct cmsghdr){.cmsg_len = CMSG_LEN(count * sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
		memcpy(rights.bytes + CMSG_LEN(0), fds, count * sizeof(int));
		message.msg_control = &rights;
		message.msg_controllen = CMSG_SPACE(count * sizeof(int));
	}
	return TEMP_FAILURE_RETRY(SYSCALL(sendmsg, socket, &message, MSG_NOSIGNAL));
}

static ssize_t send_command(int socket, const struct exchange *x)
{
	struct ib_uverbs_cmd_hdr header = {x->number, (sizeof(header) + x->command_len) / 4, sizeof(x->data) / 4};
	return send_message(socket, (struct iovec){&header, x->number ? sizeof(header) : 0}, (struct iovec){(void *)x->command, x->command_len}, x->send, x->sending);
}

static const private_fd *command_socket(const struct connection *c)
{
	return c->own >= 0 ? &c->own : &c->first;
}

static void explain_refusal(int error, const char *text, size_t len)
{
	static _Atomic bool told; // libibverbs and librdmacm try several connections
	static const char of_version_1[] = "roced speaks 1;"; // such a daemon names no release
	if (error == EPROTONOSUPPORT && atomic_exchange(&told, true))
		return;
	if (error == EPROTONOSUPPORT && memmem(text, len, of_version_1, strlen(of_version_1)))
		notice("the client is from release " RELEASE " (protocol %d), and the daemon from release " LAST_RELEASE_OF_VERSION1
		       " or earlier (protocol 1); upgrade roced to the client's release, and restart it", PROTOCOL_VERSION);
	else
		notice("%.*s", (int)len, text);
}

static int receive_reply(struct connection *c, struct exchange *x)
{
	union rights rights;
	struct reply_header header;
	struct iovec room = x->long_data.iov_base ? x->long_data : (struct iovec){x->data, sizeof(x->data)};
	struct iovec parts[] = {{&header, sizeof(header)}, room};
	struct msghdr message = {
		.msg_iov = parts, .msg_iovlen = COUNT(parts), .msg_control = &rights, .msg_controllen = sizeof(rights)};
	ssize_t got = TEMP_FAILURE_RETRY(REAL(recvmsg)(*command_socket(c), &message, MSG_CMSG_CLOEXEC));
	if (got < (ssize_t)sizeof(header)) {
		connection_lose(c);
		return -EIO;
	}
	if (message.msg_controllen >= CMSG_LEN(0) && rights.header.cmsg_type == SCM_RIGHTS) {
		x->receiving = (rights.header.cmsg_len - CMSG_LEN(0)) / sizeof(int);
		if (x->receiving > COUNT(x->received))
			x->receiving = COUNT(x->received);
		memcpy(x->received, rights.bytes + CMSG_LEN(0), x->receiving * sizeof(int));
	}
	size_t rest = got - sizeof(header);
	if (header.data_len > rest)
		return -EPROTO;
	x->data_len = header.data_len;
	msan_note_written(room.iov_base, rest);
	x->accepted = header.errno_ == 0;
	if (x->accepted)
		return message.msg_flags & MSG_CTRUNC ? -EMFILE : 0;

	// Libraries probe with commands that they expect to fail, so most refusals pass in silence.
	int error = (int)header.errno_;
	if (error == EINPROGRESS)
		return -error;
	if (x->explain || error == ENOMEM || error == EMFILE || (settings()->debugging && error != EAGAIN))
		explain_refusal(error, (char *)room.iov_base + x->data_len, rest - x->data_len);
	return -error;
}

// The daemon serves a busy connection on the client's core. If this message is lost, so is the command after it.
static void note_core(struct connection *c)
{
	const uint32_t message[] = {CMD_NOTE_CORE, sched_getcpu()};
	if (message[1] + 1 != c->core)
		send_command(*command_socket(c), &(struct exchange){.command = message, .command_len = sizeof(message)});
	c->core = message[1] + 1;
}

static int exchange_once(struct connection *c, struct exchange *x)
{
	UNCHECKED_BY_MSAN;
	x->data_len = 0;
	x->receiving = 0;
	if (send_command(*command_socket(c), x) < 0) {
		if (errno != EPIPE && errno != ECONNRESET)
			return -errno;
		connection_lose(c);
		return -EIO;
	}
	int result = receive_reply(c, x);
	if (result < 0)
		close_received(x);
	return result;
}

int connection_exchange_locked(struct connection *c, struct exchange *x)
{
	if (c->lost)
		return -EIO;
	note_core(c);
	int result = exchange_once(c, x);
	while (result == -EINPROGRESS) {
		pthread_mutex_unlock(&c->lock);
		nanosleep(&(struct timespec){.tv_nsec = REPEAT_AFTER_NS}, NULL);
		pthread_mutex_lock(&c->lock);
		result = c->closed ? -EIO : exchange_once(c, x);
	}
	return result;
}

void close_received(struct exchange *x)
{
	while (x->receiving > 0)
		REAL(close)(x->received[--x->receiving]);
}

static int send_hello(struct connection *c, const char *device, bool with_memory, struct exchange *x)
{
	UNCHECKED_BY_MSAN;
	struct hello hello = {.magic = PROTOCOL_MAGIC, .version = PROTOCOL_VERSION, .release = RELEASE, .kind = c->kind};
	c->core = 0;
	hello.trace = settings()->trace_token;
	memcpy(hello.device, device, strnlen(device, sizeof(hello.device)));
	if (with_memory && own_memory_open(x->send)) {
		x->sending = 2;
		hello.canary = canary_address();
	}
	x->command = &hello;
	x->command_len = sizeof(hello);
	x->explain = true;
	int result = exchange_once(c, x);
	x->command = NULL;
	while (x->sending > 0)
		REAL(close)(x->send[--x->sending]);
	return result;
}

// Sends the daemon a new socket through the first one, which takes neither a path nor a permission.
static int join(struct connection *c, bool with_memory)
{
	int pair[2];
	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair) < 0)
		return -errno;
	const uint32_t command = CMD_JOIN;
	struct exchange x = {.command = &command, .command_len = sizeof(command), .send = {pair[1]}, .sending = 1};
	bool sent = send_command(c->first, &x) >= 0;
	REAL(close)(pair[1]);
	fd_close_private(&c->own);
	int result = fd_make_private(&c->own, pair[0], FD_LOST_BY_CHILD);
	x.sending = 0;
	if (result == 0)
		result = send_hello(c, "", with_memory && sent, &x);
	if (result == 0)
		c->pid = getpid();
	else
		fd_close_private(&c->own);
	return result;
}

int connection_lock(struct connection *c, int *cancel_state)
{
	int result = 0;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, cancel_state);
	pthread_mutex_lock(&c->lock);
	if (c->closed)
		result = -EIO;
	else if (c->pid != getpid() && !c->lost)
		result = join(c, c->kind == FILE_VERBS);
	if (c->lost && !c->closed) // the exchange reports it, unless the caller has a better answer
		result = 0;
	if (result < 0)
		connection_unlock(c, *cancel_state);
	return result;
}

void connection_unlock(struct connection *c, int cancel_state)
{
	pthread_mutex_unlock(&c->lock);
	pthread_setcancelstate(cancel_state, NULL);
}

int connection_exchange(struct connection *c, struct exchange *x)
{
	int cancel_state;
	int result = connection_lock(c, &cancel_state);
	if (result < 0)
		return result;
	result = connection_exchange_locked(c, x);
	connection_unlock(c, cancel_state);
	return result;
}

static struct connection unconnected(uint32_t kind)
{
	return (struct connection){
		.kind = kind, .pid = getpid(), .forks_before = fork_count, .first = -1, .own = -1, .twin = -1, .lock = PTHREAD_MUTEX_INITIALIZER};
}

int connection_open(struct connection *c, uint32_t kind, const char *device, struct exchange *x)
{
	*c = unconnected(kind);
	int result = dial(&c->first, FD_KEPT_BY_CHILD);
	if (result == 0)
		result = send_hello(c, device, kind == FILE_VERBS, x);
	if (result == 0 && (x->data_len < sizeof(c->welcome) || x->receiving == 0))
		result = -EPROTO;
	if (result == 0)
		result = fd_make_private(&c->twin, REAL(fcntl)(x->received[0], F_DUPFD_CLOEXEC, 0), FD_KEPT_BY_CHILD);
	if (result < 0) {
		close_received(x);
		connection_release(c);
		return result;
	}
	memcpy(&c->welcome, x->data, sizeof(c->welcome));
	return 0;
}

int connection_reopen(struct connection *c, struct exchange *x)
{
	struct connection fresh;
	int result = connection_open(&fresh, c->kind, "", x);
	if (result < 0)
		return result;
	REAL(fcntl)(fresh.twin, F_SETFL, REAL(fcntl)(c->twin, F_GETFL));
	fd_close_private(&c->own);
	fd_move_private(&c->first, &fresh.first);
	fd_move_private(&c->twin, &fresh.twin);
	c->pid = fresh.pid;
	c->forks_before = fresh.forks_before;
	c->welcome = fresh.welcome;
	c->core = 0;
	c->lost = false;
	return 0;
}

int connection_ask(struct exchange *x)
{
	UNCHECKED_BY_MSAN;
	int cancel_state;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	struct connection c = unconnected(FILE_LIST);
	int result = dial(&c.own, FD_LOST_BY_CHILD);
	if (result == 0)
		result = send_hello(&c, "", false, &(struct exchange){0});
	x->explain = true;
	if (result == 0)
		result = exchange_once(&c, x);
	connection_release(&c);
	pthread_setcancelstate(cancel_state, NULL);
	return result;
}

void connection_lose(struct connection *c)
{
	static _Atomic bool told;
	if (!atomic_exchange(&c->lost, true) && !c->closed && !atomic_exchange(&told, true))
		notice("the daemon has stopped, or has removed the device; its log has the cause");
}

// The kernel has freed a file's ports and objects when its last close returns, and programs rely on it.
// The daemon closes a socket only after that. A child that has given no command does not wait.
static void await_end(struct connection *c)
{
	if (c->pid != getpid())
		return;
	if (c->forks_before != fork_count || c->own >= 0) { // another process may have the first socket
		if (c->own < 0 && !c->lost)
			join(c, false);
		fd_close_private(&c->first);
	}
	char byte;
	shutdown(*command_socket(c), SHUT_WR);
	TEMP_FAILURE_RETRY(REAL(recv)(*command_socket(c), &byte, 1, 0));
}

void connection_end(struct connection *c)
{
	pthread_mutex_lock(&c->lock);
	if (!atomic_exchange(&c->closed, true))
		await_end(c);
	c->lost = true;
	fd_close_private(&c->first);
	fd_close_private(&c->own);
	pthread_mutex_unlock(&c->lock);
}

void connection_release(struct connection *c)
{
	fd_close_private(&c->first);
	fd_close_private(&c->own);
	fd_close_private(&c->twin);
	pthread_mutex_destroy(&c->lock);
}

void connection_forked(void *connection)
{
	struct connection *c = connection;
	c->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	c->pid = 0; // in a new PID namespace, the child can have its parent's number
}

void connections_join(void)
{
	for (int fd = fd_next_known(0, INT_MAX); fd >= 0; fd = fd_next_known(fd + 1U, INT_MAX)) {
		struct file *file = file_get(fd);
		int cancel_state;
		if (file && file->ops->device_node && connection_lock(file->object, &cancel_state) == 0)
			connection_unlock(file->object, cancel_state);
		if (file)
			file_put(file);
	}
}
