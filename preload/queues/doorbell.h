#pragma once

#include <stdbool.h>

#include "daemon/protocol.h"
#include "device/files.h"
#include "util/process.h"

// A context's way to its workers.
struct bells {
	_Atomic unsigned refs; // the context's, and one for each thread that waits for an event
	struct doorbells *shared;
	private_fd wake[MAX_WORKERS]; // eventfds
	unsigned workers;
	_Atomic unsigned last_rung; // the worker that is likeliest to serve the context next
};

// Takes over the eventfds, and a struct bells of zeros from malloc. Whatever the result, bells_close and bells_put must follow.
int bells_open(struct bells *bells, int ring_file, const int *eventfds, unsigned workers);
void bells_close(struct bells *bells);
void bells_put(struct bells *bells);
// Announces new work on a send queue. Only the first ring after a worker fell asleep makes a system call.
void bells_ring(struct bells *bells, uint32_t qp_handle);
void bells_arm(struct bells *bells, uint32_t cq_handle, bool solicited_only, uint32_t quiet);

// Returns the time if the context is being traced, and else 0.
static inline uint64_t bells_trace_time(const struct bells *bells)
{
	return atomic_load_explicit(&bells->shared->workers[0].traced, memory_order_relaxed) ? now_ns() : 0;
}
