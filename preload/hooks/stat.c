// stat and its kin. They show a device node, by name or open, as a character device.

#include <fcntl.h>

#include "device/files.h"
#include "device/paths.h"
#include "util/process.h"

enum { NODE_MODE = S_IFCHR | 0666 };

static bool is_open_node(int fd)
{
	const struct file_ops *ops = file_kind(fd);
	return ops && ops->device_node;
}

static int show(int result, bool node, struct stat *st)
{
	if (result == 0 && node) {
		st->st_mode = NODE_MODE;
		st->st_size = st->st_blocks = 0;
	}
	return result;
}

HOOK int fstat(int fd, struct stat *st)
{
	return show(REAL(fstat)(fd, st), is_open_node(fd), st);
}
TWIN(fstat64, fstat);

HOOK int stat(const char *name, struct stat *st)
{
	struct path path;
	name = redirect(AT_FDCWD, name, true, &path);
	return path.kind == PATH_NODE ? show(REAL(lstat)(name, st), true, st) : REAL(stat)(name, st);
}
TWIN(stat64, stat);

HOOK int lstat(const char *name, struct stat *st)
{
	struct path path;
	name = redirect(AT_FDCWD, name, false, &path);
	return show(REAL(lstat)(name, st), path.kind == PATH_NODE, st);
}
TWIN(lstat64, lstat);

// Redirects the arguments of a call that takes flags, and reports whether they name a device node.
static bool redirect_at(int dir, const char **name, int *flags, struct path *path)
{
	*name = redirect(dir, *name, !(*flags & AT_SYMLINK_NOFOLLOW), path);
	if (path->kind == PATH_NODE)
		*flags |= AT_SYMLINK_NOFOLLOW;
	return path->kind == PATH_NODE || ((*flags & AT_EMPTY_PATH) && (!*name || !**name) && is_open_node(dir));
}

HOOK int fstatat(int dir, const char *name, struct stat *st, int flags)
{
	struct path path;
	bool node = redirect_at(dir, &name, &flags, &path);
	return show(REAL(fstatat)(dir, name, st, flags), node, st);
}
TWIN(fstatat64, fstatat);

HOOK int statx(int dir, const char *name, int flags, unsigned mask, struct statx *st)
{
	struct path path;
	bool node = redirect_at(dir, &name, &flags, &path);
	int result = REAL(statx)(dir, name, flags, mask, st);
	if (result == 0 && node) {
		st->stx_mode = NODE_MODE;
		st->stx_size = st->stx_blocks = 0;
	}
	return result;
}

// Programs built against a glibc before 2.33 call these. There is one version of struct stat.
HOOK int __fxstat(__attribute__((unused)) int version, int fd, struct stat *st)
{
	return fstat(fd, st);
}
TWIN(__fxstat64, __fxstat);

HOOK int __xstat(__attribute__((unused)) int version, const char *name, struct stat *st)
{
	return stat(name, st);
}
TWIN(__xstat64, __xstat);

HOOK int __lxstat(__attribute__((unused)) int version, const char *name, struct stat *st)
{
	return lstat(name, st);
}
TWIN(__lxstat64, __lxstat);

HOOK int __fxstatat(__attribute__((unused)) int version, int dir, const char *name, struct stat *st, int flags)
{
	return fstatat(dir, name, st, flags);
}
TWIN(__fxstatat64, __fxstatat);
