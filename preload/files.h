#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <sys/types.h>

// What one kind of file does. Only release is required.
struct file_ops {
	bool device_node; // fstat shows a character device
	// Serves a write that needs no system call, or returns 0 to leave it to write.
	ssize_t (*doorbell)(void *object, const void *command, size_t len);
	// May sleep where the thread can be cancelled.
	ssize_t (*write)(void *object, const void *command, size_t len);
	// Turns what read() gave into what the kernel would give. Without it, the file cannot be read.
	ssize_t (*after_read)(void *object, void *buffer, size_t len, size_t got);
	// Serves RDMA_VERBS_IOCTL.
	int (*ioctl)(void *object, const void *request);
	// The file's last descriptor is about to close, and no call is using it.
	void (*closing)(void *object);
	void (*release)(void *object);
};

// What the kernel calls an open file: every duplicate of a descriptor leads to the same one.
struct file {
	_Atomic unsigned refs;
	const struct file_ops *ops;
	void *object;
	unsigned fork_depth; // of the process that opened it
	dev_t dev;
	ino_t ino;
	struct file *next_free;
};

// How many forks lie between this process and the first one that opened a device. What was
// made at a smaller depth is an ancestor's.
extern unsigned fork_depth;

// Makes fd a file, and returns it. On failure it closes fd, and the object stays the caller's.
int file_install(int fd, const struct file_ops *ops, void *object);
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
// Records that fd is now a duplicate of from, or with a from of -1, that it is about to close.
void file_replace(int fd, int from);

// A private descriptor is the library's own. The program cannot close or replace it, and a
// forked child loses it. fd_make_private takes over fd and returns its new number.
int fd_make_private(int fd);
void fd_close_private(int fd);
bool fd_is_private(int fd);
// Returns the first descriptor from fd to last that is a file or private, or -1.
int fd_next_known(unsigned fd, unsigned last);
