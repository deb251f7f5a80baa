// Polling and arming a CQ.

#include "queues/cq.h"

#include <string.h>

#include "check/refusals.h"
#include "check/work.h"
#include "device/event_channel.h"
#include "device/uverbs.h"
#include "queues/cqe.h"
#include "queues/faults.h"
#include "queues/flush.h"
#include "queues/trace.h"
#include "wait/wait.h"

_Static_assert(sizeof(struct ibv_wc) == sizeof(struct ib_uverbs_wc), "a ring's entry is copied out as it is");

// Finds a CQ's record for a call of a verb. It does so after the daemon has gone too, for the flushed work.
static int find(const struct ibv_context *ibcontext, uint32_t handle, enum program_verb verb, struct context **context, struct cq **cq)
{
	*context = verbs_context_of(ibcontext);
	*cq = *context ? table_get(&(*context)->objects.cqs, handle) : NULL;
	if (!*cq)
		return -ENOENT;
	_Atomic uint32_t *arm = &(*context)->bells->shared->arms[handle % MAX_CQS];
	if (atomic_load_explicit(arm, memory_order_relaxed) & ARM_ASKED)
		*arm &= ~ARM_ASKED;
	int error = fault_of(*context, verb, handle);
	if (error < 0)
		check_refused_call(verb == VERB_POLL_CQ ? "ibv_poll_cq" : "ibv_req_notify_cq", -error, true);
	return error;
}

// Takes no lock, so that threads that spin on one CQ do not hold each other up. A ring that a
// resize has given back stays mapped, but says nothing about the CQ.
static bool surely_empty(const struct queue *queue)
{
	const struct rxe_queue_buf *shared = queue->settled;
	return shared &&
	       __atomic_load_n(&shared->consumer_index, __ATOMIC_SEQ_CST) == __atomic_load_n(&shared->producer_index, __ATOMIC_SEQ_CST) &&
	       shared == queue->settled;
}

static bool worth_locking(struct context *context, struct cq *cq)
{
	if (!surely_empty(&cq->queue))
		return true;
	return (flush_if_lost(context, cq) || wait_on_empty(context->bells, &cq->empty)) && !surely_empty(&cq->queue);
}

static int take_locked(struct context *context, const struct ring *ring, int wanted, struct ib_uverbs_wc *wc, struct stamp *stamp)
{
	if (!ring->shared)
		return -EIO;
	uint32_t index = ring_consumer(ring);
	uint32_t end = ring_producer(ring);
	int taken = 0;
	for (; taken < wanted && index != end; taken++) {
		struct completion *entry = ring_slot(ring, index);
		cqe_place(context, entry);
		memcpy(&wc[taken], &entry->wc, sizeof(*wc));
		*stamp = entry->stamp;
		if (entry->wc.wc_flags & WC_TRACED) {
			wc[taken].wc_flags &= ~WC_TRACED;
			entry->stamp = trace_poll();
		}
		index = ring_next(ring, index);
	}
	if (taken > 0) {
		ring_set_consumer(ring, index);
		wait_note_progress();
	}
	if (check_tracking)
		check_completions(context, wc, taken);
	return taken;
}

// Moves up to wanted completions out of a CQ, and returns their number. stamp gets the last one's time.
static int take(struct context *context, struct cq *cq, int wanted, struct ib_uverbs_wc *wc, struct stamp *stamp)
{
	pthread_mutex_lock(&cq->queue.lock);
	int result = take_locked(context, &cq->queue.ring, wanted, wc, stamp);
	pthread_mutex_unlock(&cq->queue.lock);
	return result;
}

int poll_cq(struct ibv_cq *ibcq, int wanted, struct ibv_wc *wc)
{
	struct context *context;
	struct cq *cq;
	int result = find(ibcq->context, ibcq->handle, VERB_POLL_CQ, &context, &cq);
	return result == 0 && worth_locking(context, cq) ? take(context, cq, wanted, (void *)wc, &(struct stamp){0}) : result;
}

