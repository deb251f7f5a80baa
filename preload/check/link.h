// The way to the checker of rocectl run --check.
#pragma once

#include <stddef.h>

#include "check/protocol.h"
#include "util/process.h"

// Set while the thread runs the library's own code, whose use of memory is not the program's.
// It is volatile because the compiler believes that malloc and free cannot read it.
extern PER_THREAD volatile unsigned check_inside;

// Connects, unless the process has. Reports whether it has a checker.
bool check_connect(void);
bool check_connected(void);
// Sends a message, with a descriptor unless that is -1. Returns the reply if it waits for one. Without a checker it returns false.
bool check_send(struct check_message message, const void *payload, size_t length, int fd);

static inline void check_tell(struct check_message message)
{
	check_send(message, NULL, 0, -1);
}

static inline bool check_ask(struct check_message message)
{
	message.waits = true;
	return check_send(message, NULL, 0, -1);
}
