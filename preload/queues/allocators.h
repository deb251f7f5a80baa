#pragma once

#include <infiniband/verbs.h>

#include "queues/objects.h"

struct parent_domain {
	struct ibv_pd pd;
	// The program's allocator, or NULL.
	void *(*alloc)(struct ibv_pd *pd, void *pd_context, size_t size, size_t alignment, uint64_t resource_type);
	void (*free)(struct ibv_pd *pd, void *pd_context, void *ptr, uint64_t resource_type);
	void *pd_context;
	_Atomic unsigned cqs; // the daemon does not know which CQs have it
};

// Neither of these may be called under a lock, since they call the program.

// Gives the queue that a command has just made its buffer. A CQ's command does not name its domain, so the caller does.
int buffer_allocate(struct objects *objects, const struct command *cmd, struct queue *queue, const struct ibv_pd *of_cq);
void buffer_free(struct queue_buffer buffer);
