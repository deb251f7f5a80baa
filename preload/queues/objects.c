// Follows the commands that make, change and destroy CQs, QPs, SRQs and AHs, so that the library
// can reach their rings without knowing the provider's private structures.

#include "queues/objects.h"

#include <infiniband/verbs.h>
#include <stdlib.h>

#include "util/process.h"

struct queue *objects_queue(struct objects *objects, enum queue_kind kind, uint32_t handle)
{
	return kind == NO_QUEUE ? NULL : table_get(kind == QUEUE_QP ? &objects->qps : kind == QUEUE_SRQ ? &objects->srqs : &objects->cqs, handle);
}

static int open_ring(struct objects *objects, struct queue *queue, struct mminfo place, size_t entry_bytes)
{
	int result = ring_open(&queue->ring, &objects->file, place, entry_bytes);
	queue->settled = queue->ring.shared;
	return result;
}

static int open_completions(struct objects *objects, struct cq *cq, const struct mminfo *place)
{
	return open_ring(objects, &cq->queue, *place, sizeof(struct completion));
}

static int open_receives(struct objects *objects, struct queue *queue, const struct mminfo *place)
{
	return open_ring(objects, queue, *place, sizeof(struct rxe_recv_wqe) + queue->max_sge * sizeof(struct rxe_sge));
}

static struct queue new_queue(uint32_t max_sge)
{
	return (struct queue){.lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP, .max_sge = max_sge};
}

// Enters a new record in its table, or frees it if result is an error.
static int keep(struct table *table, uint32_t handle, void *record, int result)
{
	if (result == 0 && !table_set(table, handle, record))
		result = -ENOMEM;
	if (result < 0)
		free(record);
	return result;
}

static int add_cq(struct objects *objects, const struct ib_uverbs_create_cq_resp *resp, const struct mminfo *place)
{
	struct cq *cq = table_get(&objects->cqs, resp->cq_handle);
	if (!cq) {
		cq = malloc(sizeof(*cq));
		if (cq)
			*cq = (struct cq){.queue = new_queue(0), .polling = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP};
		if (keep(&objects->cqs, resp->cq_handle, cq, cq ? 0 : -ENOMEM) < 0)
			return -ENOMEM;
	}
	return open_completions(objects, cq, place);
}

static int add_srq(struct objects *objects, const struct command *cmd, const struct ib_uverbs_create_srq_resp *resp)
{
	struct queue *srq = malloc(sizeof(*srq));
	if (!srq)
		return -ENOMEM;
	*srq = new_queue(resp->max_sge);
	const struct ib_uverbs_create_xsrq *request = cmd->request;
	if (cmd->number == IB_USER_VERBS_CMD_CREATE_XSRQ && request->srq_type == IBV_SRQT_XRC) {
		srq->xrc_cq = table_get(&objects->cqs, request->cq_handle);
		srq->xrc_number = resp->srqn;
	}
	return keep(&objects->srqs, resp->srq_handle, srq, open_receives(objects, srq, (const void *)(resp + 1)));
}

static int add_qp(struct objects *objects, const struct ib_uverbs_ex_create_qp *asked, const struct ib_uverbs_create_qp_resp *resp,
		  const struct rxe_create_qp_resp *places)
{
	if (places->sq_mi.size == 0)
		return 0;
	struct qp *qp = malloc(sizeof(*qp));
	if (!qp)
		return -ENOMEM;
	*qp = (struct qp){
		.send = new_queue(resp->max_send_sge),
		.recv = new_queue(resp->max_recv_sge),
		.send_cq = table_get(&objects->cqs, asked->send_cq_handle),
		.recv_cq = table_get(&objects->cqs, asked->recv_cq_handle),
		.srq = places->rq_mi.size == 0 ? table_get(&objects->srqs, asked->srq_handle) : NULL,
		.handle = resp->qp_handle,
		.number = resp->qpn,
		.max_inline = resp->max_inline_data,
		.missing_opcodes = resp->reserved,
	};
	size_t list_bytes = qp->send.max_sge * sizeof(struct rxe_sge);
	size_t tail_bytes = list_bytes > qp->max_inline ? list_bytes : qp->max_inline;
	int result = open_ring(objects, &qp->send, places->sq_mi, sizeof(struct rxe_send_wqe) + tail_bytes);
	if (result == 0 && places->rq_mi.size > 0)
		result = open_receives(objects, &qp->recv, &places->rq_mi);
	return keep(&objects->qps, qp->handle, qp, result);
}

static int add_ah(struct objects *objects, const struct ib_uverbs_create_ah_resp *resp)
{
	const struct ah_number_resp *driver = (const void *)(resp + 1);
	return table_set(&objects->ahs, resp->ah_handle, (void *)(uintptr_t)driver->number) ? 0 : -ENOMEM;
}

static struct cq *resized_cq(struct objects *objects, const struct command *cmd)
{
	const struct ib_uverbs_resize_cq *resize = cmd->request;
	return cmd->number == IB_USER_VERBS_CMD_RESIZE_CQ ? table_get(&objects->cqs, resize->cq_handle) : NULL;
}

