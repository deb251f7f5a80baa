// The library's part in rocectl run --check, and in telling valgrind of received data.
// It only observes: the checker draws the conclusions. Otherwise these calls do nothing.
#pragma once

#include "daemon/command.h"
#include "device/context.h"

// A context has begun, and has no objects yet.
void check_open(struct context *context, const char *device);
// A context is about to end.
void check_close(struct context *context);
// These go around a verbs command. The first returns what the second wants as destroyed.
struct track *check_before(struct context *context, const struct command *cmd);
void check_after(struct context *context, const struct command *cmd, const struct exchange *x, int result, struct track *destroyed);
