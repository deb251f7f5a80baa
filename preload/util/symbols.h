#pragma once

#define VERBS_VERSION "IBVERBS_1.1"

// Returns the function that a hook stands in for, or NULL.
void *real_verb(const char *name, const void *hook, const void *caller);
