#pragma once

#include <stdint.h>

// Returns the address of this process's canary page, or 0 if it cannot have one.
uint64_t canary_address(void);
