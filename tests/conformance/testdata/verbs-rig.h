// What the cases on verbs share: a pair of connected QPs with a page each, and ways to post to them.
#pragma once

#include "conformance.h"

enum { QKEY = 0x1234, GRH_BYTES = 40, NO_KEY = 0x7fffff00 };

// ERRNO_OF for a call that fails by returning NULL.
#define REFUSAL_OF(call) ((call) ? 0 : errno)

struct rig {
	struct device d;
	struct ibv_qp *requester, *responder; // each with a CQ of its own
	uint64_t *local, *remote;
	struct ibv_mr *local_mr, *remote_mr;
};

static inline struct ibv_qp_init_attr qp_init(struct ibv_cq *cq, enum ibv_qp_type type)
{
	return (struct ibv_qp_init_attr){.send_cq = cq, .recv_cq = cq, .qp_type = type, .cap = {7, 7, 2, 2, 32}};
}

static inline struct ibv_qp *typed_qp(struct device *d, enum ibv_qp_type type)
{
	struct ibv_qp_init_attr init = qp_init(ibv_create_cq(d->context, 64, NULL, NULL, 0), type);
	struct ibv_qp *qp = init.send_cq ? ibv_create_qp(d->pd, &init) : NULL;
	MUST(qp);
	return qp;
}

static inline struct rig new_rig(void)
{
	struct rig r = {.d = open_device(), .local = (void *)new_pages(PAGE), .remote = (void *)new_pages(PAGE)};
	r.requester = typed_qp(&r.d, IBV_QPT_RC);
	r.responder = typed_qp(&r.d, IBV_QPT_RC);
	connect_pair(&r.d, r.requester, r.responder);
	MUST(r.local_mr = ibv_reg_mr(r.d.pd, r.local, PAGE, ALL_ACCESS));
	MUST(r.remote_mr = ibv_reg_mr(r.d.pd, r.remote, PAGE, ALL_ACCESS | IBV_ACCESS_MW_BIND));
	return r;
}

static inline struct ibv_ah_attr own_address(const struct device *d)
{
	return (struct ibv_ah_attr){.is_global = 1, .port_num = 1, .grh = {.dgid = d->gid, .sgid_index = GID_INDEX, .hop_limit = 64}};
}

static inline int move_to(struct ibv_qp *qp, enum ibv_qp_state state)
{
	return ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE);
}

static inline struct ibv_qp *ready_datagram_qp(struct device *d)
{
	struct ibv_qp *qp = typed_qp(d, IBV_QPT_UD);
	struct ibv_qp_attr a = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY};
	MUST(ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY) == 0 && move_to(qp, IBV_QPS_RTR) == 0);
	a.qp_state = IBV_QPS_RTS;
	MUST(ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_SQ_PSN) == 0);
	return qp;
}

static inline enum ibv_qp_state state_of(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	MUST(ibv_query_qp(qp, &attr, IBV_QP_STATE, &init) == 0);
	return attr.qp_state;
}

// Posts one request, signalled, and returns its status.
static inline enum ibv_wc_status status_of(struct ibv_qp *qp, struct ibv_send_wr wr)
{
	struct ibv_send_wr *bad;
	wr.send_flags |= IBV_SEND_SIGNALED;
	EQUAL(ibv_post_send(qp, &wr, &bad), 0);
	return next_completion(qp->send_cq).status;
}

static inline void receive_into(struct ibv_qp *qp, uint64_t id, void *buffer, uint32_t length, uint32_t lkey)
{
	struct ibv_recv_wr wr = {.wr_id = id, .sg_list = &(struct ibv_sge){(uintptr_t)buffer, length, lkey}, .num_sge = 1}, *bad;
	EQUAL(ibv_post_recv(qp, &wr, &bad), 0);
}

// Binds a new window of type 2 over the remote page, on the responder.
static inline struct ibv_mw *bound_window(struct rig *r)
{
	struct ibv_mw *mw = ibv_alloc_mw(r->d.pd, IBV_MW_TYPE_2);
	MUST(mw);
	struct ibv_send_wr bind = {.opcode = IBV_WR_BIND_MW,
				   .bind_mw = {mw, ibv_inc_rkey(mw->rkey), {r->remote_mr, (uintptr_t)r->remote, PAGE, IBV_ACCESS_REMOTE_READ}}};
	EQUAL(status_of(r->responder, bind), IBV_WC_SUCCESS);
	mw->rkey = bind.bind_mw.rkey;
	return mw;
}
