#pragma once

#include "device/context.h"

// Copies the short message that a completion carries, if any, to its receive's buffer. The CQ is locked.
void cqe_place(struct context *context, struct completion *entry);
// Does so in every CQ, because a region is about to go. The caller must not hold the connection's lock.
void cqe_place_all(struct context *context);

// The completions that are to go once a QP is reset or destroyed. The providers of NICs drop them, and
// programs rely on that when they use the QP again, or free what its request IDs point to.
struct purge {
	struct cq *send_cq, *recv_cq; // NULL if there are none
	uint32_t qp_number;
};

struct purge purge_prepare(struct objects *objects, const struct command *cmd);
// The caller must not hold the connection's lock.
void purge_run(struct purge purge);
