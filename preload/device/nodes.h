#pragma once

// Opens a node of /dev/infiniband, and returns the program's descriptor.
int node_open(const char *node, int flags);
