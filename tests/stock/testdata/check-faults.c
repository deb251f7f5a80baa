// Injected faults in the verbs that run in the program. The test has made the second call of each fail.

#include "check.h"

static void second_calls(void)
{
	struct device d = open_device();
	struct ibv_srq *srq = ibv_create_srq(d.pd, &(struct ibv_srq_init_attr){.attr = {7, 1, 0}});
	MUST(srq);
	struct pair p = connect_pair(&d, new_qp(&d, d.cq, NULL), new_qp(&d, d.cq, srq));
	for (uint64_t call = 1; call <= 3; call++) {
		struct ibv_recv_wr recv = {.wr_id = call}, *bad_recv = NULL;
		struct ibv_send_wr send = {.wr_id = call, .send_flags = IBV_SEND_SIGNALED}, *bad_send = NULL;
		struct ibv_wc wc;
		bool fails = call == 2;
		MUST(ibv_poll_cq(d.cq, 0, &wc) == (fails ? -EIO : 0));
		MUST(ibv_req_notify_cq(d.cq, 0) == (fails ? EPERM : 0));
		MUST(ibv_post_recv(p.a, &recv, &bad_recv) == (fails ? EAGAIN : 0) && (!fails || bad_recv == &recv));
		MUST(ibv_post_srq_recv(srq, &recv, &bad_recv) == (fails ? EBUSY : 0));
		MUST(ibv_post_send(p.a, &send, &bad_send) == (fails ? ENOMEM : 0) && (!fails || bad_send == &send));
	}
	next_success(d.cq, 1);
	next_success(d.cq, 3);

	// The fourth send comes with an event, which fails its QP alone.
	MUST(post_empty(p.a, IBV_WR_RDMA_WRITE, 4) == 0 && await_event(&d, IBV_EVENT_QP_FATAL).element.qp == p.a);
	MUST(next_completion(d.cq).wr_id == 1 && next_completion(d.cq).wr_id == 3); // the receives
	struct ibv_wc wc = next_completion(d.cq);
	MUST(wc.wr_id == 4 && wc.status == IBV_WC_WR_FLUSH_ERR && !readable(d.context->async_fd, 0));
}

int main(int, char **argv)
{
	static const struct check checks[] = {{"second-calls", second_calls}};
	return run_checks(argv + 1, checks, COUNT(checks));
}
