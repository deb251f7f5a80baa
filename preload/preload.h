// The library plays the kernel's part under the stock libibverbs, rxe provider and librdmacm.
//
//   hooks_path.c, hooks_fd.c  the libc calls that it stands in for
//   paths.c                   /sys/class/infiniband* and /dev/infiniband lead into the run directory
//   files.c                   which descriptors are ours
//   connection.c              messages to and from the daemon
//   verbs.c, cm.c             the commands of the two kinds of device
//   prefetch.c                the one ioctl that has no write() form
//   share.c                   moves registered pages to shared memory, on request
//   orphan.c                  fails outstanding work when the daemon goes
//
// Until a device is opened, a hook takes no lock and allocates nothing, so it is as safe in a
// signal handler or a forked child as the call it replaces.
//
// Unless a comment says otherwise, a function that can fail returns a negative errno.
#pragma once

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/stat.h>
#include <sys/types.h>
#include <unistd.h>

#include "protocol.h"

_Static_assert(sizeof(void *) == 8, "the hooks take each 64-bit call for its plain twin");

#define HOOK __attribute__((visibility("default")))
// Exports a hook under a second name, such as the one that programs built with large-file
// support call. The assembler does it, because the C types of the two differ.
#define TWIN(name, hook) __asm__(".globl " #name "\n.type " #name ", %function\n.set " #name ", " #hook)
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

// The calls that the hooks pass on to. They are looked up when the library loads, since dlsym is
// not safe everywhere that they are; REAL covers a call that comes even earlier. The library makes
// and closes its own descriptors through them alone, so that a sanitizer sees both or neither.
#define REAL_CALLS(X)                                                                              \
	X(open) X(openat) X(fopen) X(opendir) X(scandir) X(access) X(faccessat) X(readlink)        \
	X(stat) X(lstat) X(fstat) X(fstatat) X(statx) X(socket) X(read) X(write) X(ioctl)          \
	X(close) X(close_range) X(closefrom) X(dup) X(dup2) X(dup3) X(fcntl) X(connect) X(recvmsg)
#define REAL_ENUM(name) REAL_##name,
enum real_call { REAL_CALLS(REAL_ENUM) REAL_COUNT };
void *real_call(enum real_call call);
#define REAL(name) ((__typeof__(&(name)))real_call(REAL_##name))

// Gives a result the form that libc's callers expect.
static inline ssize_t libc_result(ssize_t result)
{
	if (result >= 0)
		return result;
	errno = (int)-result;
	return -1;
}

// process.c

const char *run_dir(void);
bool debugging(void);
bool sharing_pages(void);
// Tells the user what an errno cannot. Only the first few lines of a process are printed.
__attribute__((format(printf, 1, 2))) void notice(const char *format, ...);

// paths.c

struct path {
	char text[512];
};

// Returns path itself, or its place in the daemon's tree, written to buffer.
const char *redirect(const char *path, struct path *buffer);
// Returns the name of an RDMA device node, or NULL for any other path.
const char *device_node(const char *path);
int open_device(const char *node, int flags);

// files.c

enum file_kind { FILE_VERBS, FILE_CM, FILE_ASYNC, FILE_CHANNEL };

// What the kernel calls an open file: every duplicate of a descriptor leads to the same one.
struct file {
	_Atomic unsigned refs;
	enum file_kind kind;
	struct connection *connection;
	uint32_t handle;	 // FILE_CHANNEL
	_Atomic bool fatal_seen; // FILE_ASYNC
	dev_t dev;
	ino_t ino;
	struct file *next_free;
};

// Makes fd a file of the connection, and returns it. On failure it closes fd.
int file_install(int fd, enum file_kind kind, struct connection *connection, uint32_t handle);
// Returns NULL if fd is not one of the files. Otherwise, file_put must follow.
struct file *file_get(int fd);
// Is file_get, but also notices a descriptor that was closed where no hook could see it.
struct file *file_get_checked(int fd);
void file_put(struct file *file);
// Records that fd is now a duplicate of from, or with a from of -1, that it is about to close.
void file_replace(int fd, int from);

