// Programs whose verbs or work requests fail.

#include "rig.h"

PROGRAM(unknown_lkey)
{
	connect_both();
	struct ibv_send_wr *wr = WRITE(a.mr, b.mr, 8);
	wr->sg_list->lkey ^= 0x5500;
	SEND(a.qp, wr); // error key-unknown status 4 .* the region at that address has L_Key
	FAILS(a, LOC_PROT_ERR);
}

PROGRAM(unknown_rkey)
{
	connect_both();
	struct ibv_send_wr *wr = WRITE(a.mr, b.mr, 8);
	wr->wr.rdma.rkey = 0xbad;
	SEND(a.qp, wr); // error key-unknown the WRITE with wr_id 7 .* status 10 .* R_Key 0xbad
	FAILS(a, REM_ACCESS_ERR); // peer key-unknown
}

PROGRAM(deregistered_lkey)
{
	connect_both();
	struct ibv_send_wr *wr = WRITE(a.mr, b.mr, 8);
	MUST(ibv_dereg_mr(a.mr) == 0); // place
	SEND(a.qp, wr); // error key-deregistered
	FAILS(a, LOC_PROT_ERR);
}

PROGRAM(deregistered_rkey)
{
	connect_both();
	struct ibv_send_wr *wr = READ(a.mr, b.mr, 8);
	MUST(ibv_dereg_mr(b.mr) == 0); // error key-deregistered
	SEND(a.qp, wr); // error key-deregistered the READ
	FAILS(a, REM_ACCESS_ERR);
}

PROGRAM(key_of_another_pd)
{
	connect_both();
	struct ibv_mr *mr = ibv_reg_mr(ibv_alloc_pd(context), pages(PAGE), PAGE, ALL); // place
	SEND(a.qp, WRITE(mr, b.mr, 8)); // error key-other-pd
	FAILS(a, LOC_PROT_ERR);
}

PROGRAM(no_remote_write)
{
	connect_both();
	struct ibv_mr *mr = ibv_reg_mr(pd, pages(PAGE), PAGE, LOCAL); // error key-no-right
	SEND(a.qp, WRITE(a.mr, mr, 8)); // error key-no-right lacks REMOTE_WRITE
	FAILS(a, REM_ACCESS_ERR);
}

PROGRAM(receive_without_local_write)
{
	connect_both();
	struct ibv_mr *mr = ibv_reg_mr(pd, pages(PAGE), PAGE, 0); // place
	RECEIVE(b.qp, receive_of(mr, 64)); // error key-no-right lacks LOCAL_WRITE
	SEND(a.qp, send_of(a.mr, 8)); // error key-no-right status 11
	FAILS(a, REM_OP_ERR);
}

PROGRAM(local_range)
{
	connect_both();
	struct ibv_mr *mr = ibv_reg_mr(pd, pages(PAGE), 100, ALL); // place
	SEND(a.qp, WRITE(mr, b.mr, 101)); // error key-range 101 bytes at 0x.* 100 bytes at 0x
	FAILS(a, LOC_PROT_ERR);
}

// The requests have one wr_id, and the wrong one is not even signalled.
PROGRAM(remote_range_among_others)
{
	connect_both();
	struct ibv_mr *mr = ibv_reg_mr(pd, pages(PAGE), 100, ALL); // error key-range
	for (int i = 0; i < 40; i++) {
		SEND(a.qp, WRITE(a.mr, mr, 100));
		SUCCEEDS(a);
	}
	struct ibv_send_wr *wr = WRITE(a.mr, mr, 100);
	wr->send_flags = 0;
	SEND(a.qp, wr);
	wr->sg_list->length++;
	SEND(a.qp, wr); // error key-range 101 bytes at 0x.* 100 bytes at 0x
	SEND(a.qp, WRITE(a.mr, mr, 1));
	FAILS(a, REM_ACCESS_ERR);
}

