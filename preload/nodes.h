#pragma once

// Opens what device_node named, and returns the program's descriptor.
int node_open(const char *node, int flags);
