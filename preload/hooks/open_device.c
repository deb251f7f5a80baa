// ibv_open_device, the one call of libibverbs that the library stands in for.
//
// Programs post and poll through tables of functions in the context, the QP and the CQ. Those
// are public ABI, since device/uverbs.h inlines the calls, and the library puts its own functions there.
// A program that takes ibv_open_device from dlsym passes by, and uses the stock provider's.

#include "device/uverbs.h"
#include "queues/cq.h"
#include "queues/post_send.h"
#include "queues/rq.h"
#include "queues/wr.h"
#include "util/symbols.h"

typedef struct ibv_context *open_function(struct ibv_device *device);

// The version is not the default one, so that dlsym does not take this library for libibverbs.
HOOK open_function open_device_hook;
__asm__(".symver open_device_hook, ibv_open_device@" VERBS_VERSION);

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

// The provider's functions have locks of their own, so every one that touches a ring is replaced.
static void take_over(struct ibv_context *ibcontext, struct context *context)
{
	ibcontext->ops.post_send = post_send;
	ibcontext->ops.bind_mw = bind_mw;
	ibcontext->ops.post_recv = post_recv;
	ibcontext->ops.post_srq_recv = post_srq_recv;
	ibcontext->ops.poll_cq = poll_cq;
	ibcontext->ops.req_notify_cq = req_notify_cq;

	struct verbs_context *extended = verbs_get_ctx(ibcontext);
	context->create_cq_ex = extended->create_cq_ex;
	context->create_qp_ex = extended->create_qp_ex;
	extended->create_cq_ex = create_cq_ex;
	extended->create_qp_ex = create_qp_ex;
	extended->query_rt_values = query_rt_values;
}

struct ibv_context *open_device_hook(struct ibv_device *device)
{
	open_function *real = real_verb("ibv_open_device", open_device_hook, __builtin_return_address(0));
	if (!real) {
		notice("ibv_open_device was called, but no libibverbs is loaded");
		errno = ENOSYS;
		return NULL;
	}
	verbs_opening_fast_path = true;
	struct ibv_context *ibcontext = real(device);
	verbs_opening_fast_path = false;
	struct context *context = ibcontext ? verbs_context_of(ibcontext) : NULL;
	if (context && verbs_get_ctx(ibcontext))
		take_over(ibcontext, context);
	return ibcontext;
}