PROGRAM(builder_with_wrong_key)
{
	struct ibv_qp_init_attr_ex init = {
		.send_cq = a.cq, .recv_cq = a.cq, .qp_type = IBV_QPT_RC, .cap = {4, 4, 1, 1, 0}, .pd = pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_SEND};
	MUST(a.qp = ibv_create_qp_ex(context, &init));
	raise_to(&a, IBV_QPS_RTS);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
	ibv_wr_start(qp);
	ibv_wr_send(qp);
	ibv_wr_set_sge(qp, 0xbad, 0, 8);
	MUST(ibv_wr_complete(qp) == 0); // error key-unknown
	FAILS(a, LOC_PROT_ERR);
}

PROGRAM(qp_without_remote_read)
{
	b.attr.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
	connect_both();
	SEND(a.qp, READ(a.mr, b.mr, 8)); // error qp-no-right REMOTE_READ
	FAILS(a, REM_INV_REQ_ERR); // peer qp-no-right
}

PROGRAM(uc_write_out_of_range)
{
	use_type(IBV_QPT_UC);
	connect_both();
	struct ibv_mr *mr = ibv_reg_mr(pd, pages(PAGE), 100, ALL); // error key-range dropped a message
	SEND(a.qp, WRITE(a.mr, mr, 3000));
	RECEIVE(b.qp, receive_of(b.mr, 8));
	SEND(a.qp, send_of(a.mr, 8));
	SUCCEEDS(b);
}

// Has a's retries run out soon.
static void be_impatient(void)
{
	a.attr.timeout = 14;
	a.attr.retry_cnt = 1;
}

PROGRAM(no_such_qp)
{
	be_impatient();
	a.attr.dest_qp_num = 5;
	raise_to(&a, IBV_QPS_RTS);
	SEND(a.qp, send_of(a.mr, 8)); // error no-such-qp status 12 .* has no QP 5
	FAILS(a, RETRY_EXC_ERR);
}

PROGRAM(peer_destroyed)
{
	be_impatient();
	connect_both();
	MUST(ibv_destroy_qp(b.qp) == 0); // place
	SEND(a.qp, send_of(a.mr, 8)); // error no-such-qp was destroyed
	FAILS(a, RETRY_EXC_ERR);
}

PROGRAM(probe_of_a_peer_that_has_left)
{
	be_impatient();
	connect_both();
	MUST(ibv_destroy_qp(b.qp) == 0);
	SEND(a.qp, WRITE(a.mr, b.mr, 0)); // warning no-such-qp status 12
	FAILS(a, RETRY_EXC_ERR);
}

PROGRAM(peer_not_in_rtr)
{
	be_impatient();
	a.attr.retry_cnt = 0;
	raise_to(&a, IBV_QPS_RTS);
	raise_to(&b, IBV_QPS_INIT);
	SEND(a.qp, send_of(a.mr, 8)); // error qp-not-ready is in INIT
	FAILS(a, RETRY_EXC_ERR); // maybe qp-not-ready
}

PROGRAM(peer_in_error)
{
	be_impatient();
	connect_both();
	MUST(ibv_modify_qp(b.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE) == 0);
	SEND(a.qp, send_of(a.mr, 8)); // error peer-failed
	FAILS(a, RETRY_EXC_ERR);
}

PROGRAM(peer_connected_elsewhere)
{
	be_impatient();
	b.attr.dest_qp_num = 5;
	connect_both();
	SEND(a.qp, WRITE(a.mr, b.mr, 8)); // error wrong-peer connected to QP 5
	FAILS(a, RETRY_EXC_ERR);
}

PROGRAM(psn_ahead)
{
	be_impatient();
	a.attr.sq_psn = 500;
	connect_both();
	SEND(a.qp, WRITE(a.mr, b.mr, 8)); // error psn-mismatch sends PSN 500, and the responder expects 100
	FAILS(a, RETRY_EXC_ERR); // maybe psn-mismatch
}

// The responder takes the WRITE for a repeat, so it succeeds and never lands.
PROGRAM(psn_just_behind)
{
	a.attr.sq_psn = 99;
	connect_both();
	SEND(a.qp, WRITE(a.mr, b.mr, 8));
	SUCCEEDS(a); // peer psn-mismatch sends PSN 99, and the responder expects 100
}

