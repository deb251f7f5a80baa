// A verb that libibverbs or its provider refuses by itself never reaches the daemon. So under --check the
// verbs that can are wrapped: those that libibverbs exports in heap/verbs.c, and those in its tables in check/refusals.c.
#pragma once

#include <errno.h>
#include <stdint.h>

// No verb has more arguments, or any but integers and pointers.
typedef intptr_t any_verb(intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t);

// Is told of a call as it begins, with an error of 0, and again if it fails.
typedef void verb_observer(const char *verb, int error);
#define VERBS_OBSERVE "roced_verbs_observe"
void roced_verbs_observe(verb_observer *observer);

// How a verb tells of failure: by NULL, or by an int that is the errno itself, or is negative while errno has the cause.
enum verb_result { GIVES_POINTER, GIVES_INT };

#define WRAP_VERB(function, verb, result_kind, real, observer)                                                         \
	intptr_t function(intptr_t a, intptr_t b, intptr_t c, intptr_t d, intptr_t e, intptr_t f)                      \
	{                                                                                                              \
		verb_observer *notify = observer;                                                                      \
		if (notify)                                                                                            \
			notify(verb, 0);                                                                               \
		intptr_t result = (real)(a, b, c, d, e, f);                                                            \
		int error = result ? 0 : errno;                                                                        \
		if ((result_kind) == GIVES_INT)                                                                        \
			error = (int)result < 0 ? errno : (int)result;                                                 \
		if (notify && error != 0)                                                                              \
			notify(verb, error);                                                                           \
		return result;                                                                                         \
	}
