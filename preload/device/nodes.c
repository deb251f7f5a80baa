// Opening a node in /dev/infiniband.

#include "device/nodes.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "device/cm.h"
#include "device/paths.h"
#include "device/uverbs.h"
#include "util/process.h"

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

int node_open(const char *node, int flags)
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
