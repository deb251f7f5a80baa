// XRC. The provider makes the SRQs and the send QPs, and modifies and destroys everything but a domain.

#include "verbs/xrc.h"

#include <fcntl.h>
#include <stdlib.h>

#include "device/uverbs.h"

// libibverbs's private struct verbs_xrcd, whose handle it reads for an SRQ.
struct xrc_domain {
	struct ibv_xrcd xrcd;
	uint32_t comp_mask, handle;
};

// The provider takes the rest for its own record of a QP that has no rings.
struct receive_qp {
	struct ibv_qp qp;
	char zeros[1024];
};

static uint32_t handle_of(const struct ibv_xrcd *xrcd)
{
	return ((const struct xrc_domain *)xrcd)->handle;
}

struct ibv_xrcd *open_xrcd(struct ibv_context *ibcontext, struct ibv_xrcd_init_attr *attr)
{
	if (attr->comp_mask != (IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS))
		return verbs_object(NULL, attr->comp_mask >= IBV_XRCD_INIT_ATTR_RESERVED ? -EOPNOTSUPP : -EINVAL);
	struct xrc_domain *domain = malloc(sizeof(*domain));
	if (!domain)
		return NULL;
	*domain = (struct xrc_domain){.xrcd.context = ibcontext};
	struct ib_uverbs_open_xrcd cmd = {.fd = attr->fd, .oflags = attr->oflags};
	int file = fcntl(attr->fd, F_GETFD) < 0 ? -1 : attr->fd;
	return verbs_object(domain, verbs_command(ibcontext, IB_USER_VERBS_CMD_OPEN_XRCD, &cmd, sizeof(cmd), &domain->handle, sizeof(domain->handle), file));
}

int close_xrcd(struct ibv_xrcd *xrcd)
{
	uint32_t handle = handle_of(xrcd);
	int result = VERBS_TELL(xrcd->context, IB_USER_VERBS_CMD_CLOSE_XRCD, &handle);
	if (result == 0)
		free(xrcd);
	return verbs_result(result);
}

int get_srq_num(struct ibv_srq *srq, uint32_t *number)
{
	struct context *context = verbs_context_of(srq->context);
	const struct queue *queue = context ? table_get(&context->objects.srqs, srq->handle) : NULL;
	if (!queue || !queue->xrc_cq)
		return verbs_result(-EOPNOTSUPP);
	*number = queue->xrc_number;
	return 0;
}

// Gives CREATE_QP or OPEN_QP, whose requests begin alike, and have user_handle filled in here.
static struct ibv_qp *ask_for_receive_qp(struct ibv_context *ibcontext, uint32_t command, void *request, size_t length, void *qp_context)
{
	struct receive_qp *made = calloc(1, sizeof(*made));
	if (!made)
		return NULL;
	uint32_t response[(sizeof(struct ib_uverbs_create_qp_resp) + sizeof(struct rxe_create_qp_resp)) / 4] __attribute__((aligned(8))) = {0};
	((struct ib_uverbs_open_qp *)request)->user_handle = (uintptr_t)made;
	int result = verbs_command(ibcontext, command, request, length, response, sizeof(response), -1);
	made->qp = (struct ibv_qp){
		.context = ibcontext, .qp_context = qp_context, .handle = response[0], .qp_num = response[1], .qp_type = IBV_QPT_XRC_RECV,
		.state = command == IB_USER_VERBS_CMD_OPEN_QP ? IBV_QPS_UNKNOWN : IBV_QPS_RESET,
		.mutex = PTHREAD_MUTEX_INITIALIZER, .cond = PTHREAD_COND_INITIALIZER};
	return verbs_object(made, result);
}

struct ibv_qp *open_qp(struct ibv_context *ibcontext, struct ibv_qp_open_attr *attr)
{
	const uint32_t needed = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
	if ((attr->comp_mask & ~IBV_QP_OPEN_ATTR_CONTEXT) != needed)
		return verbs_object(NULL, attr->comp_mask >= IBV_QP_OPEN_ATTR_RESERVED ? -EOPNOTSUPP : -EINVAL);
	struct ib_uverbs_open_qp cmd = {.pd_handle = handle_of(attr->xrcd), .qpn = attr->qp_num, .qp_type = attr->qp_type};
	return ask_for_receive_qp(ibcontext, IB_USER_VERBS_CMD_OPEN_QP, &cmd, sizeof(cmd), attr->comp_mask & IBV_QP_OPEN_ATTR_CONTEXT ? attr->qp_context : NULL);
}

static struct ibv_qp *create_receive_qp(struct ibv_context *ibcontext, struct ibv_qp_init_attr_ex *attr)
{
	if (!(attr->comp_mask & IBV_QP_INIT_ATTR_XRCD) || !attr->xrcd)
		return verbs_object(NULL, -EINVAL);
	struct ib_uverbs_create_qp cmd = {.pd_handle = handle_of(attr->xrcd), .qp_type = IBV_QPT_XRC_RECV};
	attr->cap = (struct ibv_qp_cap){0};
	struct ibv_qp *qp = ask_for_receive_qp(ibcontext, IB_USER_VERBS_CMD_CREATE_QP, &cmd, sizeof(cmd), attr->qp_context);
	if (qp) { // it uses none of these, but librdmacm reads them back
		qp->pd = attr->pd;
		qp->send_cq = attr->send_cq;
		qp->recv_cq = attr->recv_cq;
		qp->srq = attr->srq;
	}
	return qp;
}

// The provider gives ibv_wr_* only to the types that it knows, so only the daemon hears of this one.
static struct ibv_qp *create_send_qp(const struct context *context, struct ibv_qp_init_attr_ex *attr)
{
	const uint64_t operations = (IBV_QP_EX_WITH_SEND_WITH_INV << 1) - 1;
	if ((attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) && (attr->send_ops_flags & ~operations))
		return verbs_object(NULL, -EOPNOTSUPP);
	struct ibv_qp_init_attr_ex known = *attr;
	known.qp_type = IBV_QPT_RC;
	known.recv_cq = attr->send_cq;
	known.srq = NULL;
	known.comp_mask &= ~IBV_QP_INIT_ATTR_XRCD;
	verbs_making.xrc_send_qp = true;
	struct ibv_qp *qp = context->create_qp_ex(context->ibcontext, &known);
	verbs_making = (struct verbs_making){0};
	if (qp) {
		qp->qp_type = IBV_QPT_XRC_SEND;
		qp->recv_cq = attr->recv_cq;
		attr->cap = known.cap;
	}
	return qp;
}

struct ibv_qp *create_xrc_qp(const struct context *context, struct ibv_qp_init_attr_ex *attr)
{
	return attr->qp_type == IBV_QPT_XRC_RECV ? create_receive_qp(context->ibcontext, attr) : create_send_qp(context, attr);
}
