#pragma once

#include <stdint.h>

// Prepares for check_site. The process must have a checker.
void check_sites_start(void);
// Returns the number by which the checker knows the thread's present stack of calls, or 0.
uint32_t check_site(void);
