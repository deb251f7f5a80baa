// Posting receives. A worker looks for one when a message needs it, so only a QP in the error state is rung for.

#include "queues/rq.h"

#include "check/work.h"
#include "device/uverbs.h"
#include "queues/faults.h"
#include "queues/wqe.h"
#include "wait/wait.h"

// Posts from *wr on, and leaves it at the first request that is refused.
static int post_locked(const struct context *context, const struct queue *queue, struct ibv_recv_wr **wr)
{
	const struct ring *ring = &queue->ring;
	if (!ring->shared)
		return -EINVAL;
	uint32_t index = ring_producer(ring);
	int result = 0;
	for (; *wr; *wr = (*wr)->next) {
		if ((uint32_t)(*wr)->num_sge > queue->max_sge)
			result = -EINVAL;
		else if (ring_full_at(ring, index))
			result = -ENOMEM;
		if (result < 0)
			break;
		struct rxe_recv_wqe *entry = ring_slot(ring, index);
		entry->wr_id = (*wr)->wr_id;
		entry_set_list(&entry->dma, (*wr)->sg_list, (*wr)->num_sge);
		index = ring_next(ring, index);
	}
	if (queue->track)
		check_receives(context, queue, ring_producer(ring), index);
	ring_set_producer(ring, index);
	return result;
}

// A queue of NULL refuses all. Receives are taken after the daemon has gone, and are then flushed.
static int post(struct context *context, struct queue *queue, enum program_verb verb, uint32_t handle, struct ibv_recv_wr *wr,
		struct ibv_recv_wr **bad_wr)
{
	int result = queue ? fault_of(context, verb, handle) : -EINVAL;
	if (result == 0) {
		pthread_mutex_lock(&queue->lock);
		result = post_locked(context, queue, &wr);
		pthread_mutex_unlock(&queue->lock);
		wait_note_progress();
	}
	if (result < 0)
		check_refused_receive(context, verb == VERB_POST_SRQ_RECV, handle, wr, result);
	if (bad_wr)
		*bad_wr = wr;
	return verbs_result(result);
}

int post_recv(struct ibv_qp *ibqp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
	struct context *context = verbs_context_of(ibqp->context);
	struct qp *qp = context ? table_get(&context->objects.qps, ibqp->handle) : NULL;
	bool receives = qp && qp->state != IBV_QPS_RESET && ibqp->qp_type != IBV_QPT_XRC_SEND;
	int result = post(context, receives ? &qp->recv : NULL, VERB_POST_RECV, ibqp->handle, wr, bad_wr);
	// The worker sets the word and then reads the producer index, so one of us sees the other.
	atomic_thread_fence(memory_order_seq_cst);
	if (qp && qp->recv.ring.shared && ring_header(&qp->recv.ring)->flushing)
		bells_ring(context->bells, qp->handle);
	return result;
}

int post_srq_recv(struct ibv_srq *ibsrq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
	struct context *context = verbs_context_of(ibsrq->context);
	struct queue *srq = context ? table_get(&context->objects.srqs, ibsrq->handle) : NULL;
	return post(context, srq, VERB_POST_SRQ_RECV, ibsrq->handle, wr, bad_wr);
}
