// Puts the library's functions into the tables of a context that libibverbs opens.
//
// Programs post and poll through those tables, which are public ABI, since infiniband/verbs.h inlines the calls.
// No symbol of libibverbs is wrapped, so it does not matter whether a program links it, loads it or contains it.
// Every libibverbs opens a device in these steps:
//
//   1. It opens the device node.
//   2. It initialises the mutex in its ibv_context. That tells the library where the context is.
//   3. It writes GET_CONTEXT, and fills the tables.
//   4. If that command gave no descriptor for asynchronous events, it asks for one. So device/uverbs.c withholds
//      the descriptor until then, and calls take_over.

#include <linux/futex.h>
#include <malloc.h>
#include <sys/syscall.h>

#include "device/uverbs.h"
#include "queues/cq.h"
#include "queues/post_send.h"
#include "queues/rq.h"
#include "queues/wr.h"
#include "verbs/buffers.h"
#include "verbs/domains.h"
#include "verbs/xrc.h"

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *ibcontext, struct ibv_cq_init_attr_ex *attr)
{
	const struct context *context = verbs_context_of(ibcontext);
	if (!context) {
		errno = EBADF;
		return NULL;
	}
	// The provider refuses timestamps, so only the daemon hears of them.
	struct ibv_cq_init_attr_ex known = *attr;
	known.wc_flags &= ~(uint64_t)(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK);
	verbs_making.stamped_cq = known.wc_flags != attr->wc_flags;
	verbs_making.domain_of_cq = attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_PD ? attr->parent_domain : NULL;
	struct ibv_cq_ex *cq = context->create_cq_ex(ibcontext, &known);
	verbs_making = (struct verbs_making){0};
	if (cq)
		completions_take_over(cq);
	return cq;
}

static struct ibv_qp *create_qp_ex(struct ibv_context *ibcontext, struct ibv_qp_init_attr_ex *attr)
{
	const struct context *context = verbs_context_of(ibcontext);
	if (!context) {
		errno = EBADF;
		return NULL;
	}
	bool xrc = attr->qp_type == IBV_QPT_XRC_SEND || attr->qp_type == IBV_QPT_XRC_RECV;
	struct ibv_qp *qp = xrc ? create_xrc_qp(context, attr) : context->create_qp_ex(ibcontext, attr);
	if (qp && attr->qp_type != IBV_QPT_XRC_RECV && (attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS))
		builders_take_over((struct ibv_qp_ex *)qp, attr->send_ops_flags);
	return qp;
}

// The rxe provider lacks this. libibverbs checks the arguments and updates the ibv_mr, whose keys stay.
static int rereg_mr(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *addr, size_t length, int access)
{
	struct ib_uverbs_rereg_mr_resp resp;
	struct ib_uverbs_rereg_mr cmd = {.mr_handle = mr->handle, .flags = flags, .start = (uintptr_t)addr, .length = length, .hca_va = (uintptr_t)addr,
					 .pd_handle = (flags & IBV_REREG_MR_CHANGE_PD ? pd : mr->pd)->handle, .access_flags = access};
	return verbs_result(VERBS_ASK(mr->context, IB_USER_VERBS_CMD_REREG_MR, &cmd, &resp));
}

static int modify_cq(struct ibv_cq *cq, struct ibv_modify_cq_attr *attr)
{
	struct moderate_cq_cmd cmd = {cq->handle, attr->attr_mask, attr->moderate.cq_count, attr->moderate.cq_period};
	return verbs_result(VERBS_TELL(cq->context, CMD_MODERATE_CQ, &cmd));
}

static int query_port_speed(struct ibv_context *ibcontext, uint32_t port, uint64_t *speed)
{
	struct port_speed_cmd cmd = {.port = port};
	return verbs_result(VERBS_ASK(ibcontext, CMD_QUERY_PORT_SPEED, &cmd, speed));
}

// libibverbs calls some verbs through a private table, whose layout changes between releases. This finds
// an entry by its copy in the public table, or returns NULL.
static void **find_private(const struct verbs_context *extended, const void *copy)
{
	void **entries = (void *)extended->priv;
	size_t count = malloc_usable_size(entries) / sizeof(*entries);
	for (size_t i = 0; i < count; i++)
		if (entries[i] == copy)
			return &entries[i];
	return NULL;
}

// The entries are in alphabetical order, so one that has no copy is found by its neighbours, if the release has it.
static void take_over_private(const struct verbs_context *extended)
{
	const struct ibv_context_ops *ops = &extended->context.ops;
	void **rereg = find_private(extended, ops->_compat_rereg_mr);
	if (rereg)
		*rereg = rereg_mr;
	void **reg = find_private(extended, ops->_compat_reg_mr);
	if (reg && reg[-2] == extended->reg_dm_mr)
		reg[-1] = reg_dmabuf_mr;
	void **query_qp = find_private(extended, ops->_compat_query_qp), **query_device = find_private(extended, extended->query_device_ex);
	if (query_qp && query_device && query_qp - query_device > 3) // query_ece and query_port always lie between them
		query_qp[-1] = query_port_speed;
}

// The provider's functions have locks of their own, so every one that touches a ring is replaced.
static void take_over(struct context *context)
{
	struct ibv_context_ops *ops = &context->ibcontext->ops;
	ops->post_send = post_send;
	ops->bind_mw = bind_mw;
	ops->post_recv = post_recv;
	ops->post_srq_recv = post_srq_recv;
	ops->poll_cq = poll_cq;
	ops->req_notify_cq = req_notify_cq;

	struct verbs_context *extended = verbs_get_ctx(context->ibcontext);
	take_over_private(extended);
	context->create_cq_ex = extended->create_cq_ex;
	context->create_qp_ex = extended->create_qp_ex;
	extended->create_cq_ex = create_cq_ex;
	extended->create_qp_ex = create_qp_ex;
	extended->query_rt_values = query_rt_values;
	extended->modify_cq = modify_cq;
	extended->alloc_td = alloc_td;
	extended->dealloc_td = dealloc_td;
	extended->alloc_parent_domain = alloc_parent_domain;
	extended->alloc_dm = alloc_dm;
	extended->free_dm = free_dm;
	extended->reg_dm_mr = reg_dm_mr;
	extended->open_xrcd = open_xrcd;
	extended->close_xrcd = close_xrcd;
	extended->get_srq_num = get_srq_num;
	extended->open_qp = open_qp;
}

// Compares in the kernel, because the word need not be readable.
static bool holds(const int *word, int value)
{
	KEEP_ERRNO;
	return SYSCALL(futex, word, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0, word, value) >= 0;
}

// An allocator may initialise mutexes of its own between steps 1 and 2.
HOOK int pthread_mutex_init(pthread_mutex_t *mutex, const pthread_mutexattr_t *attr)
{
	if (verbs_opening != 0) {
		struct ibv_context *ibcontext = (void *)((uintptr_t)mutex - offsetof(struct ibv_context, mutex));
		if (holds(&ibcontext->cmd_fd, verbs_opening - 1) && ibcontext->async_fd == -1)
			verbs_adopt(ibcontext, take_over);
	}
	return REAL(pthread_mutex_init)(mutex, attr);
}
