#pragma once

struct path {
	char text[512];
};

// Returns path itself, or its place in the daemon's tree, written to buffer.
const char *redirect(const char *path, struct path *buffer);
// Returns the name of an RDMA device node, or NULL for any other path.
const char *device_node(const char *path);
