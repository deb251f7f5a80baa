// Writes work requests into a send queue, for both of libibverbs's ways to post them.
//
// It checks only what must be refused at the call. The daemon checks the rest, and answers
// with a completion.

#include "queues/sq.h"

#include <string.h>
#include <sys/param.h>

#include "check/work.h"
#include "device/uverbs.h"
#include "queues/faults.h"
#include "queues/wqe.h"
#include "wait/wait.h"

int sender_find(struct sender *s, const struct ibv_qp *ibqp)
{
	s->context = verbs_context_of(ibqp->context);
	s->qp = s->context ? table_get(&s->context->objects.qps, ibqp->handle) : NULL;
	if (s->qp)
		return 0;
	return ibqp->qp_type == IBV_QPT_XRC_RECV ? -EINVAL : -ENOENT;
}

void sender_start(struct sender s)
{
	pthread_mutex_lock(&s.qp->send.lock);
	s.qp->cursor = ring_producer(&s.qp->send.ring);
	s.qp->last = NULL;
	s.qp->error = connection_check(&s.context->connection);
	sender_fail(s, fault_of(s.context, VERB_POST_SEND, s.qp->handle));
	if (s.qp->state < IBV_QPS_RTS)
		sender_fail(s, -EINVAL);
}

void sender_fail(struct sender s, int error)
{
	if (s.qp->error == 0)
		s.qp->error = error;
}

struct rxe_send_wqe *sender_add(struct sender s, uint64_t id, uint32_t opcode, unsigned flags)
{
	const struct ring *ring = &s.qp->send.ring;
	if (opcode < 32 && (s.qp->missing_opcodes >> opcode & 1))
		sender_fail(s, -EINVAL);
	if (ring_full_at(ring, s.qp->cursor))
		sender_fail(s, -ENOMEM);
	if (s.qp->error)
		return NULL;
	// The daemon reads nothing between the arguments and the length, so those cache lines stay untouched.
	struct rxe_send_wqe *entry = ring_slot(ring, s.qp->cursor);
	memset(&entry->wr, 0, offsetof(struct rxe_send_wr, wr) + sizeof(entry->wr.wr.mw));
	entry->wr.wr_id = id;
	entry->wr.opcode = opcode;
	entry->wr.send_flags = flags & ~(SEND_COPIED | IBV_SEND_INLINE);
	entry->dma.length = 0;
	entry->dma.num_sge = 0;
	s.qp->cursor = ring_next(ring, s.qp->cursor);
	s.qp->last = entry;
	return entry;
}

// Returns the request to complete, or NULL after a fault. It is one if there is no request, or if
// the caller's arguments are not valid.
static struct rxe_send_wqe *last_if(struct sender s, bool valid)
{
	if (!valid || !s.qp->last)
		sender_fail(s, -EINVAL);
	return s.qp->error ? NULL : s.qp->last;
}

void sender_set_remote(struct sender s, uint32_t rkey, uint64_t addr)
{
	struct rxe_send_wqe *entry = last_if(s, true);
	if (!entry)
		return;
	entry->wr.wr.rdma.remote_addr = addr;
	entry->wr.wr.rdma.rkey = rkey;
}

void sender_set_atomic(struct sender s, uint32_t rkey, uint64_t addr, uint64_t compare_add, uint64_t swap)
{
	struct rxe_send_wqe *entry = last_if(s, true);
	if (!entry)
		return;
	entry->wr.wr.atomic.remote_addr = addr;
	entry->wr.wr.atomic.compare_add = compare_add;
	entry->wr.wr.atomic.swap = swap;
	entry->wr.wr.atomic.rkey = rkey;
}

void sender_set_bind(struct sender s, const struct ibv_mw *mw, uint32_t rkey, const struct ibv_mw_bind_info *info)
{
	struct rxe_send_wqe *entry = last_if(s, mw != NULL);
	if (!entry)
		return;
	entry->wr.wr.mw.addr = info->addr;
	entry->wr.wr.mw.length = info->length;
	entry->wr.wr.mw.mr_lkey = info->mr ? info->mr->lkey : 0; // a bind of no bytes needs no region
	entry->wr.wr.mw.mw_rkey = mw->rkey;
	entry->wr.wr.mw.rkey = rkey;
	entry->wr.wr.mw.access = info->mw_access_flags;
}

