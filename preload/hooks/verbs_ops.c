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
	verbs_creating_stamped_cq = known.wc_flags != attr->wc_flags;
	struct ibv_cq_ex *cq = context->create_cq_ex(ibcontext, &known);
	verbs_creating_stamped_cq = false;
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
	struct ibv_qp *qp = context->create_qp_ex(ibcontext, attr);
	if (qp && (attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS))
		builders_take_over((struct ibv_qp_ex *)qp, attr->send_ops_flags);
	return qp;
}

// The rxe provider lacks this. libibverbs checks the arguments and updates the ibv_mr, whose keys stay.
static int rereg_mr(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *addr, size_t length, int access)
{
	struct ib_uverbs_rereg_mr_resp resp = {0};
	struct {
		struct ib_uverbs_cmd_hdr header;
		struct ib_uverbs_rereg_mr rereg;
	} cmd = {
		{IB_USER_VERBS_CMD_REREG_MR, sizeof(cmd) / 4, sizeof(resp) / 4},
		{.response = (uintptr_t)&resp, .mr_handle = mr->handle, .flags = flags, .start = (uintptr_t)addr, .length = length,
		 .hca_va = (uintptr_t)addr, .pd_handle = (flags & IBV_REREG_MR_CHANGE_PD ? pd : mr->pd)->handle, .access_flags = access},
	};
	return write(mr->context->cmd_fd, &cmd, sizeof(cmd)) == sizeof(cmd) ? 0 : errno;
}

// libibverbs calls some verbs through a private table, whose layout changes between releases. The public
// table has a copy of each such entry, by which it can be found.
static void replace_private(const struct verbs_context *extended, const void *copy, void *function)
{
	void **entries = (void *)extended->priv;
	size_t count = malloc_usable_size(entries) / sizeof(*entries);
	for (size_t i = 0; i < count; i++)
		if (entries[i] == copy) {
			entries[i] = function;
			return;
		}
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
	context->create_cq_ex = extended->create_cq_ex;
	context->create_qp_ex = extended->create_qp_ex;
	extended->create_cq_ex = create_cq_ex;
	extended->create_qp_ex = create_qp_ex;
	extended->query_rt_values = query_rt_values;
	replace_private(extended, ops->_compat_rereg_mr, rereg_mr);
}

// Compares in the kernel, because the word need not be readable.
static bool holds(const int *word, int value)
{
	int saved = errno;
	bool equal = REAL(syscall)(SYS_futex, word, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0, word, value) >= 0;
	errno = saved;
	return equal;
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
