#pragma once

#include "queues/objects.h"
#include "util/process.h"

// The completions that are to go once a command has succeeded.
struct purge {
	struct cq *send_cq, *recv_cq; // NULL if there are none
	uint32_t qp_number;
};

// How many CQs this thread has locked with ibv_start_poll.
extern PER_THREAD unsigned purge_open_polls;

struct purge purge_prepare(struct objects *objects, const struct command *cmd);
// The caller must not hold the connection's lock.
void purge_run(struct purge purge);
