// Work requests that fail: their status at both ends, and what they leave in memory.

#include "verbs-rig.h"

// A request of 8 bytes from the local page to the remote one, unless a field says otherwise.
struct request {
	enum ibv_wr_opcode opcode;
	bool bad_lkey, bad_rkey;
	uint32_t length, offset;
};

static enum ibv_wc_status run(struct rig *r, struct request q)
{
	struct ibv_sge sge = {(uintptr_t)r->local, q.length ? q.length : 8, q.bad_lkey ? NO_KEY : r->local_mr->lkey};
	struct ibv_send_wr wr = {.opcode = q.opcode, .sg_list = &sge, .num_sge = 1};
	uint64_t addr = (uintptr_t)r->remote + q.offset;
	uint32_t rkey = q.bad_rkey ? NO_KEY : r->remote_mr->rkey;
	if (q.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || q.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		wr.wr.atomic = (__typeof__(wr.wr.atomic)){addr, .compare_add = 1, .swap = 2, rkey}; // either turns 1 into 2
	else
		wr.wr.rdma = (__typeof__(wr.wr.rdma)){addr, rkey};
	*r->local = 7;
	*r->remote = 1;
	return status_of(r->requester, wr);
}

static const char flushes_local_errors[] = "rxe reports a request that fails before it is sent as flushed";

static const char *const names[] = {[IBV_WR_RDMA_WRITE] = "WRITE", [IBV_WR_SEND] = "SEND", [IBV_WR_RDMA_READ] = "READ",
				    [IBV_WR_ATOMIC_CMP_AND_SWP] = "compare-swap", [IBV_WR_ATOMIC_FETCH_AND_ADD] = "fetch-add"};

static void expect(struct request q, enum ibv_wc_status status, uint64_t remote_value)
{
	struct rig r = new_rig();
	if (status == IBV_WC_LOC_PROT_ERR && (q.opcode == IBV_WR_RDMA_WRITE || q.opcode == IBV_WR_SEND))
		DIFFERS(run(&r, q), status, IBV_WC_WR_FLUSH_ERR, flushes_local_errors);
	else
		must_equal(__FILE__, __LINE__, names[q.opcode], run(&r, q), status);
	EQUAL(*r.remote, remote_value);
	EQUAL(*r.local, 7);
	EQUAL(state_of(r.requester), IBV_QPS_ERR);
}

static const enum ibv_wr_opcode fetches[] = {IBV_WR_RDMA_READ, IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD};

// The L_Key of a READ or an atomic is needed only for its response.
CASE(both_keys_wrong)
{
	for (size_t i = 0; i < COUNT(fetches); i++)
		expect((struct request){fetches[i], .bad_lkey = true, .bad_rkey = true}, IBV_WC_REM_ACCESS_ERR, 1);
	expect((struct request){IBV_WR_RDMA_WRITE, .bad_lkey = true, .bad_rkey = true}, IBV_WC_LOC_PROT_ERR, 1);
}

CASE(only_the_lkey_wrong)
{
	for (size_t i = 0; i < COUNT(fetches); i++)
		expect((struct request){fetches[i], .bad_lkey = true}, IBV_WC_LOC_PROT_ERR, fetches[i] == IBV_WR_RDMA_READ ? 1 : 2);
	expect((struct request){IBV_WR_RDMA_WRITE, .bad_lkey = true}, IBV_WC_LOC_PROT_ERR, 1);
	expect((struct request){IBV_WR_SEND, .bad_lkey = true}, IBV_WC_LOC_PROT_ERR, 1);
}

CASE(past_the_end_of_a_region)
{
	for (size_t i = 0; i < COUNT(fetches); i++)
		expect((struct request){fetches[i], .offset = PAGE}, IBV_WC_REM_ACCESS_ERR, 1);
	expect((struct request){IBV_WR_RDMA_WRITE, .length = PAGE, .offset = 1}, IBV_WC_REM_ACCESS_ERR, 1);
}

CASE(misaligned_atomic)
{
	for (size_t i = 1; i < COUNT(fetches); i++) {
		struct rig r = new_rig();
		struct ibv_sge sge = {(uintptr_t)r.local, 8, r.local_mr->lkey};
		struct ibv_send_wr *bad, wr = {.opcode = fetches[i], .sg_list = &sge, .num_sge = 1,
					       .wr.atomic = {(uintptr_t)r.remote + 4, .compare_add = 1, .swap = 2, r.remote_mr->rkey}};
		if (DIFFERS(ibv_post_send(r.requester, &wr, &bad), 0, EINVAL, "the rxe provider refuses a misaligned atomic at the post"))
			EQUAL(next_completion(r.requester->send_cq).status, IBV_WC_REM_INV_REQ_ERR);
	}
}

CASE(atomic_of_nine_bytes)
{
	for (size_t i = 1; i < COUNT(fetches); i++) {
		struct rig r = new_rig();
		if (DIFFERS(run(&r, (struct request){fetches[i], .length = 9}), IBV_WC_LOC_LEN_ERR, IBV_WC_SUCCESS,
			    "rxe runs an atomic whose SGE is longer than 8 bytes"))
			EQUAL(*r.remote, 1);
	}
}

CASE(write_with_immediate_and_a_wrong_rkey)
{
	struct rig r = new_rig();
	post_receive(r.responder, 5);
	EQUAL(run(&r, (struct request){IBV_WR_RDMA_WRITE_WITH_IMM, .bad_rkey = true}), IBV_WC_REM_ACCESS_ERR);
	struct ibv_wc wc = next_completion(r.responder->recv_cq);
	EQUAL(wc.wr_id, 5);
	DIFFERS(wc.status, IBV_WC_LOC_ACCESS_ERR, IBV_WC_REM_ACCESS_ERR, "rxe gives the receive the requester's status");
}

CASE(receive_with_a_wrong_lkey)
{
	struct rig r = new_rig();
	receive_into(r.responder, 5, r.remote, PAGE, NO_KEY);
	EQUAL(run(&r, (struct request){.opcode = IBV_WR_SEND}), IBV_WC_REM_OP_ERR);
	DIFFERS(next_completion(r.responder->recv_cq).status, IBV_WC_LOC_PROT_ERR, IBV_WC_LOC_QP_OP_ERR,
		"rxe gives an operation error for a receive's wrong L_Key");
}

CASE(receive_that_is_too_short)
{
	struct rig r = new_rig();
	receive_into(r.responder, 5, r.remote, 7, r.remote_mr->lkey);
	DIFFERS(run(&r, (struct request){.opcode = IBV_WR_SEND}), IBV_WC_REM_INV_REQ_ERR, IBV_WC_REM_OP_ERR,
		"rxe answers a SEND that is too long with an operational error, not as the specification says");
}

CASE(no_bytes_need_no_key)
{
	struct rig r = new_rig();
	EQUAL(transfer(r.requester, IBV_WR_RDMA_WRITE, NULL, NO_KEY, NULL, NO_KEY, 0), IBV_WC_SUCCESS);
	EQUAL(transfer(r.requester, IBV_WR_RDMA_READ, NULL, NO_KEY, NULL, NO_KEY, 0), IBV_WC_SUCCESS);
}

CASE(failure_flushes_what_follows)
{
	struct rig r = new_rig();
	struct ibv_send_wr after = {.wr_id = 2}, *bad; // neither is signalled
	struct ibv_send_wr wr = {.wr_id = 1, .next = &after, .sg_list = &(struct ibv_sge){(uintptr_t)r.local, 8, NO_KEY}, .num_sge = 1};
	EQUAL(ibv_post_send(r.requester, &wr, &bad), 0);
	struct ibv_wc first = next_completion(r.requester->send_cq), second = next_completion(r.requester->send_cq);
	DIFFERS(first.status, IBV_WC_LOC_PROT_ERR, IBV_WC_WR_FLUSH_ERR, flushes_local_errors);
	MUST(first.wr_id == 1 && second.wr_id == 2 && second.status == IBV_WC_WR_FLUSH_ERR);
}

static enum ibv_wc_status send_datagram(struct rig *r, struct ibv_qp *from, struct ibv_qp *to, uint32_t length, uint32_t qkey)
{
	struct ibv_ah_attr address = own_address(&r->d);
	struct ibv_send_wr wr = {.opcode = IBV_WR_SEND, .sg_list = &(struct ibv_sge){(uintptr_t)r->local, length, r->local_mr->lkey},
				 .num_sge = 1, .wr.ud = {ibv_create_ah(r->d.pd, &address), to->qp_num, qkey}};
	MUST(wr.wr.ud.ah);
	return status_of(from, wr);
}

CASE(dropped_datagrams_leave_the_receive)
{
	struct rig r = new_rig();
	struct ibv_qp *from = ready_datagram_qp(&r.d), *to = ready_datagram_qp(&r.d);
	receive_into(to, 5, r.remote, 940, r.remote_mr->lkey);
	EQUAL(send_datagram(&r, from, to, 1000, QKEY), IBV_WC_SUCCESS);
	EQUAL(send_datagram(&r, from, to, 10, QKEY + 1), IBV_WC_SUCCESS);
	EQUAL(send_datagram(&r, from, to, 940 - GRH_BYTES, QKEY), IBV_WC_SUCCESS);
	struct ibv_wc wc = next_completion(to->recv_cq);
	EQUAL(wc.status, IBV_WC_SUCCESS);
	EQUAL(wc.byte_len, 940);
}

CASE(window_is_invalidated_on_its_own_qp)
{
	struct rig r = new_rig();
	struct ibv_send_wr invalidate = {.opcode = IBV_WR_LOCAL_INV, .invalidate_rkey = bound_window(&r)->rkey};
	EQUAL(status_of(r.responder, invalidate), IBV_WC_SUCCESS);
	EQUAL(transfer(r.requester, IBV_WR_RDMA_READ, r.local, r.local_mr->lkey, r.remote, invalidate.invalidate_rkey, 8), IBV_WC_REM_ACCESS_ERR);

	r = new_rig();
	invalidate.invalidate_rkey = bound_window(&r)->rkey;
	DIFFERS(status_of(r.requester, invalidate), IBV_WC_MW_BIND_ERR, IBV_WC_SUCCESS, "rxe lets any QP of a PD invalidate a type 2B window");
}

CASE(bad_binds)
{
	for (int i = 0; i < 4; i++) {
		struct rig r = new_rig();
		struct ibv_mw *mw = i == 0 ? bound_window(&r) : ibv_alloc_mw(i == 1 ? ibv_alloc_pd(r.d.context) : r.d.pd, IBV_MW_TYPE_2);
		struct ibv_mr *mr = i == 2 ? r.local_mr : r.remote_mr; // which lacks MW_BIND
		struct ibv_mw_bind_info info = {mr, (uintptr_t)mr->addr, i == 3 ? PAGE + 1 : PAGE, IBV_ACCESS_REMOTE_READ};
		struct ibv_send_wr bind = {.opcode = IBV_WR_BIND_MW, .bind_mw = {mw, ibv_inc_rkey(mw->rkey), info}};
		DIFFERS(status_of(r.responder, bind), IBV_WC_MW_BIND_ERR, IBV_WC_WR_FLUSH_ERR, flushes_local_errors);
	}
}

static struct ibv_qp_ex *extended_sender(struct rig *r)
{
	struct ibv_qp_init_attr_ex init = {
		.send_cq = r->d.cq, .recv_cq = r->d.cq, .qp_type = IBV_QPT_RC, .cap = {7, 7, 2, 2, 32}, .pd = r->d.pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_SEND};
	MUST(r->requester = ibv_create_qp_ex(r->d.context, &init));
	r->responder = typed_qp(&r->d, IBV_QPT_RC);
	connect_pair(&r->d, r->requester, r->responder);
	return ibv_qp_to_qp_ex(r->requester);
}

CASE(lists_of_an_extended_qp)
{
	const char *reason = "the rxe provider adds up the lists of ibv_wr_* wrongly";
	struct rig r = new_rig();
	struct ibv_qp_ex *qp = extended_sender(&r);
	receive_into(r.responder, 1, r.remote, PAGE, r.remote_mr->lkey);
	receive_into(r.responder, 2, r.remote, PAGE, r.remote_mr->lkey);
	ibv_wr_start(qp);
	ibv_wr_send(qp);
	ibv_wr_set_sge_list(qp, 2, (struct ibv_sge[]){{(uintptr_t)r.local, 16, r.local_mr->lkey}, {(uintptr_t)r.local, 1000, r.local_mr->lkey}});
	ibv_wr_send(qp);
	ibv_wr_set_inline_data_list(qp, 2, (struct ibv_data_buf[]){{r.local, 10}, {r.local, 20}});
	EQUAL(ibv_wr_complete(qp), 0);
	DIFFERS(next_success(r.responder->recv_cq, 1).byte_len, 1016, 32, reason);
	DIFFERS(next_success(r.responder->recv_cq, 2).byte_len, 30, 0, reason);
}

CASE(extended_cq_is_drained_twice)
{
	struct device d = open_device();
	struct ibv_cq_ex *cq = ibv_create_cq_ex(d.context, &(struct ibv_cq_init_attr_ex){.cqe = 31});
	MUST(cq);
	struct pair p = new_pair(&d, ibv_cq_ex_to_cq(cq));
	struct ibv_poll_cq_attr attr = {0};
	EQUAL(post_empty(p.a, IBV_WR_RDMA_WRITE, 1), 0);
	while (ibv_start_poll(cq, &attr) == ENOENT)
		usleep(50);
	EQUAL(cq->wr_id, 1);
	EQUAL(ibv_next_poll(cq), ENOENT);
	ibv_end_poll(cq);
	DIFFERS(ibv_start_poll(cq, &attr), ENOENT, 0, "before rdma-core 55, the rxe provider steps past the end of a drained CQ");
}

CASE(send_completes_before_its_reply, .harms_rxe = "rxe keeps this order only by chance")
{
	struct device d = open_device();
	struct ibv_qp *client = new_qp(&d, d.cq, NULL), *server = typed_qp(&d, IBV_QPT_RC);
	connect_pair(&d, client, server);
	for (int i = 0; i < 200; i++) {
		post_receive(server, 0);
		post_receive(client, 2);
		EQUAL(post_empty(client, IBV_WR_SEND, 1), 0);
		next_success(server->recv_cq, 0);
		EQUAL(status_of(server, (struct ibv_send_wr){.opcode = IBV_WR_SEND}), IBV_WC_SUCCESS);
		next_success(d.cq, 1);
		next_success(d.cq, 2);
	}
}
