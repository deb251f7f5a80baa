// The libc calls that use, copy or close a descriptor.

#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdarg.h>
#include <sys/ioctl.h>

#include "files.h"
#include "process.h"

void __chk_fail(void) __attribute__((noreturn));

static void put(void *file)
{
	file_put(file);
}

// A call that sleeps keeps its file open, as in the kernel: rping closes its channel under a
// thread that waits on it, and fails if that thread wakes. These two take over the reference.
static ssize_t write_file(struct file *file, const void *buffer, size_t len)
{
	volatile ssize_t result = -EINVAL;
	pthread_cleanup_push(put, file);
	if (file->ops->write)
		result = file->ops->write(file->object, buffer, len);
	pthread_cleanup_pop(true);
	return libc_result(result);
}

static ssize_t read_events(int fd, struct file *file, void *buffer, size_t len)
{
	volatile ssize_t result;
	pthread_cleanup_push(put, file);
	result = REAL(read)(fd, buffer, len);
	// An event passes unchanged, so only the end of the file is worth the system call that
	// tells whether the descriptor is still this file's.
	if (result > 0 || (result == 0 && !file_replaced(fd, file)))
		result = libc_result(file->ops->after_read(file->object, buffer, len, result));
	pthread_cleanup_pop(true);
	return result;
}

HOOK ssize_t write(int fd, const void *buffer, size_t len)
{
	struct file *file = file_get(fd);
	if (!file)
		return REAL(write)(fd, buffer, len);
	ssize_t result = file->ops->doorbell ? file->ops->doorbell(file->object, buffer, len) : 0;
	if (result == 0 && !file_replaced(fd, file))
		return write_file(file, buffer, len);
	file_put(file);
	return result != 0 ? libc_result(result) : REAL(write)(fd, buffer, len);
}

HOOK ssize_t read(int fd, void *buffer, size_t len)
{
	struct file *file = len > 0 ? file_get(fd) : NULL;
	if (!file)
		return REAL(read)(fd, buffer, len);
	if (file->ops->after_read)
		return read_events(fd, file, buffer, len);
	bool replaced = file_replaced(fd, file);
	file_put(file);
	return replaced ? REAL(read)(fd, buffer, len) : libc_result(-EINVAL);
}

HOOK ssize_t __read_chk(int fd, void *buffer, size_t len, size_t room)
{
	if (len > room)
		__chk_fail();
	return read(fd, buffer, len);
}

HOOK int ioctl(int fd, unsigned long request, ...)
{
	va_list args;
	va_start(args, request);
	void *argument = va_arg(args, void *);
	va_end(args);
	struct file *file = request == RDMA_VERBS_IOCTL ? file_get_checked(fd) : NULL;
	if (!file)
		return REAL(ioctl)(fd, request, argument);
	int result = file->ops->ioctl ? file->ops->ioctl(file->object, argument) : -ENOTTY;
	file_put(file);
	return (int)libc_result(result);
}

// The libraries refuse a device node that is not a character device.
HOOK int fstat(int fd, struct stat *st)
{
	int result = REAL(fstat)(fd, st);
	struct file *file = result == 0 ? file_get_checked(fd) : NULL;
	if (!file)
		return result;
	if (file->ops->device_node) {
		st->st_mode = S_IFCHR | 0666;
		st->st_size = 0;
	}
	file_put(file);
	return result;
}
TWIN(fstat64, fstat);

HOOK int __fxstat(__attribute__((unused)) int version, int fd, struct stat *st)
{
	return fstat(fd, st);
}
TWIN(__fxstat64, __fxstat);

HOOK int close(int fd)
{
	if (fd_is_private(fd))
		return (int)libc_result(-EBADF);
	file_replace(fd, -1);
	return REAL(close)(fd);
}

// Closes from first up to the last known descriptor in the range, around the private ones, and
// returns where the rest of the range begins.
static unsigned close_known(unsigned first, unsigned last)
{
	for (int fd = fd_next_known(first, last); fd >= 0; fd = fd_next_known(first, last))
		for (; first <= (unsigned)fd; first++)
			close((int)first);
	return first;
}

HOOK int close_range(unsigned first, unsigned last, int flags)
{
	// With a flag, the call closes nothing or works on a copy of the descriptor table.
	if (flags != 0 || first > last)
		return REAL(close_range)(first, last, flags);
	first = close_known(first, last);
	return first <= last ? REAL(close_range)(first, last, 0) : 0;
}

HOOK void closefrom(int first)
{
	REAL(closefrom)((int)close_known(first < 0 ? 0 : first, INT_MAX));
}

static int duplicated(int fd, int from)
{
	file_replace(fd, from);
	return fd;
}

HOOK int dup(int from)
{
	return duplicated(REAL(dup)(from), from);
}

HOOK int dup2(int from, int to)
{
	return fd_is_private(to) ? (int)libc_result(-EBUSY) : duplicated(REAL(dup2)(from, to), from);
}

HOOK int dup3(int from, int to, int flags)
{
	return fd_is_private(to) ? (int)libc_result(-EBUSY) : duplicated(REAL(dup3)(from, to, flags), from);
}

HOOK int fcntl(int fd, int command, ...)
{
	va_list args;
	va_start(args, command);
	void *argument = va_arg(args, void *);
	va_end(args);
	int result = REAL(fcntl)(fd, command, argument);
	return command == F_DUPFD || command == F_DUPFD_CLOEXEC ? duplicated(result, fd) : result;
}
TWIN(fcntl64, fcntl);