PROGRAM(different_mtus)
{
	b.attr.path_mtu = IBV_MTU_512;
	connect_both();
	SEND(a.qp, WRITE(a.mr, b.mr, 3000)); // error mtu-mismatch 512 .* 1024
	FAILS(a, REM_INV_REQ_ERR); // peer mtu-mismatch
}

PROGRAM(wrong_gid)
{
	be_impatient();
	b.attr.ah_attr.grh.sgid_index = 2;
	MUST(ibv_query_gid(context, 1, 2, &b.attr.ah_attr.grh.dgid) == 0);
	connect_both();
	SEND(a.qp, WRITE(a.mr, b.mr, 8)); // error wrong-gid sends from 192.0.2.1 .* only from 2001:db8::1
	FAILS(a, RETRY_EXC_ERR); // maybe wrong-gid
}

// The neighbour has no roced.
PROGRAM(silence)
{
	be_impatient();
	a.attr.ah_attr.grh.dgid.raw[15] = 2;
	a.attr.dest_qp_num = 5;
	raise_to(&a, IBV_QPS_RTS);
	SEND(a.qp, send_of(a.mr, 8)); // error no-answer QP 5 at 192.0.2.2
	FAILS(a, RETRY_EXC_ERR);
}

PROGRAM(short_receive)
{
	connect_both();
	RECEIVE(b.qp, receive_of(b.mr, 100));
	RECEIVE(b.qp, receive_of(b.mr, 10)); // error receive-too-short the receive with wr_id 7
	SEND(a.qp, send_of(a.mr, 100));
	SEND(a.qp, send_of(a.mr, 100)); // error receive-too-short 100 bytes .* 10 bytes
	SUCCEEDS(b);
	FAILS(b, LOC_LEN_ERR);
	SUCCEEDS(a);
	FAILS(a, REM_INV_REQ_ERR);
}

// Sends a datagram that arrives, after which the earlier ones have been dealt with.
static void deliver_a_datagram(void)
{
	SEND(a.qp, datagram_of(8, QKEY));
	SUCCEEDS(b);
}

PROGRAM(no_room_for_the_grh)
{
	use_type(IBV_QPT_UD);
	connect_both();
	RECEIVE(b.qp, receive_of(b.mr, 100)); // error receive-too-short 140 bytes
	SEND(a.qp, datagram_of(100, QKEY));
	deliver_a_datagram();
}

PROGRAM(wrong_qkey)
{
	use_type(IBV_QPT_UD);
	connect_both();
	RECEIVE(b.qp, receive_of(b.mr, 100));
	for (int i = 0; i < 2; i++)
		SEND(a.qp, datagram_of(8, i == 0 ? 0x99 : QKEY)); // error wrong-qkey Q_Key 0x99, and this QP has 0x1234
	SUCCEEDS(b);
}

PROGRAM(datagram_past_the_mtu)
{
	use_type(IBV_QPT_UD);
	connect_both();
	SEND(a.qp, datagram_of(5000, QKEY)); // error message-too-long 5000 bytes
	FAILS(a, LOC_LEN_ERR);
}

PROGRAM(cq_overflow)
{
	MUST(a.cq = ibv_create_cq(context, 1, NULL, NULL, 0)); // error cq-overflow
	use_type(IBV_QPT_RC);
	connect_both();
	for (int i = 0; i < 8; i++)
		SEND(a.qp, WRITE(a.mr, b.mr, 8));
	await_event(IBV_EVENT_QP_FATAL);
}

PROGRAM(rnr_retries_exceeded)
{
	a.attr.rnr_retry = 0;
	connect_both();
	SEND(a.qp, send_of(a.mr, 8)); // error rnr status 13
	FAILS(a, RNR_RETRY_EXC_ERR);
}

PROGRAM(missing_attribute)
{
	raise_to(&a, IBV_QPS_INIT);
	a.attr.qp_state = IBV_QPS_RTR;
	MUST(ibv_modify_qp(a.qp, &a.attr, TO_RTR & ~IBV_QP_MIN_RNR_TIMER) != 0); // error attribute-missing ibv_modify_qp .* MIN_RNR_TIMER
}

