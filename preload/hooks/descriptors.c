// The libc calls that use, copy or close a descriptor.

#include <fcntl.h>
#include <limits.h>
#include <linux/close_range.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "device/files.h"
#include "util/msan.h"
#include "util/process.h"
#include "wait/epoll.h"

// A call that sleeps keeps its file open, as in the kernel: rping closes its channel under a
// thread that waits on it, and fails if that thread wakes. These two take over the reference.
static ssize_t write_file(int fd, struct file *file, const void *buffer, size_t len)
{
	UNCHECKED_BY_MSAN;
	struct file *outer = file_sleep(file);
	ssize_t result = -EINVAL;
	if (file->ops->write)
		result = file->ops->write(file->object, buffer, len);
	else if (file->ops->send)
		result = file->ops->send(fd, &(struct iovec){(void *)buffer, len}, 1);
	file_wake(file, outer);
	return libc_result(result);
}

static ssize_t read_events(int fd, struct file *file, void *buffer, size_t len)
{
	struct file *outer = file_sleep(file);
	ssize_t result = file->ops->take(file->object, fd, buffer, len);
	if (result == 0)
		result = REAL(read)(fd, buffer, len);
	// An event passes unchanged, so only the end of the file is worth the system call that
	// tells whether the descriptor is still this file's.
	if (result > 0 || (result == 0 && !file_replaced(fd, file)))
		result = libc_result(file->ops->after_read(file->object, buffer, len, result));
	file_wake(file, outer);
	return result;
}

HOOK ssize_t write(int fd, const void *buffer, size_t len)
{
	struct file *file = quiet_listens(fd) ? NULL : file_get_checked(fd);
	return file ? write_file(fd, file, buffer, len) : REAL(write)(fd, buffer, len);
}

HOOK ssize_t read(int fd, void *buffer, size_t len)
{
	struct file *file = len > 0 ? file_get(fd) : NULL;
	if (!file)
		return REAL(read)(fd, buffer, len);
	if (file->ops->after_read)
		return read_events(fd, file, buffer, len);
	file_put(file);
	const struct file_ops *ops = file_kind(fd);
	if (ops && ops->device_node)
		return libc_result(-EINVAL);
	if (ops && ops->before_read && lseek(fd, 0, SEEK_CUR) == 0)
		ops->before_read();
	return REAL(read)(fd, buffer, len);
}

HOOK ssize_t __read_chk(int fd, void *buffer, size_t len, size_t room)
{
	check_room(len, room);
	return read(fd, buffer, len);
}

HOOK ssize_t pread(int fd, void *buffer, size_t len, off_t offset)
{
	const struct file_ops *ops = offset == 0 ? file_kind(fd) : NULL;
	if (ops && ops->before_read)
		ops->before_read();
	return REAL(pread)(fd, buffer, len, offset);
}
TWIN(pread64, pread);

HOOK ssize_t __pread_chk(int fd, void *buffer, size_t len, off_t offset, size_t room)
{
	check_room(len, room);
	return pread(fd, buffer, len, offset);
}
TWIN(__pread64_chk, __pread_chk);

HOOK ssize_t send(int fd, const void *message, size_t len, int flags)
{
	const struct file_ops *ops = file_kind(fd);
	return ops && ops->send ? libc_result(ops->send(fd, &(struct iovec){(void *)message, len}, 1)) : REAL(send)(fd, message, len, flags);
}

HOOK ssize_t sendto(int fd, const void *message, size_t len, int flags, __CONST_SOCKADDR_ARG to, socklen_t to_len)
{
	const struct file_ops *ops = file_kind(fd);
	return ops && ops->send ? libc_result(ops->send(fd, &(struct iovec){(void *)message, len}, 1))
				: REAL(sendto)(fd, message, len, flags, to, to_len);
}

HOOK ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
	const struct file_ops *ops = file_kind(fd);
	return ops && ops->send ? libc_result(ops->send(fd, message->msg_iov, message->msg_iovlen)) : REAL(sendmsg)(fd, message, flags);
}

