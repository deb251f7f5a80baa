// Opening an entry of the tree. Most are plain files; the others are made to behave as in sysfs.

#include "device/sysfs.h"

#include <fcntl.h>
#include <string.h>
#include <sys/epoll.h>

#include "daemon/connection.h"
#include "device/nodes.h"
#include "util/msan.h"
#include "util/process.h"

// If the daemon cannot be asked, the files keep their last values.
static void refresh_counters(void)
{
	KEEP_ERRNO;
	connection_ask(&(struct exchange){.number = CMD_REFRESH_COUNTERS});
}

static const struct file_ops counter_ops = {.before_read = refresh_counters};

static bool is_counter(const struct path *path)
{
	return strstr(path->shown, "counters/") != NULL;
}

void attribute_refresh(const struct path *path)
{
	UNCHECKED_BY_MSAN;
	if (path->kind == PATH_TREE && is_counter(path))
		refresh_counters();
}

int attribute_open(const struct path *path, int flags)
{
	UNCHECKED_BY_MSAN;
	if (path->kind == PATH_NODE && !(flags & (O_PATH | O_DIRECTORY)))
		return node_open(strrchr(path->shown, '/') + 1, flags);
	if ((flags & O_ACCMODE) != O_RDONLY || (flags & (O_CREAT | O_TRUNC)))
		return -EACCES;
	int fd = REAL(open)(path->text, flags);
	struct stat st;
	if (fd < 0 || REAL(fstat)(fd, &st) < 0)
		return -errno;
	if (S_ISDIR(st.st_mode)) {
		path_note_open_directory();
	} else if (is_counter(path)) {
		refresh_counters(); // the descriptor may be read where no hook sees it
		return file_install(fd, &counter_ops, NULL);
	} else if (st.st_nlink > 1 && strstr(path->shown, "/gid_attrs/")) {
		// The attributes of unused GIDs share a file. Reading one gives EINVAL, as reading an epoll descriptor does.
		REAL(close)(fd);
		fd = epoll_create1(flags & O_CLOEXEC);
	}
	return fd < 0 ? -errno : fd;
}
