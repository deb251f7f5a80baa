// Injected faults in the verbs that never reach the daemon. It counts and decides their calls too.

#include "queues/faults.h"

#include <string.h>

__attribute__((cold)) int fault_ask(struct context *context, enum program_verb verb, uint32_t handle)
{
	uint32_t error = 0;
	struct {
		struct ib_uverbs_cmd_hdr header;
		struct ask_fault_cmd call;
	} cmd = {{CMD_ASK_FAULT, sizeof(cmd) / 4, sizeof(error) / 4}, {verb, handle}};
	struct exchange x = {.command = &cmd, .command_len = sizeof(cmd)};
	if (connection_exchange(&context->connection, &x) == 0) // a daemon that has gone has no faults
		memcpy(&error, x.data, sizeof(error));
	return -(int)error;
}
