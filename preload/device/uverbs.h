#pragma once

#include "device/context.h"
#include "util/process.h"

// Set while a thread opens a device whose sends the library will post itself.
extern PER_THREAD bool verbs_opening_fast_path;
// Set while a thread makes a CQ with timestamps.
extern PER_THREAD bool verbs_creating_stamped_cq;

// Opens a device, and returns the program's descriptor.
int verbs_open(const char *device);
// Returns NULL unless the device is roced's and its descriptor is open.
struct context *verbs_context_of(const struct ibv_context *context);

// Gives a result the form that libibverbs's callers expect: 0, or an errno that is also in errno.
static inline int verbs_result(int result)
{
	if (result < 0)
		errno = -result;
	return -result;
}
