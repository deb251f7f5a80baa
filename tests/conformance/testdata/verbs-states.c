// Every change of a QP's state with every attribute, and what may be posted in each state.

#include "verbs-rig.h"

enum {
	SETUP = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY,
	PATH = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
	RESPONDER = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
	REQUESTER = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
	RUNNING = IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY | IBV_QP_MIN_RNR_TIMER | IBV_QP_PATH_MIG_STATE,
	DRAINED = SETUP | IBV_QP_AV | RESPONDER | REQUESTER | IBV_QP_PATH_MIG_STATE,
};

static const struct transition {
	enum ibv_qp_state from, to;
	int required, optional;
} transitions[] = {
	{IBV_QPS_RESET, IBV_QPS_INIT, SETUP, 0},
	{IBV_QPS_INIT, IBV_QPS_INIT, 0, SETUP},
	{IBV_QPS_INIT, IBV_QPS_RTR, PATH | RESPONDER, SETUP & ~IBV_QP_PORT},
	{IBV_QPS_RTR, IBV_QPS_RTS, IBV_QP_SQ_PSN | REQUESTER, RUNNING},
	{IBV_QPS_RTS, IBV_QPS_RTS, 0, RUNNING},
	{IBV_QPS_RTS, IBV_QPS_SQD, 0, IBV_QP_EN_SQD_ASYNC_NOTIFY},
	{IBV_QPS_SQD, IBV_QPS_RTS, 0, RUNNING},
	{IBV_QPS_SQD, IBV_QPS_SQD, 0, DRAINED},
};

static int attributes_of(enum ibv_qp_type type)
{
	if (type == IBV_QPT_UD)
		return ~(IBV_QP_ACCESS_FLAGS | PATH | RESPONDER | REQUESTER | IBV_QP_PATH_MIG_STATE);
	return type == IBV_QPT_UC ? ~(IBV_QP_QKEY | RESPONDER | REQUESTER) : ~IBV_QP_QKEY;
}

// Finds what a QP must and may be given for a transition, or reports that there is none.
static bool rule_for(enum ibv_qp_type type, enum ibv_qp_state from, enum ibv_qp_state to, struct transition *rule)
{
	*rule = (struct transition){from, to, 0, 0};
	for (size_t i = 0; i < COUNT(transitions); i++) {
		if (transitions[i].from != from || transitions[i].to != to)
			continue;
		rule->required = transitions[i].required & attributes_of(type);
		rule->optional = transitions[i].optional & attributes_of(type);
		if (from == IBV_QPS_SQD && type != IBV_QPT_RC)
			rule->optional &= ~IBV_QP_PORT;
		return true;
	}
	return to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET);
}

static struct ibv_qp_attr good_values(struct device *d, struct ibv_qp *qp, enum ibv_qp_state to)
{
	return (struct ibv_qp_attr){.qp_state = to, .cur_qp_state = qp->state, .port_num = 1, .path_mtu = IBV_MTU_1024,
				    .dest_qp_num = qp->qp_num, .ah_attr = own_address(d), .max_rd_atomic = 1, .max_dest_rd_atomic = 1};
}

static int change(struct device *d, struct ibv_qp *qp, enum ibv_qp_state to, int mask)
{
	struct ibv_qp_attr attr = good_values(d, qp, to);
	int result = ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask);
	// Kernel rxe drains even an empty queue in the background, and until then only lets the QP go to ERR.
	for (attr.sq_draining = qp->state == IBV_QPS_SQD; attr.sq_draining;)
		MUST(ibv_query_qp(qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}) == 0);
	return result;
}

static void bring_to(struct device *d, struct ibv_qp *qp, enum ibv_qp_state state)
{
	if (qp->state == state)
		return;
	EQUAL(move_to(qp, IBV_QPS_RESET), 0);
	for (enum ibv_qp_state next = IBV_QPS_INIT; qp->state != state; next = state == IBV_QPS_ERR ? state : next + 1) {
		struct transition rule;
		MUST(rule_for(qp->qp_type, qp->state, next, &rule));
		EQUAL(change(d, qp, next, rule.required), 0);
	}
}

static void expect_change(struct device *d, struct ibv_qp *qp, const struct transition *rule, int mask, bool allowed)
{
	char what[100];
	snprintf(what, sizeof(what), "type %d from %d to %d with the mask %#x", qp->qp_type, rule->from, rule->to, mask);
	bring_to(d, qp, rule->from);
	must_equal(__FILE__, __LINE__, what, change(d, qp, rule->to, mask), allowed ? 0 : EINVAL);
	must_equal(__FILE__, __LINE__, what, state_of(qp), allowed ? rule->to : rule->from);
}

