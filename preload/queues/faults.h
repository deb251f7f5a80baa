#pragma once

#include "device/context.h"

// The verbs that run in the program. The doorbell area has a bit for each, set while a fault names it.
enum program_verb { VERB_POST_SEND, VERB_POST_RECV, VERB_POST_SRQ_RECV, VERB_POLL_CQ, VERB_REQ_NOTIFY_CQ };

int fault_ask(struct context *context, enum program_verb verb, uint32_t handle);

// Returns the error that a fault gives to this call of a verb on a QP, an SRQ or a CQ, or 0.
static inline int fault_of(struct context *context, enum program_verb verb, uint32_t handle)
{
	uint32_t faulty = atomic_load_explicit(&context->bells->shared->workers[0].faulty_verbs, memory_order_relaxed);
	return faulty & (1U << verb) ? fault_ask(context, verb, handle) : 0;
}