PROGRAM(forbidden_attribute)
{
	a.attr.qp_state = IBV_QPS_INIT;
	MUST(ibv_modify_qp(a.qp, &a.attr, TO_INIT | IBV_QP_QKEY) != 0); // error attribute-forbidden QKEY
}

PROGRAM(skipped_state)
{
	a.attr.qp_state = IBV_QPS_RTS;
	MUST(ibv_modify_qp(a.qp, &a.attr, TO_RTS) != 0); // error bad-transition from RESET to RTS
}

PROGRAM(no_grh)
{
	a.attr.ah_attr.is_global = 0;
	MUST(!ibv_create_ah(pd, &a.attr.ah_attr)); // error bad-address
}

PROGRAM(remote_write_without_local)
{
	MUST(!ibv_reg_mr(pd, pages(PAGE), PAGE, IBV_ACCESS_REMOTE_WRITE)); // error bad-access-flags
}

PROGRAM(send_before_rts)
{
	raise_to(&a, IBV_QPS_RTR);
	MUST(TRY_SEND(a.qp, send_of(a.mr, 8)) == EINVAL); // error post-refused is in RTR
}

PROGRAM(too_much_inline)
{
	connect_both();
	struct ibv_send_wr *wr = send_of(a.mr, 1000);
	wr->send_flags |= IBV_SEND_INLINE;
	MUST(TRY_SEND(a.qp, wr) == EINVAL); // error post-refused 1000 inline bytes
}

PROGRAM(receive_queue_full)
{
	raise_to(&a, IBV_QPS_INIT);
	while (TRY_RECEIVE(a.qp, receive_of(a.mr, 8)) == 0) { // warning queue-full ibv_post_recv .* 15 requests
	}
}

PROGRAM(destroy_in_use)
{
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
	MUST(ibv_create_qp(pd, qp_init(cq, IBV_QPT_RC))); // place
	MUST(ibv_destroy_cq(cq) == EBUSY); // warning in-use ibv_destroy_cq
}

PROGRAM(datagram_to_no_qp)
{
	use_type(IBV_QPT_UD);
	connect_both();
	a.attr.dest_qp_num = 5;
	SEND(a.qp, datagram_of(8, QKEY)); // warning no-such-qp is dropped: .* has no QP 5
}

PROGRAM(datagram_to_a_destroyed_qp)
{
	use_type(IBV_QPT_UD);
	connect_both();
	RECEIVE(b.qp, receive_of(b.mr, 100));
	struct ibv_send_wr *wr = datagram_of(8, QKEY);
	SEND(a.qp, wr);
	SUCCEEDS(b);
	MUST(ibv_destroy_qp(b.qp) == 0); // place
	SEND(a.qp, wr); // warning no-such-qp was destroyed
}

PROGRAM(datagram_too_early)
{
	use_type(IBV_QPT_UD);
	raise_to(&a, IBV_QPS_RTS);
	raise_to(&b, IBV_QPS_INIT);
	SEND(a.qp, datagram_of(8, QKEY)); // warning qp-not-ready is dropped: .* is in INIT
	SUCCEEDS(a); // maybe qp-not-ready
}

PROGRAM(read_on_uc)
{
	use_type(IBV_QPT_UC);
	connect_both();
	SEND(a.qp, READ(a.mr, b.mr, 8)); // error bad-operation a UC QP has no READ
	FAILS(a, LOC_QP_OP_ERR);
}

PROGRAM(inline_read)
{
	connect_both();
	struct ibv_send_wr *wr = READ(a.mr, b.mr, 8);
	wr->send_flags |= IBV_SEND_INLINE;
	SEND(a.qp, wr); // error bad-operation only SEND and WRITE can be inline
	FAILS(a, LOC_QP_OP_ERR);
}

PROGRAM(long_atomic)
{
	connect_both();
	SEND(a.qp, rdma_of(IBV_WR_ATOMIC_FETCH_AND_ADD, a.mr, b.mr, 16)); // error bad-length takes 8 bytes, not 16
	FAILS(a, LOC_LEN_ERR);
}

