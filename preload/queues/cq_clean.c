// Drops the completions of a QP that is reset or destroyed, as the providers of NICs do.
// Programs rely on that when they use the QP again, or free what its request IDs point to.

#include "queues/cq_clean.h"

#include <infiniband/verbs.h>

PER_THREAD unsigned purge_open_polls;

struct purge purge_prepare(struct objects *objects, const struct command *cmd)
{
	const struct ib_uverbs_modify_qp *modify = cmd->request;
	const struct qp *qp = NULL;
	if (cmd->number == IB_USER_VERBS_CMD_DESTROY_QP)
		qp = table_get(&objects->qps, ((const struct ib_uverbs_destroy_qp *)cmd->request)->qp_handle);
	else if (cmd->number == IB_USER_VERBS_CMD_MODIFY_QP && (modify->attr_mask & IBV_QP_STATE) && modify->qp_state == IBV_QPS_RESET)
		qp = table_get(&objects->qps, modify->qp_handle);
	return qp ? (struct purge){qp->send_cq, qp->recv_cq, qp->number} : (struct purge){0};
}

// The entries between the two indexes are the consumer's, so it can close the gaps from the far end.
static void purge_ring(const struct ring *ring, uint32_t qp_number)
{
	uint32_t oldest = ring_consumer(ring);
	uint32_t kept = ring_producer(ring);
	for (uint32_t index = kept; index != oldest;) {
		index = (index - 1) & ring->mask;
		const struct completion *entry = ring_slot(ring, index);
		if (entry->wc.qp_num == qp_number)
			continue;
		kept = (kept - 1) & ring->mask;
		*(struct completion *)ring_slot(ring, kept) = *entry;
	}
	ring_set_consumer(ring, kept);
}

static void purge_cq(struct cq *cq, uint32_t qp_number)
{
	// A thread in the middle of a poll may hold this very lock, and then leaves the completions.
	if ((purge_open_polls > 0 ? pthread_mutex_trylock : pthread_mutex_lock)(&cq->queue.lock) != 0)
		return;
	if (cq->queue.ring.shared)
		purge_ring(&cq->queue.ring, qp_number);
	pthread_mutex_unlock(&cq->queue.lock);
}

void purge_run(struct purge purge)
{
	if (purge.send_cq)
		purge_cq(purge.send_cq, purge.qp_number);
	if (purge.recv_cq != purge.send_cq)
		purge_cq(purge.recv_cq, purge.qp_number);
}
