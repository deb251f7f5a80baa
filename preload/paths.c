// The RDMA parts of /sys and /dev, which the daemon keeps as a tree in its run directory.

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "preload.h"

#define SYSFS "/sys"
#define NODES "/dev/infiniband"

// Returns what follows dir in path, or NULL if path is not dir or inside it.
static const char *below(const char *path, const char *dir)
{
	size_t len = strlen(dir);
	return strncmp(path, dir, len) == 0 && (path[len] == '/' || path[len] == '\0') ? path + len : NULL;
}

const char *redirect(const char *path, struct path *buffer)
{
	const char *inside;
	if (!path)
		return path;
	if (below(path, SYSFS "/class/infiniband") || below(path, SYSFS "/class/infiniband_verbs") ||
	    below(path, SYSFS "/class/misc/rdma_cm"))
		inside = path + strlen(SYSFS);
	else if (below(path, NODES))
		inside = path;
	else
		return path;
	int len = snprintf(buffer->text, sizeof(buffer->text), "%s/" SYSFS_NAME "%s", run_dir(), inside);
	return len > 0 && (size_t)len < sizeof(buffer->text) ? buffer->text : path;
}

const char *device_node(const char *path)
{
	const char *node = path ? below(path, NODES) : NULL;
	if (!node)
		return NULL;
	node += strspn(node, "/");
	return strcmp(node, "rdma_cm") == 0 || strncmp(node, "uverbs", strlen("uverbs")) == 0 ? node : NULL;
}

static int open_verbs(const char *node)
{
	struct path path;
	(void)snprintf(path.text, sizeof(path.text), "%s/" SYSFS_NAME "/class/infiniband_verbs/%.32s/ibdev", run_dir(), node);
	int fd = REAL(open)(path.text, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return -errno;
	char device[sizeof(((struct hello *)0)->device) + 1] = "";
	ssize_t got = REAL(read)(fd, device, sizeof(device) - 1);
	REAL(close)(fd);
	device[strcspn(device, "\n")] = '\0';
	return got > 0 ? verbs_open(device) : -ENODEV;
}

int open_device(const char *node, int flags)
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