PROGRAM(address_handle_of_another_pd)
{
	use_type(IBV_QPT_UD);
	connect_both();
	struct ibv_send_wr *wr = datagram_of(8, QKEY);
	wr->wr.ud.ah = ibv_create_ah(ibv_alloc_pd(context), &a.attr.ah_attr);
	SEND(a.qp, wr); // error bad-address another protection domain
	FAILS(a, LOC_QP_OP_ERR);
}

PROGRAM(receive_past_its_region)
{
	connect_both();
	struct ibv_mr *mr = ibv_reg_mr(pd, pages(PAGE), 100, LOCAL); // place
	RECEIVE(b.qp, receive_of(mr, 200)); // error key-range a message that fitted.* 200 bytes at
	SEND(a.qp, send_of(a.mr, 8));
	SUCCEEDS(b);
}

PROGRAM(path_mtu_above_the_ports)
{
	raise_to(&a, IBV_QPS_INIT);
	a.attr.path_mtu = IBV_MTU_4096;
	a.attr.qp_state = IBV_QPS_RTR;
	MUST(ibv_modify_qp(a.qp, &a.attr, TO_RTR) == 0); // error same-host-only path MTU of 4096, .* of 1024
}

static void bind_window(struct ibv_mw *window)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, b.mr->addr, PAGE, LOCAL | IBV_ACCESS_MW_BIND);
	struct ibv_mw_bind bind = {7, IBV_SEND_SIGNALED, {mr, (uintptr_t)mr->addr, PAGE, IBV_ACCESS_REMOTE_WRITE}};
	MUST(ibv_bind_mw(b.qp, window, &bind) == 0);
	SUCCEEDS(b);
}

static struct ibv_send_wr *write_with_key(uint32_t rkey)
{
	struct ibv_send_wr *wr = WRITE(a.mr, b.mr, 8);
	wr->wr.rdma.rkey = rkey;
	return wr;
}

PROGRAM(unbound_window)
{
	connect_both();
	struct ibv_mw *window = ibv_alloc_mw(pd, IBV_MW_TYPE_1); // error window-unbound
	SEND(a.qp, write_with_key(window->rkey)); // error window-unbound is not bound
	FAILS(a, REM_ACCESS_ERR);
}

PROGRAM(stale_window)
{
	connect_both();
	struct ibv_mw *window = ibv_alloc_mw(pd, IBV_MW_TYPE_1); // error window-stale
	bind_window(window);
	uint32_t first = window->rkey;
	bind_window(window);
	SEND(a.qp, write_with_key(first)); // error window-stale is now bound with
	FAILS(a, REM_ACCESS_ERR);
}

PROGRAM(deallocated_window)
{
	connect_both();
	struct ibv_mw *window = ibv_alloc_mw(pd, IBV_MW_TYPE_1); // place
	bind_window(window);
	uint32_t key = window->rkey;
	MUST(ibv_dealloc_mw(window) == 0); // error window-deallocated
	SEND(a.qp, write_with_key(key)); // error window-deallocated
	FAILS(a, REM_ACCESS_ERR);
}

PROGRAM(refused_by_the_provider)
{
	MUST(!ibv_import_pd(context, 0)); // warning unsupported ibv_import_pd .* other processes
	MUST(!ibv_create_wq(context, &(struct ibv_wq_init_attr){0})); // warning unsupported ibv_create_wq
	MUST(!ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){.cqe = 1, .wc_flags = IBV_WC_EX_WITH_CVLAN})); // warning unsupported wc_flags
}

PROGRAM(refused_by_libibverbs)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	MUST(ibv_create_cq(context, 1, NULL, channel, 0));
	MUST(ibv_destroy_comp_channel(channel) == EBUSY); // warning in-use CQs still use
	MUST(ibv_rereg_mr(a.mr, IBV_REREG_MR_CHANGE_TRANSLATION, pd, NULL, 0, 0) != 0); // error bad-argument ibv_rereg_mr
	MUST(!ibv_create_qp(pd, qp_init(a.cq, 0))); // error bad-argument qp_type
}
