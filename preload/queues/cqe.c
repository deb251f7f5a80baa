// The completions that lie in a CQ: placing their short messages, and dropping those of a QP that has gone.

#include "queues/cqe.h"

#include <infiniband/verbs.h>
#include <sys/param.h>

void cqe_place(struct context *context, struct completion *entry)
{
	if (!(entry->wc.wc_flags & WC_INLINE))
		return;
	const struct inline_receive *message = &entry->inline_receive;
	uint32_t length = MIN(message->to.length, sizeof(message->data));
	if (entry->wc.status == IBV_WC_SUCCESS && !region_write(&context->regions, message->to.lkey, message->to.addr, length, message->data))
		entry->wc.status = IBV_WC_LOC_PROT_ERR;
	entry->wc.wc_flags &= ~WC_INLINE;
}

static void place_unpolled(void *record, void *context)
{
	struct queue *queue = record;
	const struct ring *ring = &queue->ring;
	pthread_mutex_lock(&queue->lock);
	if (queue->settled)
		for (uint32_t index = ring_consumer(ring), end = ring_producer(ring); index != end; index = ring_next(ring, index))
			cqe_place(context, ring_slot(ring, index));
	pthread_mutex_unlock(&queue->lock);
}

void cqe_place_all(struct context *context)
{
	uint32_t arrived = context->bells->shared->workers[0].waiters.inline_receives;
	if (arrived == context->inline_receives_placed)
		return;
	table_each(&context->objects.cqs, place_unpolled, context);
	context->inline_receives_placed = arrived;
}

struct purge purge_prepare(struct objects *objects, const struct command *cmd)
{
	const struct ib_uverbs_modify_qp *modify = cmd->request;
	const struct qp *qp = NULL;
	if (cmd->destroys == QUEUE_QP)
		qp = table_get(&objects->qps, cmd->handle);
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
	pthread_mutex_lock(&cq->queue.lock);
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
