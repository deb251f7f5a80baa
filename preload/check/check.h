// The library's part in rocectl run --check, and in telling valgrind of received data.
// It only observes: the checker draws the conclusions. Otherwise these calls do nothing.
#pragma once

#include "daemon/command.h"
#include "device/context.h"

// The process has opened a device or an rdma_cm channel. Reports whether it has a checker.
bool check_start(void);
// A context has begun, and has no objects yet.
void check_open(struct context *context, const char *device);
// A context is about to end.
void check_close(struct context *context);
// These go around a verbs command. destroyed is the track of the queue that it destroys, if any.
void check_before(void);
void check_after(struct context *context, const struct command *cmd, const struct exchange *x, int result, struct track *destroyed);
// Follows a command of rdma_cm.
void check_cm_command(const struct exchange *x, const void *command, size_t len, int result);
// The program is about to read a completion channel.
void check_reading_channel(const struct context *context);
