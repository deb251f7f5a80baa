#pragma once

#include "device/paths.h"

// Opens a PATH_TREE or a PATH_NODE, and returns the program's descriptor.
int attribute_open(const struct path *path, int flags);
// Brings a file up to date for a call that opens it by itself.
void attribute_refresh(const struct path *path);
