#pragma once

#include <infiniband/verbs.h>

#include "daemon/connection.h"
#include "memory/regions.h"
#include "queues/doorbell.h"
#include "queues/objects.h"

// An open verbs device.
struct context {
	struct connection connection;
	_Atomic unsigned refs; // its own file's, and one for each event file
	struct bells *bells;
	_Atomic uint32_t inline_receives_placed; // the daemon's count of them, as cqe_place_all last found it
	_Atomic uint64_t next_look_ms; // when an empty poll next asks whether the daemon has gone
	struct ibv_context *ibcontext; // NULL unless libibverbs has opened the device
	// While libibverbs opens it, the descriptor for asynchronous events that it has yet to ask for; else -1.
	int withheld_async_fd;
	void (*take_over)(struct context *context); // see hooks/verbs_ops.c
	// The provider's functions, which the library's own call first.
	struct ibv_cq_ex *(*create_cq_ex)(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr);
	struct ibv_qp *(*create_qp_ex)(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr);
	struct objects objects;
	struct regions regions;
};

// Returns the program's descriptor, which is not yet a file, and a context with one reference.
int context_open(const char *device, struct context **out);
// Serves file_ops.forked.
void context_forked(void *context);
// Frees all that the context has, here and in the daemon, but not the context itself.
void context_end(struct context *context);
void context_put(struct context *context);
