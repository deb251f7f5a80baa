#pragma once

#include <stddef.h>

// A queue with entries of so many bytes is being destroyed while errno is ENOMEM. This tells the user if that is because it could not be mapped.
void mmap_limits_explain(size_t bytes);