static void try_each_attribute(struct device *d, struct ibv_qp *qp, const struct transition *rule)
{
	for (int bit = IBV_QP_CUR_STATE; bit <= IBV_QP_DEST_QPN; bit <<= 1) {
		// Alternate paths have cases of their own. The kernel adds the port to a UC QP's new address, and then refuses that.
		bool unusable = bit == IBV_QP_ALT_PATH || (bit == IBV_QP_AV && qp->qp_type == IBV_QPT_UC && rule->from == IBV_QPS_SQD);
		if (!unusable)
			expect_change(d, qp, rule, rule->required ^ bit, rule->optional & bit);
	}
}

static void try_each_transition(enum ibv_qp_type type)
{
	struct device d = open_device();
	struct ibv_qp *qp = typed_qp(&d, type);
	for (enum ibv_qp_state from = IBV_QPS_RESET; from <= IBV_QPS_ERR; from++) {
		for (enum ibv_qp_state to = IBV_QPS_RESET; to <= IBV_QPS_UNKNOWN && from != IBV_QPS_SQE; to++) {
			struct transition rule;
			bool legal = rule_for(type, from, to, &rule);
			expect_change(&d, qp, &rule, rule.required, legal);
			if (legal)
				try_each_attribute(&d, qp, &rule);
		}
	}
}

CASE(rc_transitions) { try_each_transition(IBV_QPT_RC); }
CASE(uc_transitions) { try_each_transition(IBV_QPT_UC); }
CASE(ud_transitions) { try_each_transition(IBV_QPT_UD); }

// Gives the result of the step into a state, with one value changed.
#define STEP_WITH(to, assignment) \
	({ \
		struct transition rule_; \
		bring_to(&d, qp, (to) - 1); \
		MUST(rule_for(qp->qp_type, qp->state, to, &rule_)); \
		struct ibv_qp_attr attr_ = good_values(&d, qp, to); \
		attr_.assignment; \
		ibv_modify_qp(qp, &attr_, IBV_QP_STATE | rule_.required); \
	})

CASE(bad_values)
{
	const char *unchecked = "rxe stores values that do not fit their fields in the specification";
	struct device d = open_device();
	struct ibv_qp *qp = typed_qp(&d, IBV_QPT_RC);
	EQUAL(STEP_WITH(IBV_QPS_INIT, port_num = 0), EINVAL);
	EQUAL(STEP_WITH(IBV_QPS_INIT, port_num = 2), EINVAL);
	DIFFERS(STEP_WITH(IBV_QPS_INIT, pkey_index = 1), EINVAL, 0, "rxe takes an index beyond its one P_Key");
	EQUAL(STEP_WITH(IBV_QPS_RTR, path_mtu = IBV_MTU_4096 + 1), EINVAL);
	DIFFERS(STEP_WITH(IBV_QPS_RTR, path_mtu = 0), EINVAL, 0, unchecked);
	EQUAL(STEP_WITH(IBV_QPS_RTR, ah_attr.port_num = 0), EINVAL);
	EQUAL(STEP_WITH(IBV_QPS_RTR, ah_attr.is_global = 0), EINVAL);
	EQUAL(STEP_WITH(IBV_QPS_RTR, ah_attr.grh.sgid_index = 200), ENODATA);
	EQUAL(STEP_WITH(IBV_QPS_RTR, rq_psn = UINT32_MAX), 0);
	DIFFERS(STEP_WITH(IBV_QPS_RTR, dest_qp_num = 1 << 24), EINVAL, 0, unchecked);
	DIFFERS(STEP_WITH(IBV_QPS_RTR, min_rnr_timer = 32), EINVAL, 0, unchecked);
	EQUAL(STEP_WITH(IBV_QPS_RTS, sq_psn = UINT32_MAX), 0);
	EQUAL(STEP_WITH(IBV_QPS_RTS, timeout = 32), EINVAL);
	EQUAL(STEP_WITH(IBV_QPS_RTS, max_rd_atomic = 255), EINVAL);
	DIFFERS(STEP_WITH(IBV_QPS_RTS, retry_cnt = 8), EINVAL, 0, unchecked);
	DIFFERS(STEP_WITH(IBV_QPS_RTS, rnr_retry = 8), EINVAL, 0, unchecked);
	EQUAL(change(&d, qp, IBV_QPS_RESET, IBV_QP_RATE_LIMIT), EOPNOTSUPP);
}

