#pragma once

#include <stddef.h>

#include "daemon/protocol.h"

enum queue_kind { NO_QUEUE, QUEUE_QP, QUEUE_SRQ, QUEUE_CQ };

// A copy of a verbs command, and the parts of it that the library looks at.
struct command {
	_Alignas(8) char bytes[MAX_COMMAND_BYTES];
	uint32_t number; // the same for a command's plain and extended form
	bool extended;
	void *request;
	enum queue_kind makes, destroys;
	void *parameters; // of a new queue, from its user_handle on. Both forms begin alike from there
	uint32_t handle;  // of the queue that is destroyed
	char *response; // the program's buffer
	size_t room;
	size_t driver_offset; // of an extended command's response; else 0
};

// The daemon checks the framing. Past the command's end the copy is zero, so that any request
// can be read from it whatever its length.
int command_parse(struct command *cmd, const void *bytes, size_t len);