static ssize_t received(int fd, ssize_t result)
{
	struct file *file = result > 0 ? file_get(fd) : NULL;
	if (!file)
		return result;
	KEEP_ERRNO;
	if (file->ops->after_receive)
		file->ops->after_receive(file->object, fd);
	file_put(file);
	return result;
}

HOOK ssize_t recv(int fd, void *buffer, size_t len, int flags)
{
	return received(fd, REAL(recv)(fd, buffer, len, flags));
}

HOOK ssize_t recvfrom(int fd, void *buffer, size_t len, int flags, __SOCKADDR_ARG from, socklen_t *from_len)
{
	return received(fd, REAL(recvfrom)(fd, buffer, len, flags, from, from_len));
}

HOOK ssize_t recvmsg(int fd, struct msghdr *message, int flags)
{
	return received(fd, REAL(recvmsg)(fd, message, flags));
}

HOOK ssize_t writev(int fd, const struct iovec *parts, int count)
{
	const struct file_ops *ops = count >= 0 ? file_kind(fd) : NULL;
	return ops && ops->send ? libc_result(ops->send(fd, parts, count)) : REAL(writev)(fd, parts, count);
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

// All epoll sets have the same inode, so only this tells a new one from one that was closed where no hook could see it.
static int created(int fd)
{
	file_replace(fd, -1);
	return fd;
}

HOOK int epoll_create(int size)
{
	return created(REAL(epoll_create)(size));
}

HOOK int epoll_create1(int flags)
{
	return created(REAL(epoll_create1)(flags));
}

HOOK int epoll_ctl(int epoll_fd, int operation, int fd, struct epoll_event *event)
{
	int result = REAL(epoll_ctl)(epoll_fd, operation, fd, event);
	if (result == 0)
		file_note_epoll(epoll_fd, operation, fd, event);
	return result;
}

HOOK int epoll_wait(int epoll_fd, struct epoll_event *events, int room, int timeout)
{
	return quiet_listens(epoll_fd) ? quiet_wait(epoll_fd, events, room, timeout, NULL) : REAL(epoll_wait)(epoll_fd, events, room, timeout);
}

HOOK int epoll_pwait(int epoll_fd, struct epoll_event *events, int room, int timeout, const sigset_t *mask)
{
	return (quiet_listens(epoll_fd) ? quiet_wait : REAL(epoll_pwait))(epoll_fd, events, room, timeout, mask);
}

HOOK int close(int fd)
{
	if (fd_is_private(fd))
		return (int)libc_result(-EBADF);
	file_replace(fd, -1);
	return REAL(close)(fd);
}

HOOK int fclose(FILE *stream)
{
	int saved = errno;
	int fd = fileno(stream);
	errno = saved;
	file_replace(fd, -1);
	return REAL(fclose)(stream);
}

// Closes from first up to the last known descriptor in the range, around the private ones, and
// returns where the rest of the range begins.
static unsigned close_known(unsigned first, unsigned last)
{
	KEEP_ERRNO;
	for (int fd = fd_next_known(first, last); fd >= 0; fd = fd_next_known(first, last))
		for (; first <= (unsigned)fd; first++)
			close((int)first);
	return first;
}

HOOK int close_range(unsigned first, unsigned last, int flags)
{
	// With a flag, the call closes nothing, or works on a copy of a descriptor table that other threads keep.
	bool closes = flags == 0 || (flags == CLOSE_RANGE_UNSHARE && single_threaded());
	if (!closes || first > last)
		return REAL(close_range)(first, last, flags);
	first = close_known(first, last);
	return first <= last ? REAL(close_range)(first, last, flags) : 0;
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
	return libc_result(fd_vacate(to)) < 0 ? -1 : duplicated(REAL(dup2)(from, to), from);
}

HOOK int dup3(int from, int to, int flags)
{
	return libc_result(fd_vacate(to)) < 0 ? -1 : duplicated(REAL(dup3)(from, to, flags), from);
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