static struct queue *resized_srq(struct objects *objects, const struct command *cmd)
{
	const struct ib_uverbs_modify_srq *modify = cmd->request;
	bool resizes = cmd->number == IB_USER_VERBS_CMD_MODIFY_SRQ && (modify->attr_mask & IBV_SRQ_MAX_WR);
	return resizes ? table_get(&objects->srqs, modify->srq_handle) : NULL;
}

struct queue *objects_begin_resize(struct objects *objects, const struct command *cmd)
{
	struct cq *cq = cmd->destroys == QUEUE_CQ ? table_get(&objects->cqs, cmd->handle) : resized_cq(objects, cmd);
	struct queue *queue = cq ? &cq->queue : resized_srq(objects, cmd);
	if (!queue)
		return NULL;
	pthread_mutex_lock(&queue->lock);
	queue->settled = NULL;
	return queue;
}

void objects_end_resize(struct queue *queue)
{
	queue->settled = queue->ring.shared;
	pthread_mutex_unlock(&queue->lock);
}

static int record_resize(struct objects *objects, const struct command *cmd, const void *response)
{
	struct cq *cq = resized_cq(objects, cmd);
	if (cq)
		return open_completions(objects, cq, (const void *)((const struct ib_uverbs_resize_cq_resp *)response + 1));
	struct queue *srq = resized_srq(objects, cmd);
	return srq ? open_receives(objects, srq, response) : 0;
}

static void record_state(struct objects *objects, const struct ib_uverbs_modify_qp *modify)
{
	struct qp *qp = table_get(&objects->qps, modify->qp_handle);
	if (qp && (modify->attr_mask & IBV_QP_STATE))
		qp->state = modify->qp_state;
}

static void forget_quiet_events(void *cq, __attribute__((unused)) void *argument)
{
	quiet_forget_cq(&((struct cq *)cq)->quiet);
}

// libibverbs waits until as many events are acknowledged as the response says were read.
static void remove_cq(struct objects *objects, uint32_t handle, struct ib_uverbs_destroy_cq_resp *response)
{
	struct cq *cq = table_get(&objects->cqs, handle);
	if (!cq)
		return;
	quiet_forget_cq(&cq->quiet);
	response->comp_events_reported += cq->quiet.taken;
	cq->quiet.taken = 0;
	cq->queue.ring.shared = NULL;
}

// Returns the driver's part of a response, whose own part has so many bytes in a plain command.
static const void *driver_part(const struct command *cmd, const void *response, size_t plain_bytes)
{
	return (const char *)response + (cmd->extended ? cmd->driver_offset : plain_bytes);
}

int objects_record(struct objects *objects, const struct command *cmd, void *response)
{
	switch (cmd->number) {
	case IB_USER_VERBS_CMD_CREATE_CQ:
		return add_cq(objects, response, driver_part(cmd, response, sizeof(struct ib_uverbs_create_cq_resp)));
	case IB_USER_VERBS_CMD_CREATE_QP:
		return add_qp(objects, cmd->parameters, response, driver_part(cmd, response, sizeof(struct ib_uverbs_create_qp_resp)));
	case IB_USER_VERBS_CMD_CREATE_SRQ:
	case IB_USER_VERBS_CMD_CREATE_XSRQ:
		return add_srq(objects, cmd, response);
	case IB_USER_VERBS_CMD_CREATE_AH:
		return add_ah(objects, response);
	case CMD_ALLOC_PARENT_DOMAIN:
		return table_set(&objects->parent_domains, *(const uint32_t *)response, *(void **)cmd->parameters) ? 0 : -ENOMEM;

	case IB_USER_VERBS_CMD_RESIZE_CQ:
	case IB_USER_VERBS_CMD_MODIFY_SRQ:
		return record_resize(objects, cmd, response);
	case IB_USER_VERBS_CMD_MODIFY_QP:
		record_state(objects, cmd->request);
		return 0;

	case IB_USER_VERBS_CMD_DESTROY_CQ:
		remove_cq(objects, cmd->handle, response);
		return 0;
	case IB_USER_VERBS_CMD_DESTROY_SRQ:
		free(table_take(&objects->srqs, cmd->handle));
		return 0;
	case IB_USER_VERBS_CMD_DESTROY_AH:
		table_take(&objects->ahs, ((const struct ib_uverbs_destroy_ah *)cmd->request)->ah_handle);
		return 0;
	case IB_USER_VERBS_CMD_DEALLOC_PD:
		table_take(&objects->parent_domains, ((const struct ib_uverbs_dealloc_pd *)cmd->request)->pd_handle);
		return 0;
	default:
		return 0;
	}
}

int objects_destroy_qp(struct objects *objects, struct connection *c, uint32_t handle, struct exchange *x)
{
	struct qp *qp = table_get(&objects->qps, handle);
	int result = connection_exchange_locked(c, x);
	if (result < 0)
		return result;
	if (table_get(&objects->qps, handle) == qp)
		table_take(&objects->qps, handle);
	free(qp);
	return 0;
}

void objects_release(struct objects *objects)
{
	table_each(&objects->cqs, forget_quiet_events, NULL);
	table_release(&objects->cqs, true);
	table_release(&objects->qps, true);
	table_release(&objects->srqs, true);
	table_release(&objects->ahs, false);
	table_release(&objects->parent_domains, false);
	ring_file_release(&objects->file);
}
