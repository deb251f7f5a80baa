// syscall(), by which libuv closes descriptors, portable programs reach close_range, and the memory hooks of MPI unmap.

#include <stdarg.h>

#include "device/files.h"
#include "hooks/memory.h"
#include "util/process.h"

HOOK __attribute__((no_sanitize("address"))) long syscall(long number, ...)
{
	long a[6];
	va_list args;
	va_start(args, number);
	for (size_t i = 0; i < COUNT(a); i++)
		a[i] = va_arg(args, long);
	va_end(args);
	if (number == SYS_close_range)
		return close_range(a[0], a[1], (int)a[2]);
	if (number == SYS_close && fd_is_private((int)a[0]))
		return libc_result(-EBADF);
	if (number == SYS_close)
		file_replace((int)a[0], -1);
	if (number == SYS_epoll_create1)
		return epoll_create1((int)a[0]);
	return memory_call(&(struct memory_call){.number = number, .a = {a[0], a[1], a[2], a[3], a[4], a[5]}});
}
