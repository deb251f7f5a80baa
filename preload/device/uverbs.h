#pragma once

#include "device/context.h"
#include "util/process.h"

// The descriptor, plus 1, of the device that the thread has just opened, until it is first used; else 0.
extern PER_THREAD int verbs_opening;
// Set while a thread makes a CQ with timestamps.
extern PER_THREAD bool verbs_creating_stamped_cq;

// Opens a device, and returns the program's descriptor.
int verbs_open(const char *device);
// Says that libibverbs is opening the device. take_over is called once it has filled the context's tables.
void verbs_adopt(struct ibv_context *ibcontext, void (*take_over)(struct context *context));
// Returns NULL unless the device is roced's and its descriptor is open.
struct context *verbs_context_of(const struct ibv_context *context);

// Gives a result the form that libibverbs's callers expect: 0, or an errno that is also in errno.
static inline int verbs_result(int result)
{
	if (result < 0)
		errno = -result;
	return -result;
}
