// A connection to the daemon: the greeting, and one reply for each command.

#include "connection.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "process.h"

enum {
	BRIEF_WAIT_NS = 100 * 1000,
	// A yield that lasts this long has given a time slice to a busy process.
	CROWDED_NS = 1000 * 1000,
	// The process then sleeps for its replies, for this many times as long as that took.
	CROWDED_PAUSES = 50,
};

union rights {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(sizeof(((struct exchange *)0)->received))];
};

static int dial(void)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	int len = snprintf(address.sun_path, sizeof(address.sun_path), "%s/" SOCKET_NAME, run_dir());
	if (len < 0 || (size_t)len >= sizeof(address.sun_path)) {
		notice(RUN_DIR_VARIABLE " is too long for a socket's address: %s", run_dir());
		return -ENAMETOOLONG;
	}
	int fd = REAL(socket)(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
	if (fd < 0)
		return -errno;
	if (TEMP_FAILURE_RETRY(REAL(connect)(fd, (struct sockaddr *)&address, sizeof(address))) == 0)
		return fd_make_private(fd);

	int error = errno;
	REAL(close)(fd);
	if (error == EACCES) {
		notice("no permission for %s; join the group that roced's \"group\" setting names, and log in again",
		       address.sun_path);
		return -EACCES;
	}
	notice("nothing listens on %s (%s); start roced, or set " RUN_DIR_VARIABLE " to its run directory",
	       address.sun_path, strerrordesc_np(error));
	return -ENODEV;
}

static ssize_t send_command(int socket, const struct exchange *x)
{
	union rights rights = {0};
	struct iovec part = {(void *)x->command, x->command_len};
	struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
	if (x->sending > 0) {
		size_t bytes = x->sending * sizeof(int);
		rights.header = (struct cmsghdr){.cmsg_len = CMSG_LEN(bytes), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
		memcpy(rights.bytes + CMSG_LEN(0), x->send, bytes);
		message.msg_control = &rights;
		message.msg_controllen = CMSG_SPACE(bytes);
	}
	return TEMP_FAILURE_RETRY(sendmsg(socket, &message, MSG_NOSIGNAL));
}

// Most replies come sooner than an idle core wakes, so the thread keeps its core for a moment,
// and offers it to the daemon meanwhile.
static ssize_t await_message(int socket, struct msghdr *message)
{
	static _Atomic uint64_t crowded_until;
	uint64_t start = now_ns();
	for (uint64_t now = start; now >= crowded_until && now - start < BRIEF_WAIT_NS;) {
		uint64_t before = now;
		sched_yield();
		now = now_ns();
		if (now - before > CROWDED_NS)
			crowded_until = now + (now - before) * CROWDED_PAUSES;
		ssize_t got = REAL(recvmsg)(socket, message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
		if (got >= 0 || errno != EAGAIN)
			return got;
	}
	return TEMP_FAILURE_RETRY(REAL(recvmsg)(socket, message, MSG_CMSG_CLOEXEC));
}

static int receive_reply(struct connection *c, struct exchange *x)
{
	union rights rights;
	struct reply_header header;
	struct iovec parts[] = {{&header, sizeof(header)}, {x->data, sizeof(x->data)}};
	struct msghdr message = {
		.msg_iov = parts, .msg_iovlen = COUNT(parts), .msg_control = &rights, .msg_controllen = sizeof(rights)};
	ssize_t got = await_message(c->socket, &message);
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
	if (header.errno_ == 0)
		return message.msg_flags & MSG_CTRUNC ? -EMFILE : 0;

	// Libraries probe with commands that they expect to fail, so most refusals pass in silence.
	int error = (int)header.errno_;
	if (x->explain || error == ENOMEM || error == EMFILE || (debugging() && error != EAGAIN))
		notice("%.*s", (int)(rest - x->data_len), x->data + x->data_len);
	return -error;
}

int connection_exchange_locked(struct connection *c, struct exchange *x)
{
	x->data_len = 0;
	x->receiving = 0;
	if (send_command(c->socket, x) < 0) {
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

void close_received(struct exchange *x)
{
	while (x->receiving > 0)
		REAL(close)(x->received[--x->receiving]);
}

int connection_refuse_child(void)
{
	notice("a forked child cannot use its parent's RDMA objects; open the device again after the fork");
	return -EACCES;
}

int connection_lock(struct connection *c, int *cancel_state)
{
	int result = c->pid == getpid() ? connection_check(c) : connection_refuse_child();
	if (result < 0)
		return result;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, cancel_state);
	pthread_mutex_lock(&c->lock);
	if (!c->closed)
		return 0;
	connection_unlock(c, *cancel_state);
	return -EIO;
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

int connection_open(struct connection *c, const struct greeting *greeting, struct exchange *x)
{
	int socket = dial();
	if (socket < 0)
		return socket;
	*c = (struct connection){
		.pid = getpid(), .fork_depth = fork_depth, .lock = PTHREAD_MUTEX_INITIALIZER, .socket = socket, .twin = -1};

	struct {
		struct hello hello;
		struct hello_witness witness;
	} message = {{PROTOCOL_MAGIC, PROTOCOL_VERSION, greeting->kind, greeting->features, ""}, {greeting->witness}};
	memcpy(message.hello.device, greeting->device, strnlen(greeting->device, sizeof(message.hello.device)));
	x->command = &message;
	x->command_len = greeting->features & FEATURE_WITNESS ? sizeof(message) : sizeof(message.hello);
	x->explain = true;
	int result = connection_exchange_locked(c, x);
	x->command = NULL;
	if (result == 0 && (x->data_len < sizeof(c->welcome) || x->receiving == 0))
		result = -EPROTO;
	if (result == 0) {
		int twin = REAL(fcntl)(x->received[0], F_DUPFD_CLOEXEC, 0);
		result = twin < 0 ? -errno : fd_make_private(twin);
	}
	if (result < 0) {
		close_received(x);
		fd_close_private(socket);
		return result;
	}
	c->twin = result;
	memcpy(&c->welcome, x->data, sizeof(c->welcome));
	return 0;
}

void connection_lose(struct connection *c)
{
	static _Atomic bool told;
	if (!atomic_exchange(&c->lost, true) && !atomic_exchange(&told, true))
		notice("the daemon has stopped, or has removed the device; its log has the cause");
}

void connection_end(struct connection *c)
{
	pthread_mutex_lock(&c->lock);
	bool ended = atomic_exchange(&c->closed, true);
	c->lost = true;
	pthread_mutex_unlock(&c->lock);
	if (ended)
		return;

	// The kernel has freed a file's ports and objects when close returns, and programs rely on it.
	char byte;
	shutdown(c->socket, SHUT_WR);
	TEMP_FAILURE_RETRY(recv(c->socket, &byte, 1, 0));
	shutdown(c->socket, SHUT_RDWR);
}

void connection_release(struct connection *c)
{
	fd_close_private(c->socket);
	fd_close_private(c->twin);
	pthread_mutex_destroy(&c->lock);
}
