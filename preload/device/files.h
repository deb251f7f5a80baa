#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <sys/epoll.h>
#include <sys/types.h>
#include <sys/uio.h>

// What one kind of file does. Each of these may be missing.
struct file_ops {
	bool device_node; // fstat shows a character device, which cannot be read. Its object begins with its connection
	// May sleep where the thread can be cancelled.
	ssize_t (*write)(void *object, const void *command, size_t len);
	// Serves a socket's write, writev, send, sendto and sendmsg.
	ssize_t (*send)(int fd, const struct iovec *parts, size_t count);
	// Follows a socket's recv, recvfrom and recvmsg.
	void (*after_receive)(void *object, int fd);
	// The program is about to read from the start of the file.
	void (*before_read)(void);
	// Serves a read that needs no system call, or returns 0 to leave it to read.
	ssize_t (*take)(void *object, int fd, void *buffer, size_t len);
	// Follows an epoll_ctl that succeeded.
	void (*watched)(void *object, int epoll_fd, int operation, const struct epoll_event *event);
	// Turns what read() gave into what the kernel would give.
	ssize_t (*after_read)(void *object, void *buffer, size_t len, size_t got);
	// Serves RDMA_VERBS_IOCTL.
	int (*ioctl)(void *object, void *request);
	// Runs in a forked child, whose locks may be held by threads that it does not have.
	void (*forked)(void *object);
	// The file's last descriptor is about to close, and no call is using it.
	void (*closing)(void *object);
	void (*release)(void *object);
};

// What the kernel calls an open file: every duplicate of a descriptor leads to the same one.
struct file {
	_Atomic unsigned refs;
	const struct file_ops *ops;
	void *object;
	dev_t dev;
	_Atomic ino_t ino;
	// Where the program last added it to an epoll set. epoll_fd is -1 if it has not.
	int epoll_fd, watched_fd;
	struct epoll_event watched_for;
	struct file *next_free;
};

// How often this process and its ancestors have forked since the first file was opened.
extern _Atomic unsigned fork_count;

// Makes fd a file, and returns it. On failure it closes fd, and the object stays the caller's.
int file_install(int fd, const struct file_ops *ops, void *object);
// Makes a descriptor of the program's a file, and reports whether it could.
bool file_adopt(int fd, const struct file_ops *ops, void *object);
// Returns the object of fd if it is that kind of file, or NULL. It takes no reference, so it is
// for calls during which the program may not close the file.
void *file_object(int fd, const struct file_ops *ops);
// Returns NULL if fd is not one of the files. Otherwise, file_put must follow.
struct file *file_get(int fd);
// Reports whether fd, for which file_get gave file, was closed where no hook could see it.
bool file_replaced(int fd, struct file *file);
// Is file_get, but returns NULL for such a descriptor.
struct file *file_get_checked(int fd);
void file_put(struct file *file);
// Returns what kind of file fd is, or NULL.
const struct file_ops *file_kind(int fd);
// Between these, a thread that is cancelled puts the file as it ends. file_wake takes what
// file_sleep returned, and puts the file. Unlike a cleanup handler, this survives a siglongjmp.
struct file *file_sleep(struct file *file);
void file_wake(struct file *file, struct file *outer);
// Records that fd is now a duplicate of from, or with a from of -1, that it is about to close.
void file_replace(int fd, int from);
// Makes every descriptor of an object's file a duplicate of from, also in its epoll set.
void file_renew(const void *object, int from);
// Follows an epoll_ctl that succeeded.
void file_note_epoll(int epoll_fd, int operation, int fd, const struct epoll_event *event);

// A private descriptor is the library's own. The program cannot close it, and it moves out of the
// way of a dup2, so its number is read afresh for each use. That is -1 once it is closed.
typedef _Atomic int private_fd;
enum fd_heredity { FD_LOST_BY_CHILD, FD_KEPT_BY_CHILD };

// Takes over fd, and keeps its number in home. An fd of -1 fails with errno.
int fd_make_private(private_fd *home, int fd, enum fd_heredity heredity);
void fd_close_private(private_fd *home);
// Closes to, and gives it the descriptor of from.
void fd_move_private(private_fd *to, private_fd *from);
bool fd_is_private(int fd);
// Frees the number fd if a private descriptor has it.
int fd_vacate(int fd);
// Returns the first descriptor from fd to last that is a file or private, or -1.
int fd_next_known(unsigned fd, unsigned last);
