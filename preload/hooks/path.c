// The libc calls that open a file by name, ask about one, or make a socket.

#include <alloca.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/netlink.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/socket.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>

#include "device/netlink.h"
#include "device/sysfs.h"
#include "util/process.h"

// Gives open's optional argument.
#define MODE_AFTER(flags)                                                                          \
	({                                                                                         \
		va_list args;                                                                      \
		va_start(args, flags);                                                             \
		mode_t given = ((flags)&O_CREAT) || ((flags)&O_TMPFILE) == O_TMPFILE ? va_arg(args, mode_t) : 0; \
		va_end(args);                                                                      \
		given;                                                                             \
	})

HOOK int open(const char *name, int flags, ...)
{
	struct path path;
	name = redirect(AT_FDCWD, name, !(flags & O_NOFOLLOW), &path);
	return path.kind == PATH_OTHER ? REAL(open)(name, flags, MODE_AFTER(flags)) : (int)libc_result(attribute_open(&path, flags));
}
TWIN(open64, open);

HOOK int openat(int dir, const char *name, int flags, ...)
{
	struct path path;
	name = redirect(dir, name, !(flags & O_NOFOLLOW), &path);
	return path.kind == PATH_OTHER ? REAL(openat)(dir, name, flags, MODE_AFTER(flags)) : (int)libc_result(attribute_open(&path, flags));
}
TWIN(openat64, openat);

// Programs built with _FORTIFY_SOURCE call these when they give no mode.
HOOK int __open_2(const char *name, int flags)
{
	return open(name, flags, 0);
}
TWIN(__open64_2, __open_2);

HOOK int __openat_2(int dir, const char *name, int flags)
{
	return openat(dir, name, flags, 0);
}
TWIN(__openat64_2, __openat_2);

HOOK FILE *fopen(const char *name, const char *mode)
{
	struct path path;
	name = redirect(AT_FDCWD, name, true, &path);
	if (path.kind == PATH_OTHER)
		return REAL(fopen)(name, mode);
	int flags = (mode[0] == 'r' && !strchr(mode, '+') ? O_RDONLY : O_RDWR) | (strchr(mode, 'e') ? O_CLOEXEC : 0);
	int fd = (int)libc_result(attribute_open(&path, flags));
	FILE *stream = fd < 0 ? NULL : fdopen(fd, mode);
	if (fd >= 0 && !stream)
		close(fd);
	return stream;
}
TWIN(fopen64, fopen);

HOOK FILE *freopen(const char *name, const char *mode, FILE *stream)
{
	struct path path;
	name = redirect(AT_FDCWD, name, true, &path);
	attribute_refresh(&path);
	return REAL(freopen)(name, mode, stream);
}
TWIN(freopen64, freopen);

// Defines a hook that only redirects its argument called name. The room lives until the hook returns.
#define REDIRECTING(type, call, parameters, arguments, dir, follow)                                \
	HOOK type call parameters                                                                  \
	{                                                                                          \
		name = redirect(dir, name, follow, alloca(sizeof(struct path)));                   \
		return REAL(call) arguments; /* NOLINT(bugprone-macro-parentheses) */              \
	}

REDIRECTING(int, access, (const char *name, int mode), (name, mode), AT_FDCWD, true)
REDIRECTING(int, eaccess, (const char *name, int mode), (name, mode), AT_FDCWD, true)
TWIN(euidaccess, eaccess);
REDIRECTING(int, faccessat, (int dir, const char *name, int mode, int flags), (dir, name, mode, flags), dir, !(flags & AT_SYMLINK_NOFOLLOW))
REDIRECTING(int, statfs, (const char *name, struct statfs *st), (name, st), AT_FDCWD, true)
TWIN(statfs64, statfs);
REDIRECTING(int, statvfs, (const char *name, struct statvfs *st), (name, st), AT_FDCWD, true)
TWIN(statvfs64, statvfs);
REDIRECTING(long, pathconf, (const char *name, int limit), (name, limit), AT_FDCWD, true)
REDIRECTING(ssize_t, getxattr, (const char *name, const char *key, void *value, size_t len), (name, key, value, len), AT_FDCWD, true)
REDIRECTING(ssize_t, lgetxattr, (const char *name, const char *key, void *value, size_t len), (name, key, value, len), AT_FDCWD, false)
REDIRECTING(ssize_t, listxattr, (const char *name, char *keys, size_t len), (name, keys, len), AT_FDCWD, true)
REDIRECTING(ssize_t, llistxattr, (const char *name, char *keys, size_t len), (name, keys, len), AT_FDCWD, false)
REDIRECTING(int, inotify_add_watch, (int fd, const char *name, uint32_t mask), (fd, name, mask), AT_FDCWD, !(mask & IN_DONT_FOLLOW))

// A node is a link in the tree, but not to the program.
static ssize_t read_link(const struct path *path, ssize_t result)
{
	return path->kind == PATH_NODE && result >= 0 ? libc_result(-EINVAL) : result;
}

HOOK ssize_t readlink(const char *name, char *target, size_t len)
{
	struct path path;
	name = redirect(AT_FDCWD, name, false, &path);
	return read_link(&path, REAL(readlink)(name, target, len));
}

HOOK ssize_t readlinkat(int dir, const char *name, char *target, size_t len)
{
	struct path path;
	name = redirect(dir, name, false, &path);
	return read_link(&path, REAL(readlinkat)(dir, name, target, len));
}

HOOK ssize_t __readlink_chk(const char *name, char *target, size_t len, size_t room)
{
	check_room(len, room);
	return readlink(name, target, len);
}

HOOK ssize_t __readlinkat_chk(int dir, const char *name, char *target, size_t len, size_t room)
{
	check_room(len, room);
	return readlinkat(dir, name, target, len);
}

HOOK char *realpath(const char *name, char *resolved)
{
	struct path path;
	name = redirect(AT_FDCWD, name, true, &path);
	// Before glibc 2.36, dlsym finds a version of realpath that does not allocate.
	if (!path.shown)
		return resolved ? REAL(realpath)(name, resolved) : REAL(canonicalize_file_name)(name);
	if (REAL(access)(name, F_OK) < 0)
		return NULL;
	size_t len = strlen(path.shown);
	len -= len > 1 && path.shown[len - 1] == '/';
	if (!resolved)
		return strndup(path.shown, len);
	*(char *)mempcpy(resolved, path.shown, len) = '\0';
	return resolved;
}

HOOK char *__realpath_chk(const char *name, char *resolved, size_t room)
{
	check_room(PATH_MAX, room);
	return realpath(name, resolved);
}

HOOK char *canonicalize_file_name(const char *name)
{
	return realpath(name, NULL);
}

HOOK int socket(int domain, int type, int protocol)
{
	return domain == AF_NETLINK && protocol == NETLINK_RDMA ? (int)libc_result(netlink_open(type)) : REAL(socket)(domain, type, protocol);
}
