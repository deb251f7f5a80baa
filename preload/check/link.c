// A process's connection to its checker.

#include "check/link.h"

#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include "check/valgrind.h"
#include "daemon/connection.h"

enum { MAX_DESCRIPTORS = 3 };

PER_THREAD volatile unsigned check_inside;

static struct sockaddr_un address = {.sun_family = AF_UNIX};
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static private_fd checker = -1;
static _Atomic bool checked; // also in a forked child, which connects when it first has something to say
static uint64_t process_id;

static void dial(void);

static void copy_address(void)
{
	setting("ROCED_CHECK", address.sun_path, sizeof(address.sun_path));
}

// The variable is copied, because programs clear their environment.
__attribute__((constructor)) static void read_address(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, copy_address);
}

bool check_connected(void)
{
	return checked;
}

// The system calls are raw, since a post must not become a cancellation point.
static bool send_locked(const struct check_message *message, const void *payload, size_t length, const int *fds, size_t count)
{
	valgrind_quiet(true); // commands have padding
	long sent = send_message(checker, (struct iovec){(void *)message, sizeof(*message)}, (struct iovec){(void *)payload, length}, fds, count);
	valgrind_quiet(false);
	char reply = 0;
	if (sent > 0 && message->waits)
		TEMP_FAILURE_RETRY(REAL(syscall)(SYS_read, checker, &reply, 1));
	return reply;
}

bool check_send(struct check_message message, const void *payload, size_t length, int fd)
{
	if (!checked)
		return false;
	KEEP_ERRNO;
	check_inside++;
	pthread_mutex_lock(&lock);
	if (checker < 0 && checked)
		dial();
	bool reply = checked && send_locked(&message, payload, length, &fd, fd >= 0);
	pthread_mutex_unlock(&lock);
	check_inside--;
	return reply;
}

static void send_hello(void)
{
	char names[512];
	char host[HOST_NAME_MAX + 1] = "";
	gethostname(host, sizeof(host));
	int length = snprintf(names, sizeof(names), "%.255s%c%s%c%.63s", settings()->run_dir, 0, host, 0, program_invocation_short_name);
	int fds[MAX_DESCRIPTORS] = {REAL(fcntl)(STDERR_FILENO, F_DUPFD_CLOEXEC, 0)};
	if (fds[0] < 0)
		fds[0] = REAL(open)("/dev/null", O_WRONLY | O_CLOEXEC);
	fds[1] = REAL(open)("/proc/self/maps", O_RDONLY | O_CLOEXEC);
	fds[2] = REAL(open)("/proc/self/mem", O_RDONLY | O_CLOEXEC);
	size_t count = 0;
	while (count < COUNT(fds) && fds[count] >= 0)
		count++;
	uint64_t parent = process_id;
	process_id = now_ns() ^ (uint64_t)getpid() << 40;
	struct stat dir = {0};
	REAL(stat)(settings()->run_dir, &dir);
	struct check_message hello = {.kind = CHECK_HELLO, .waits = true, .hello = {.id = process_id, .parent_id = parent, .run_dir_device = dir.st_dev, .run_dir_inode = dir.st_ino}};
	send_locked(&hello, names, length + 1, fds, count);
	for (size_t i = 0; i < COUNT(fds); i++)
		if (fds[i] >= 0)
			REAL(close)(fds[i]);
}

// The child has lost the descriptor, as it does every private one.
static void in_child(void)
{
	lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	checker = -1;
}

static void report_exit(__attribute__((unused)) int status, __attribute__((unused)) void *unused)
{
	if (checker >= 0)
		check_ask((struct check_message){.kind = CHECK_EXIT});
}

// A handler that is added now runs after the destructors of all libraries, which may still destroy objects.
__attribute__((destructor)) static void prepare_exit(void)
{
	if (checker >= 0)
		on_exit(report_exit, NULL);
}

static void dial(void)
{
	static bool follows_forks;
	if (!follows_forks)
		follows_forks = pthread_atfork(NULL, NULL, in_child) == 0;
	int fd = REAL(socket)(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
	if (fd >= 0 && TEMP_FAILURE_RETRY(REAL(connect)(fd, (struct sockaddr *)&address, sizeof(address))) == 0) {
		checked = fd_make_private(&checker, fd, FD_LOST_BY_CHILD) == 0;
		send_hello();
		return;
	}
	checked = false;
	notice("this process is not checked, because it cannot reach %s (%m)", address.sun_path);
	if (fd >= 0)
		REAL(close)(fd);
}

bool check_connect(void)
{
	read_address(); // another library's constructor may open a device
	if (!address.sun_path[0])
		return false;
	pthread_mutex_lock(&lock);
	if (checker < 0)
		dial();
	pthread_mutex_unlock(&lock);
	return checker >= 0;
}