int req_notify_cq(struct ibv_cq *ibcq, int solicited_only)
{
	struct context *context;
	struct cq *cq;
	int result = find(ibcq->context, ibcq->handle, VERB_REQ_NOTIFY_CQ, &context, &cq);
	if (result == 0)
		result = connection_check(&context->connection);
	if (result == 0) {
		bells_arm(context->bells, ibcq->handle, solicited_only, events_quiet_arming(ibcq, cq));
		wait_note_progress();
	}
	return verbs_result(result);
}

// Returns the record of a CQ on which ibv_start_poll has succeeded.
static struct cq *polled(const struct ibv_cq_ex *ibcq)
{
	return table_get(&verbs_context_of(ibcq->context)->objects.cqs, ibcq->handle);
}

static int advance(struct ibv_cq_ex *ibcq, struct cq *cq)
{
	int taken = take(verbs_context_of(ibcq->context), cq, 1, &cq->current, &cq->current_stamp);
	if (taken <= 0)
		return taken < 0 ? taken : -ENOENT;
	ibcq->wr_id = cq->current.wr_id;
	ibcq->status = cq->current.status;
	return 0;
}

static int start_poll(struct ibv_cq_ex *ibcq, struct ibv_poll_cq_attr *attr)
{
	struct context *context;
	struct cq *cq;
	int result = attr && attr->comp_mask ? -EINVAL : find(ibcq->context, ibcq->handle, VERB_POLL_CQ, &context, &cq);
	if (result < 0)
		return verbs_result(result);
	if (!worth_locking(context, cq))
		return verbs_result(-ENOENT);
	pthread_mutex_lock(&cq->polling);
	result = advance(ibcq, cq);
	if (result < 0)
		pthread_mutex_unlock(&cq->polling);
	return verbs_result(result);
}

static int next_poll(struct ibv_cq_ex *ibcq)
{
	return verbs_result(advance(ibcq, polled(ibcq)));
}

static void end_poll(struct ibv_cq_ex *ibcq)
{
	pthread_mutex_unlock(&polled(ibcq)->polling);
}

#define READER(type, name, field)                                                                                      \
	static type name(struct ibv_cq_ex *ibcq)                                                                       \
	{                                                                                                              \
		return polled(ibcq)->current.field;                                                                    \
	}

READER(enum ibv_wc_opcode, read_opcode, opcode)
READER(uint32_t, read_vendor_err, vendor_err)
READER(uint32_t, read_byte_len, byte_len)
READER(__be32, read_imm_data, ex.imm_data)
READER(uint32_t, read_qp_num, qp_num)
READER(uint32_t, read_src_qp, src_qp)
READER(unsigned, read_wc_flags, wc_flags)
READER(uint32_t, read_slid, slid)
READER(uint8_t, read_sl, sl)
READER(uint8_t, read_dlid_path_bits, dlid_path_bits)

static uint64_t read_completion_ts(struct ibv_cq_ex *ibcq)
{
	return polled(ibcq)->current_stamp.clock;
}

static uint64_t read_completion_wallclock_ns(struct ibv_cq_ex *ibcq)
{
	return polled(ibcq)->current_stamp.wall;
}

// As on mlx5, tv_nsec holds all of the clock's ticks.
int query_rt_values(__attribute__((unused)) struct ibv_context *ibcontext, struct ibv_values_ex *values)
{
	if (values->comp_mask & ~IBV_VALUES_MASK_RAW_CLOCK)
		return verbs_result(-EINVAL);
	if (values->comp_mask)
		values->raw_clock = (struct timespec){.tv_nsec = (long)now_ns()};
	return 0;
}

void completions_take_over(struct ibv_cq_ex *cq)
{
	cq->start_poll = start_poll;
	cq->next_poll = next_poll;
	cq->end_poll = end_poll;
	cq->read_opcode = read_opcode;
	cq->read_vendor_err = read_vendor_err;
	cq->read_byte_len = read_byte_len;
	cq->read_imm_data = read_imm_data;
	cq->read_qp_num = read_qp_num;
	cq->read_src_qp = read_src_qp;
	cq->read_wc_flags = read_wc_flags;
	cq->read_slid = read_slid;
	cq->read_sl = read_sl;
	cq->read_dlid_path_bits = read_dlid_path_bits;
	cq->read_completion_ts = read_completion_ts;
	cq->read_completion_wallclock_ns = read_completion_wallclock_ns;
}
