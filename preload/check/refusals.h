#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

// Has the checker hear of the verbs that fail on a context without a command. Its tables must be complete.
void check_refusals_start(struct ibv_context *context);
// Says that the checker has heard why the thread's present call fails.
void check_refusal_told(void);
// Tells of a call that fails. Reports nothing without a checker.
void check_refused_call(const char *verb, int error, bool injected);
