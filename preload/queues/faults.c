// Injected faults in the verbs that never reach the daemon. It counts and decides their calls too.

#include "queues/faults.h"

__attribute__((cold)) int fault_ask(struct context *context, enum program_verb verb, uint32_t handle)
{
	struct ask_fault_cmd cmd = {verb, handle};
	struct exchange x = OWN_COMMAND(CMD_ASK_FAULT, &cmd, sizeof(cmd));
	return connection_exchange(&context->connection, &x) == 0 ? -*(const int *)x.data : 0; // a daemon that has gone has no faults
}
