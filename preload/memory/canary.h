#pragma once

#include <stdint.h>

// Returns the address of this process's witness page, or 0 if it cannot have one.
uint64_t witness_address(void);
