#pragma once

#include "daemon/command.h"

// Follows a command that has destroyed a queue. object is libibverbs's struct for it, and reported the response.
void acks_await_queue(enum queue_kind kind, const void *object, const uint32_t *reported);
// Follows a DESTROY_ID or a MIGRATE_ID that succeeded. uid is librdmacm's name for the ID.
void acks_await_id(enum ack_waiter waiter, uint64_t uid, uint32_t handle, uint32_t reported);
