// The libc calls that name a file or make a socket.

#include <alloca.h>
#include <dirent.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/socket.h>

#include "nodes.h"
#include "paths.h"
#include "process.h"

// The buffer lives until the hook returns.
#define REDIRECTED(name) redirect(name, alloca(sizeof(struct path)))

static bool takes_mode(int flags)
{
	return (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE;
}

HOOK int open(const char *path, int flags, ...)
{
	va_list args;
	va_start(args, flags);
	mode_t mode = takes_mode(flags) ? va_arg(args, mode_t) : 0;
	va_end(args);
	const char *node = device_node(path);
	return node ? (int)libc_result(node_open(node, flags)) : REAL(open)(REDIRECTED(path), flags, mode);
}
TWIN(open64, open);

HOOK int openat(int dir, const char *path, int flags, ...)
{
	va_list args;
	va_start(args, flags);
	mode_t mode = takes_mode(flags) ? va_arg(args, mode_t) : 0;
	va_end(args);
	const char *node = device_node(path);
	return node ? (int)libc_result(node_open(node, flags)) : REAL(openat)(dir, REDIRECTED(path), flags, mode);
}
TWIN(openat64, openat);

// Programs built with _FORTIFY_SOURCE call these when they give no mode.
HOOK int __open_2(const char *path, int flags)
{
	return open(path, flags, 0);
}
TWIN(__open64_2, __open_2);

HOOK int __openat_2(int dir, const char *path, int flags)
{
	return openat(dir, path, flags, 0);
}
TWIN(__openat64_2, __openat_2);

HOOK FILE *fopen(const char *path, const char *mode)
{
	return REAL(fopen)(REDIRECTED(path), mode);
}
TWIN(fopen64, fopen);

HOOK DIR *opendir(const char *path)
{
	return REAL(opendir)(REDIRECTED(path));
}

HOOK int scandir(const char *path, struct dirent ***list, int (*keep)(const struct dirent *),
		 int (*order)(const struct dirent **, const struct dirent **))
{
	return REAL(scandir)(REDIRECTED(path), list, keep, order);
}
TWIN(scandir64, scandir);

HOOK int access(const char *path, int mode)
{
	return REAL(access)(REDIRECTED(path), mode);
}

HOOK int faccessat(int dir, const char *path, int mode, int flags)
{
	return REAL(faccessat)(dir, REDIRECTED(path), mode, flags);
}

HOOK ssize_t readlink(const char *path, char *target, size_t len)
{
	return REAL(readlink)(REDIRECTED(path), target, len);
}

HOOK int stat(const char *path, struct stat *st)
{
	return REAL(stat)(REDIRECTED(path), st);
}
TWIN(stat64, stat);

HOOK int lstat(const char *path, struct stat *st)
{
	return REAL(lstat)(REDIRECTED(path), st);
}
TWIN(lstat64, lstat);

HOOK int fstatat(int dir, const char *path, struct stat *st, int flags)
{
	return REAL(fstatat)(dir, REDIRECTED(path), st, flags);
}
TWIN(fstatat64, fstatat);

HOOK int statx(int dir, const char *path, int flags, unsigned mask, struct statx *st)
{
	return REAL(statx)(dir, REDIRECTED(path), flags, mask, st);
}

// Programs built against a glibc before 2.33 call these. There is one version of struct stat.
HOOK int __xstat(__attribute__((unused)) int version, const char *path, struct stat *st)
{
	return stat(path, st);
}
TWIN(__xstat64, __xstat);

HOOK int __lxstat(__attribute__((unused)) int version, const char *path, struct stat *st)
{
	return lstat(path, st);
}
TWIN(__lxstat64, __lxstat);

// Where the kernel answers RDMA netlink, even with no device, libibverbs does not look in sysfs.
HOOK int socket(int domain, int type, int protocol)
{
	if (domain == AF_NETLINK && protocol == NETLINK_RDMA)
		return (int)libc_result(-EPROTONOSUPPORT);
	return REAL(socket)(domain, type, protocol);
}