CASE(refused_request_never_runs)
{
	struct rig r = new_rig();
	struct ibv_sge sge = {(uintptr_t)r.local, 8, r.local_mr->lkey};
	struct ibv_send_wr write = {.wr_id = 1, .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
				    .send_flags = IBV_SEND_SIGNALED, .wr.rdma = {(uintptr_t)r.remote, r.remote_mr->rkey}};
	*r.local = 1;
	struct ibv_qp *qp = typed_qp(&r.d, IBV_QPT_RC); // which is its own peer
	for (enum ibv_qp_state state = IBV_QPS_RESET; state < IBV_QPS_RTS; state++) {
		struct ibv_send_wr *bad = NULL;
		EQUAL(ibv_post_send(qp, &write, &bad), EINVAL);
		DIFFERS(bad == &write, true, false, "the rxe provider names no request when the kernel refuses");
		struct transition rule;
		struct ibv_qp_attr attr = good_values(&r.d, qp, state + 1);
		attr.qp_access_flags = ALL_ACCESS;
		MUST(rule_for(IBV_QPT_RC, state, state + 1, &rule) && ibv_modify_qp(qp, &attr, IBV_QP_STATE | rule.required) == 0);
	}
	EQUAL(post_empty(qp, IBV_WR_RDMA_WRITE, 2), 0);
	if (DIFFERS(next_completion(qp->send_cq).wr_id, 2, 1, "rxe runs a request that it has refused, once the QP is ready"))
		EQUAL(*r.remote, 0);
}

CASE(receives_by_state)
{
	struct device d = open_device();
	struct ibv_qp *qp = typed_qp(&d, IBV_QPT_RC);
	struct ibv_recv_wr wr = {.wr_id = 1}, *bad;
	EQUAL(ibv_post_recv(qp, &wr, &bad), EINVAL);
	bring_to(&d, qp, IBV_QPS_INIT);
	post_receive(qp, 2);
	bring_to(&d, qp, IBV_QPS_RTS); // by way of RESET, which discards it
	post_receive(qp, 3);
	EQUAL(move_to(qp, IBV_QPS_ERR), 0);
	struct ibv_wc wc = next_completion(qp->recv_cq);
	MUST(wc.wr_id == 3 && wc.status == IBV_WC_WR_FLUSH_ERR);
	EQUAL(status_of(qp, (struct ibv_send_wr){.opcode = IBV_WR_SEND}), IBV_WC_WR_FLUSH_ERR);
}

CASE(chain_stops_at_the_bad_request)
{
	struct rig r = new_rig();
	struct ibv_sge sges[3] = {{(uintptr_t)r.local, PAGE, r.local_mr->lkey}};
	struct ibv_send_wr faulty[] = {{.sg_list = sges, .num_sge = 3}, {.sg_list = sges, .num_sge = 1, .send_flags = IBV_SEND_INLINE}};
	for (size_t i = 0; i < COUNT(faulty); i++) {
		struct ibv_send_wr last = {.wr_id = 3, .send_flags = IBV_SEND_SIGNALED}, *bad;
		struct ibv_send_wr first = {.wr_id = 1, .next = &faulty[i], .send_flags = IBV_SEND_SIGNALED};
		faulty[i].next = &last;
		MUST(ibv_post_send(r.requester, &first, &bad) == EINVAL && bad == &faulty[i]);
		EQUAL(post_empty(r.requester, IBV_WR_RDMA_WRITE, 4), 0);
		next_success(r.requester->send_cq, 1);
		next_success(r.requester->send_cq, 4);
	}

	struct ibv_recv_wr endless = {.next = &endless}, too_many = {.sg_list = sges, .num_sge = 3}, *bad;
	MUST(ibv_post_recv(r.responder, &too_many, &bad) == EINVAL && bad == &too_many);
	MUST(ibv_post_recv(r.responder, &endless, &bad) == ENOMEM && bad == &endless);
}

// Gives the ID of the first completion that is left after the QP of the requests 1 and 3 is reset or destroyed.
static uint64_t first_left(bool destroy)
{
	struct device d = open_device();
	struct ibv_qp *qps[] = {new_qp(&d, d.cq, NULL), new_qp(&d, d.cq, NULL), new_qp(&d, d.cq, NULL)};
	for (size_t i = 0; i < COUNT(qps); i++)
		bring_to(&d, qps[i], IBV_QPS_RTS);
	for (int id = 1; id <= 4; id++) {
		struct ibv_cq *cq;
		void *context;
		struct ibv_qp *qp = qps[id % 2 ? 0 : id / 2];
		MUST(ibv_req_notify_cq(d.cq, 0) == 0 && post_empty(qp, IBV_WR_RDMA_WRITE, id) == 0);
		MUST(ibv_get_cq_event(d.channel, &cq, &context) == 0);
	}
	EQUAL(destroy ? ibv_destroy_qp(qps[0]) : move_to(qps[0], IBV_QPS_RESET), 0);
	struct ibv_wc left[4];
	int count = ibv_poll_cq(d.cq, 4, left);
	MUST(count == (left[0].wr_id == 1 ? 4 : 2) && left[count - 1].wr_id == 4);
	return left[0].wr_id;
}

CASE(completions_go_with_their_qp)
{
	const char *reason = "the rxe provider leaves the completions of a QP that is reset or destroyed, and those of NICs drop them";
	DIFFERS(first_left(false), 2, 1, reason);
	DIFFERS(first_left(true), 2, 1, reason);
}
