// Opening an entry of the tree. Most are plain files; the others are made to behave as in sysfs, or as device nodes.

#include "device/sysfs.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>

#include "daemon/connection.h"
#include "device/cm.h"
#include "device/uverbs.h"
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

static int open_verbs(const char *node)
{
	struct path path;
	(void)snprintf(path.text, sizeof(path.text), "%s/" SYSFS_NAME "/class/infiniband_verbs/%.32s/ibdev", path_tree_dir(), node);
	int fd = REAL(open)(path.text, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return -errno;
	char device[sizeof(((struct hello *)0)->device) + 1] = "";
	ssize_t got = REAL(read)(fd, device, sizeof(device) - 1);
	REAL(close)(fd);
	device[strcspn(device, "\n")] = '\0';
	return got > 0 ? verbs_open(device) : -ENODEV;
}

static int open_node(const char *node, int flags)
{
	int cancel_state;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	int fd = strcmp(node, "rdma_cm") == 0 ? cm_open() : open_verbs(node);
	if (fd >= 0 && !(flags & O_CLOEXEC))
		REAL(fcntl)(fd, F_SETFD, 0);
	if (fd >= 0 && (flags & O_NONBLOCK))
		REAL(fcntl)(fd, F_SETFL, O_NONBLOCK);
	pthread_setcancelstate(cancel_state, NULL);
	return fd;
}

int attribute_open(const struct path *path, int flags)
{
	UNCHECKED_BY_MSAN;
	if (path->kind == PATH_NODE && !(flags & (O_PATH | O_DIRECTORY)))
		return open_node(strrchr(path->shown, '/') + 1, flags);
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
