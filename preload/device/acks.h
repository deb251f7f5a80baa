#pragma once

#include "daemon/command.h"
#include "queues/objects.h"

// Returns the struct of libibverbs that a command is about to destroy, or NULL.
const void *acks_object(struct objects *objects, const struct command *cmd);
// Follows a verbs command that succeeded. object is what acks_object returned.
void acks_follow(struct objects *objects, const struct command *cmd, const void *response, const void *object);
// Follows a DESTROY_ID or a MIGRATE_ID that succeeded. uid is librdmacm's name for the ID.
void acks_await_id(enum ack_waiter waiter, uint64_t uid, uint32_t handle, uint32_t reported);