void sender_set_destination(struct sender s, const struct ibv_ah *ah, uint32_t qpn, uint32_t qkey)
{
	struct rxe_send_wqe *entry = last_if(s, ah != NULL);
	if (!entry)
		return;
	// No AH has the number 0, so one of another context fails in the daemon.
	bool ours = verbs_context_of(ah->context) == s.context;
	uint32_t number = ours ? (uintptr_t)table_get(&s.context->objects.ahs, ah->handle) : 0;
	memcpy(&entry->wr.wr, &(struct ud_args){.qpn = qpn, .qkey = qkey, .ah = number}, sizeof(struct ud_args));
}

void sender_set_srq(struct sender s, uint32_t number)
{
	struct rxe_send_wqe *entry = last_if(s, true);
	if (entry)
		memcpy((char *)entry + SEND_SRQ_OFFSET, &number, sizeof(number));
}

void sender_set_list(struct sender s, const struct ibv_sge *list, size_t count)
{
	struct rxe_send_wqe *entry = last_if(s, count <= s.qp->send.max_sge);
	if (entry)
		entry_set_list(&entry->dma, list, count);
}

void sender_append_inline(struct sender s, const void *data, size_t len)
{
	const struct rxe_send_wqe *last = s.qp->last;
	struct rxe_send_wqe *entry = last_if(s, last && len <= s.qp->max_inline && last->dma.length <= s.qp->max_inline - len);
	if (!entry || len == 0)
		return;
	memcpy(entry->dma.inline_data + entry->dma.length, data, len);
	entry->dma.length += len;
	entry->wr.send_flags |= IBV_SEND_INLINE;
}

static bool carries_payload(uint32_t opcode)
{
	return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_SEND_WITH_INV ||
	       opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

// Counts a request, and reports whether a fence in the queue, its own or an earlier one, may still hold it back.
static bool behind_fence(struct qp *qp, const struct rxe_send_wqe *entry, uint32_t index)
{
	const struct ring *ring = &qp->send.ring;
	if (entry->wr.send_flags & IBV_SEND_FENCE)
		qp->since_fence = 1;
	else if (qp->since_fence > 0)
		qp->since_fence = qp->since_fence <= ((index - ring_consumer(ring)) & ring->mask) ? qp->since_fence + 1 : 0;
	return qp->since_fence > 0;
}

// Puts a short payload behind its SGE, which saves the daemon a system call.
static void copy_payload(struct sender s, struct rxe_send_wqe *entry)
{
	size_t room = ring_slot_bytes(&s.qp->send.ring) - sizeof(*entry) - sizeof(struct rxe_sge);
	if (entry->dma.num_sge != 1 || entry->dma.length > room || !carries_payload(entry->wr.opcode) || (entry->wr.send_flags & IBV_SEND_INLINE))
		return;
	struct rxe_sge sge = entry->dma.sge[0];
	if (region_read(&s.context->regions, sge.lkey, sge.addr, sge.length, entry->dma.inline_data + sizeof(sge)))
		entry->wr.send_flags |= SEND_COPIED;
}

// Payloads are copied only now, because a program may fill its buffers until ibv_wr_complete.
void sender_finish(struct sender s, uint32_t end)
{
	const struct ring *ring = &s.qp->send.ring;
	uint32_t first = ring_producer(ring);
	bool readable = !s.qp->send.track || check_sends(s.context, s.qp, first, end);
	for (uint32_t index = first; index != end; index = ring_next(ring, index))
		// Behind a fence the payload stays where it is, since a READ or an atomic may still be filling that memory.
		if (!behind_fence(s.qp, ring_slot(ring, index), index) && readable)
			copy_payload(s, ring_slot(ring, index));
	uint64_t posted = bells_trace_time(s.context->bells);
	for (uint32_t index = first; posted != 0 && index != end; index = ring_next(ring, index))
		memcpy((char *)ring_slot(ring, index) + SEND_POSTED_OFFSET, &posted, sizeof(posted));
	ring_set_producer(ring, end);
	pthread_mutex_unlock(&s.qp->send.lock);
	if (first != end) {
		// A QP that has moved to another worker has its new doorbell, plus 1, in the ring's header.
		uint32_t moved = atomic_load_explicit(&ring_header(ring)->handle, memory_order_relaxed);
		bells_ring(s.context->bells, moved ? moved - 1 : s.qp->handle);
		wait_note_progress();
	}
}

void sender_abort(struct sender s)
{
	pthread_mutex_unlock(&s.qp->send.lock);
}
