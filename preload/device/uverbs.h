#pragma once

#include "device/context.h"
#include "util/process.h"

// The descriptor, plus 1, of the device that the thread has just opened, until it is first used; else 0.
extern PER_THREAD int verbs_opening;
// What the provider would refuse or drop of the object that a thread is making.
extern PER_THREAD struct verbs_making {
	bool stamped_cq, xrc_send_qp;
	const struct ibv_pd *domain_of_cq;
} verbs_making;

// Opens a device, and returns the program's descriptor.
int verbs_open(const char *device);
// Says that libibverbs is opening the device. take_over is called once it has filled the context's tables.
void verbs_adopt(struct ibv_context *ibcontext, void (*take_over)(struct context *context));
// Returns NULL unless the device is roced's and its descriptor is open.
struct context *verbs_context_of(const struct ibv_context *context);

// Gives a command of the library's own, which goes the way of those that libibverbs writes. A request
// that has a response begins with room for a pointer. fd is sent along, unless it is -1.
int verbs_command(const struct ibv_context *ibcontext, uint32_t number, const void *request, size_t length, void *response, size_t room, int fd);
#define VERBS_ASK(ibcontext, number, request, response) verbs_command(ibcontext, number, request, sizeof(*(request)), response, sizeof(*(response)), -1)
#define VERBS_TELL(ibcontext, number, request) verbs_command(ibcontext, number, request, sizeof(*(request)), NULL, 0, -1)

// Returns a new object, or frees it and sets errno if result is an error.
void *verbs_object(void *object, int result);

// Gives a result the form that libibverbs's callers expect: 0, or an errno that is also in errno.
static inline int verbs_result(int result)
{
	if (result < 0)
		errno = -result;
	return -result;
}