// A private descriptor is the library's own. The program cannot close or replace it, and a
// forked child loses it. fd_make_private takes over fd and returns its new number.
int fd_make_private(int fd);
void fd_close_private(int fd);
bool fd_is_private(int fd);
// Returns the first descriptor from fd to last that is a file or private, or -1.
int fd_next_known(unsigned fd, unsigned last);

// connection.c

struct connection {
	_Atomic unsigned refs;
	pid_t pid;
	uint32_t token;
	_Atomic bool inherited; // this is a forked child of the process that connected
	_Atomic bool lost;	// it takes no more commands
	_Atomic bool closed;	// by the program
	int twin;		// a private duplicate of the program's descriptor

	pthread_mutex_t lock; // one command at a time; also guards socket and objects
	int socket;	      // -1 once the connection has ended

	// A verbs context's.
	struct doorbells *doorbells;
	int wake[MAX_WORKERS];
	unsigned workers;
	_Atomic uint64_t *may_send; // a bit for each QP handle
	void *objects; // see orphan.c
	void *regions; // see share.c
	pthread_t watcher;
	bool watched;
};

struct exchange {
	const void *command;
	size_t command_len;
	int send[2];
	unsigned sending;
	bool explain; // print the cause of any refusal

	_Alignas(8) char data[1024];
	size_t data_len;
	int received[1 + MAX_WORKERS]; // the caller's to close
	unsigned receiving;
};

// Connects and greets. x brings the descriptors to send, and returns those of the welcome.
int connection_open(uint32_t kind, const char *device, struct exchange *x, struct connection **out);
// Ends an opening: unless result is an error, it returns the program's descriptor, from x.
int connection_install(struct connection *c, struct exchange *x, enum file_kind kind, int result);
// Fails if the connection cannot take a command. It makes no system call.
int connection_check(struct connection *c);
// Between these the thread has the connection to itself and cannot be cancelled.
int connection_lock(struct connection *c, int *cancel_state);
void connection_unlock(struct connection *c, int cancel_state);
int connection_exchange_locked(struct connection *c, struct exchange *x);
int connection_exchange(struct connection *c, struct exchange *x);
void connection_lose(struct connection *c);
// Returns once the daemon has freed all that the connection owned.
void connection_end(struct connection *c);
void connection_put(struct connection *c);
void close_received(struct exchange *x);

// verbs.c

int verbs_open(const char *device);
ssize_t verbs_write(struct connection *c, const void *command, size_t len);
// Rings or arms without a system call, if that is what the command asks for; else returns 0.
ssize_t verbs_doorbell(struct connection *c, const void *command, size_t len);
// Turns what read() gave for an event descriptor into what the kernel would give.
ssize_t verbs_events_read(struct file *file, void *buffer, size_t len, size_t got);
void verbs_close_channel(struct file *channel);
void verbs_release(struct connection *c);

// cm.c

int cm_open(void);
// May sleep where the thread can be cancelled.
ssize_t cm_write(struct connection *c, const void *command, size_t len);

// prefetch.c

int prefetch_ioctl(struct connection *c, const void *request);

// share.c

// Runs the REG_MR in x, with the region's whole pages shared if they can be.
int share_register(struct connection *c, struct exchange *x, const struct ib_uverbs_reg_mr *cmd);
void share_deregistered(struct connection *c, uint32_t handle);
void share_release(struct connection *c);

// orphan.c

int orphan_watch(struct connection *c);
// Notes what a command that succeeded did to the context's CQs and QPs.
void orphan_record(struct connection *c, uint32_t command, const void *request, const void *response,
		   const void *driver_response);
// Follows the shutdown of the connection's socket.
void orphan_stop(struct connection *c);
// Counts the library's threads, which touch no memory that a program registers.
unsigned orphan_threads(void);
