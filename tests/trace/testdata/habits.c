// Programs that are slow in one known way each. They use the rig of the checker's tests.

#include "../../check/testdata/rig.h"

static void use_deep_queues(void)
{
	MUST(a.cq = ibv_create_cq(context, 256, NULL, NULL, 0));
	struct ibv_qp_init_attr *init = qp_init(a.cq, IBV_QPT_RC);
	init->cap.max_send_wr = 128;
	MUST(a.qp = ibv_create_qp(pd, init));
	b.attr.dest_qp_num = a.qp->qp_num;
	connect_both();
}

static void await(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	while (ibv_poll_cq(cq, 1, &wc) == 0) {
	}
	MUST(wc.status == IBV_WC_SUCCESS && (wc.wc_flags & ~IBV_WC_GRH) == 0);
}

PROGRAM(registers_each_buffer)
{
	connect_both();
	void *buffer = pages(16 * PAGE);
	for (int i = 0; i < 200; i++) {
		struct ibv_mr *mr[4];
		for (int j = 0; j < 4; j++)
			MUST(mr[j] = ibv_reg_mr(pd, buffer, 16 * PAGE, LOCAL));
		for (int j = 0; j < 4; j++)
			SEND(a.qp, WRITE(mr[j], b.mr, 8));
		for (int j = 0; j < 4; j++)
			await(a.cq);
		for (int j = 0; j < 4; j++)
			MUST(ibv_dereg_mr(mr[j]) == 0);
	}
}

PROGRAM(waits_for_each)
{
	connect_both();
	for (int i = 0; i < 2000; i++) {
		SEND(a.qp, WRITE(a.mr, b.mr, 64));
		await(a.cq);
	}
}

PROGRAM(signals_each)
{
	use_deep_queues();
	for (int i = 0; i < 5000 + 64; i++) {
		if (i < 5000)
			SEND(a.qp, WRITE(a.mr, b.mr, 64));
		if (i >= 64)
			await(a.cq);
	}
}

PROGRAM(posts_receives_late)
{
	connect_both();
	for (int i = 0; i < 10; i++) {
		SEND(a.qp, send_of(a.mr, 64));
		usleep(20000);
		RECEIVE(b.qp, receive_of(b.mr, 64));
		await(b.cq);
		await(a.cq);
	}
}

PROGRAM(sleeps_between_polls)
{
	connect_both();
	for (int i = 0; i < 10; i++) {
		for (int j = 0; j < 8; j++)
			SEND(a.qp, WRITE(a.mr, b.mr, 64));
		usleep(50000);
		for (int j = 0; j < 8; j++)
			await(a.cq);
	}
}

// Its last SEND finds no receive, and is unfinished when it ends.
PROGRAM(does_one_of_each)
{
	connect_both();
	RECEIVE(b.qp, receive_of(b.mr, 100));
	SEND(a.qp, send_of(a.mr, 100));
	SEND(a.qp, WRITE(a.mr, b.mr, 3000));
	SEND(a.qp, READ(a.mr, b.mr, 5000));
	SEND(a.qp, rdma_of(IBV_WR_ATOMIC_FETCH_AND_ADD, a.mr, b.mr, 8));
	for (int i = 0; i < 4; i++)
		await(a.cq);
	await(b.cq);
	SEND(a.qp, send_of(a.mr, 100));
	use_type(IBV_QPT_UD);
	connect_both();
	RECEIVE(b.qp, receive_of(b.mr, 200));
	SEND(a.qp, datagram_of(50, QKEY));
	await(a.cq);
	await(b.cq);
}
