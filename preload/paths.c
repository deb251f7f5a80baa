// The RDMA parts of /sys and /dev, which the daemon keeps as a tree in its run directory.

#include "paths.h"

#include <stdio.h>
#include <string.h>

#include "process.h"
#include "protocol.h"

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
