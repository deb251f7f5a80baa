#pragma once

#include "device/context.h"

int fault_ask(struct context *context, enum program_verb verb, uint32_t handle);

// Returns the error that a fault gives to this call of a verb on a QP, an SRQ or a CQ, or 0.
static inline int fault_of(struct context *context, enum program_verb verb, uint32_t handle)
{
	uint32_t faulty = atomic_load_explicit(&context->bells->shared->workers[0].faulty_verbs, memory_order_relaxed);
	return faulty & (1U << verb) ? fault_ask(context, verb, handle) : 0;
}
