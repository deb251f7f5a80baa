#pragma once

#include <stddef.h>

#include "daemon/protocol.h"

#define EXTENDED(command) (IB_USER_VERBS_CMD_FLAG_EXTENDED | (command))

// A copy of a verbs command, and the parts of it that the library looks at.
struct command {
	_Alignas(8) char bytes[MAX_COMMAND_BYTES];
	uint32_t number;
	void *request;
	char *response; // the program's buffer
	size_t room;
	size_t driver_offset; // of an extended command's response
};

// The daemon checks the framing. Past the command's end the copy is zero, so that any request
// can be read from it whatever its length.
int command_parse(struct command *cmd, const void *bytes, size_t len);
