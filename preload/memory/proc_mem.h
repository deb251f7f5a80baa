#pragma once

#include <stdbool.h>

// Opens /proc/self/mem and /proc/self/maps, or explains why it cannot.
bool own_memory_open(int fds[2]);
