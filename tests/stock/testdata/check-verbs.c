// Verbs that no stock program exercises, through the stock libibverbs.

#include "check.h"

#include <pthread.h>

static void srq_resize_and_limit(void)
{
	struct device d = open_device();
	struct ibv_srq_init_attr init = {.attr = {.max_wr = 7, .max_sge = 1}};
	struct ibv_srq *srq = ibv_create_srq(d.pd, &init);
	struct ibv_cq *send_cq = ibv_create_cq(d.context, 64, NULL, NULL, 0);
	MUST(srq && send_cq);
	struct pair p = connect_pair(&d, new_qp(&d, send_cq, NULL), new_qp(&d, d.cq, srq));

	// What was posted before a resize survives it, in order.
	for (int id = 0; id < 5; id++)
		post_receive(p.b, id);
	struct ibv_srq_attr attr = {.max_wr = 2};
	MUST(ibv_modify_srq(srq, &attr, IBV_SRQ_MAX_WR) == EINVAL);
	attr = (struct ibv_srq_attr){.max_wr = 100, .srq_limit = 10};
	MUST(ibv_modify_srq(srq, &attr, IBV_SRQ_MAX_WR) == 0);
	for (int id = 5; id < 40; id++)
		post_receive(p.b, id);
	MUST(ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT) == 0);
	MUST(ibv_query_srq(srq, &attr) == 0 && attr.max_wr >= 100 && attr.srq_limit == 10);

	for (uint64_t id = 0; id < 31; id++) {
		MUST(!readable(d.context->async_fd, 0));
		MUST(post_empty(p.a, IBV_WR_SEND, 0) == 0);
		struct ibv_wc wc = next_completion(d.cq);
		MUST(wc.status == IBV_WC_SUCCESS && wc.wr_id == id && wc.qp_num == p.b->qp_num);
	}
	MUST(await_event(&d, IBV_EVENT_SRQ_LIMIT_REACHED).element.srq == srq);
	MUST(ibv_query_srq(srq, &attr) == 0 && attr.srq_limit == 0);

	MUST(ibv_modify_qp(p.b, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE) == 0);
	MUST(await_event(&d, IBV_EVENT_QP_LAST_WQE_REACHED).element.qp == p.b);
	MUST(ibv_destroy_srq(srq) == EBUSY);
	destroy_pair(p);
	MUST(ibv_destroy_srq(srq) == 0 && ibv_destroy_cq(send_cq) == 0);
	close_device(&d);
}

static void send_queue_drain(void)
{
	struct device d = open_device();
	struct pair p = new_pair(&d, d.cq);
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};
	MUST(ibv_modify_qp(p.a, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY) == 0);
	MUST(await_event(&d, IBV_EVENT_SQ_DRAINED).element.qp == p.a);
	struct ibv_qp_init_attr init;
	MUST(ibv_query_qp(p.a, &attr, IBV_QP_STATE, &init) == 0 && attr.qp_state == IBV_QPS_SQD && !attr.sq_draining);

	// The drained QP holds its request back, and still responds.
	MUST(post_empty(p.a, IBV_WR_RDMA_WRITE, 1) == 0);
	for (int i = 0; i < 10; i++)
		MUST(post_empty(p.b, IBV_WR_RDMA_WRITE, 2) == 0 && next_completion(d.cq).wr_id == 2);
	attr.qp_state = IBV_QPS_RTS;
	MUST(ibv_modify_qp(p.a, &attr, IBV_QP_STATE) == 0);
	struct ibv_wc wc = next_completion(d.cq);
	MUST(wc.wr_id == 1 && wc.status == IBV_WC_SUCCESS);
	destroy_pair(p);
	close_device(&d);
}

static void cq_overflow(void)
{
	struct device d = open_device();
	struct ibv_cq *cq = ibv_create_cq(d.context, 3, NULL, NULL, 0);
	MUST(cq && cq->cqe < 200);
	struct pair p = new_pair(&d, cq);
	for (int id = 0; id <= cq->cqe; id++)
		MUST(post_empty(p.a, IBV_WR_RDMA_WRITE, id) == 0);
	MUST(await_event(&d, IBV_EVENT_CQ_ERR).element.cq == cq);
	for (int id = 0; id < cq->cqe; id++)
		MUST(next_completion(cq).wr_id == (uint64_t)id);
	destroy_pair(p);
	MUST(ibv_destroy_cq(cq) == 0);
	close_device(&d);
}

// Destroying a CQ takes back its unread events, and no other CQ's.
static void unread_events(void)
{
	struct device d = open_device();
	struct ibv_cq *doomed = ibv_create_cq(d.context, 8, NULL, d.channel, 0);
	MUST(doomed);
	struct pair p = new_pair(&d, doomed), q = new_pair(&d, d.cq);
	for (int i = 0; i < 1000; i++) { // more than the channel's socket holds
		MUST(ibv_req_notify_cq(doomed, 0) == 0 && post_empty(p.a, IBV_WR_RDMA_WRITE, 0) == 0);
		next_completion(doomed);
	}
	MUST(ibv_req_notify_cq(d.cq, 0) == 0 && post_empty(q.a, IBV_WR_RDMA_WRITE, 0) == 0);
	struct ibv_cq *cq;
	void *context;
	MUST(ibv_get_cq_event(d.channel, &cq, &context) == 0 && cq == doomed);
	ibv_ack_cq_events(doomed, 1);
	destroy_pair(p);
	MUST(ibv_destroy_cq(doomed) == 0);

	MUST(ibv_get_cq_event(d.channel, &cq, &context) == 0 && cq == d.cq);
	ibv_ack_cq_events(d.cq, 1);
	MUST(fcntl(d.channel->fd, F_SETFL, O_NONBLOCK) == 0);
	MUST(ibv_get_cq_event(d.channel, &cq, &context) == -1 && errno == EAGAIN);
	destroy_pair(q);
	close_device(&d);
}

// A destroyed QP's completions may stay in the CQ, so no later QP may have its number.
static void stale_completions(void)
{
	struct device d = open_device();
	struct pair p = new_pair(&d, d.cq);
	uint32_t old = p.a->qp_num;
	post_receive(p.a, 1);
	MUST(ibv_modify_qp(p.a, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE) == 0);
	destroy_pair(p);
	for (uint64_t id = 2; id < 200; id++) {
		p = new_pair(&d, d.cq);
		MUST(p.a->qp_num != old && p.b->qp_num != old);
		MUST(post_empty(p.a, IBV_WR_RDMA_WRITE, id) == 0);
		struct ibv_wc wc = next_completion(d.cq);
		if (wc.qp_num == old && wc.wr_id == 1)
			wc = next_completion(d.cq);
		MUST(wc.wr_id == id && wc.qp_num == p.a->qp_num && wc.status == IBV_WC_SUCCESS);
		destroy_pair(p);
	}
	close_device(&d);
}

static void on_demand(void)
{
	struct device d = open_device();
	struct ibv_mr *mr = ibv_reg_mr(d.pd, NULL, SIZE_MAX, ALL_ACCESS | IBV_ACCESS_ON_DEMAND);
	MUST(mr);
	char *from = new_pages(PAGE), *to = new_pages(PAGE); // both mapped after the registration
	memset(from, 'a', PAGE);
	struct pair p = new_pair(&d, d.cq);
	MUST(transfer(p.a, IBV_WR_RDMA_WRITE, from, mr->lkey, to, mr->rkey, PAGE) == IBV_WC_SUCCESS);
	MUST(memcmp(from, to, PAGE) == 0);

	// A read-only page can be read. It cannot be written, by a peer or by a READ's response.
	memset(from, 'b', PAGE);
	MUST(mprotect(to, PAGE, PROT_READ) == 0);
	MUST(transfer(p.a, IBV_WR_RDMA_READ, from, mr->lkey, to, mr->rkey, 1) == IBV_WC_SUCCESS && from[0] == 'a');
	MUST(transfer(p.a, IBV_WR_RDMA_WRITE, from, mr->lkey, to, mr->rkey, PAGE) != IBV_WC_SUCCESS);
	destroy_pair(p);
	p = new_pair(&d, d.cq);
	MUST(transfer(p.a, IBV_WR_RDMA_READ, to, mr->lkey, from, mr->rkey, PAGE) == IBV_WC_LOC_PROT_ERR);
	MUST(!memchr(to, 'b', PAGE));
	destroy_pair(p);

	// Nor can a page be read that the process itself cannot read.
	p = new_pair(&d, d.cq);
	memset(from, 'c', PAGE);
	MUST(mprotect(to, PAGE, PROT_NONE) == 0);
	MUST(transfer(p.a, IBV_WR_RDMA_READ, from, mr->lkey, to, mr->rkey, PAGE) != IBV_WC_SUCCESS && from[0] == 'c');
	destroy_pair(p);
	MUST(ibv_dereg_mr(mr) == 0);
	close_device(&d);
}

static void read_only_memory(void)
{
	struct device d = open_device();
	char *pages = new_pages(3 * PAGE);
	MUST(mprotect(pages + PAGE, PAGE, PROT_READ) == 0 && munmap(pages + 2 * PAGE, PAGE) == 0);
	MUST(!ibv_reg_mr(d.pd, pages, 2 * PAGE, IBV_ACCESS_LOCAL_WRITE) && errno == EFAULT);
	MUST(!ibv_reg_mr(d.pd, pages, 3 * PAGE, 0) && errno == EFAULT);
	struct ibv_mr *mr = ibv_reg_mr(d.pd, pages, 2 * PAGE, IBV_ACCESS_REMOTE_READ);
	MUST(mr && ibv_dereg_mr(mr) == 0);
	close_device(&d);
}

// A request that is posted too early is refused, and does not run once the QP is ready.
static void early_send(void)
{
	struct device d = open_device();
	struct ibv_qp *a = new_qp(&d, d.cq, NULL), *b = new_qp(&d, d.cq, NULL);
	struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = 1};
	MUST(ibv_modify_qp(a, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) == 0);
	struct ibv_send_wr wr = {.wr_id = 1, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED}, *bad;
	MUST(ibv_post_send(a, &wr, &bad) == EINVAL && bad == &wr);
	struct pair p = connect_pair(&d, a, b);
	MUST(post_empty(a, IBV_WR_RDMA_WRITE, 2) == 0);
	next_success(d.cq, 2);
	destroy_pair(p);
	close_device(&d);
}

enum { STREAM_WRITES = 3000, STREAM_BURST = 50 };

static void *stream_writes(void *qp)
{
	struct ibv_qp *a = qp;
	for (int id = 0; id < STREAM_WRITES; id += STREAM_BURST) {
		for (int i = 0; i < STREAM_BURST; i++)
			MUST(post_empty(a, IBV_WR_RDMA_WRITE, id + i) == 0);
		for (int i = 0; i < STREAM_BURST; i++)
			next_success(a->send_cq, id + i);
	}
	return NULL;
}

// A CQ that is resized under a thread that polls it loses no completion, and repeats none.
static void cq_resize(void)
{
	struct device d = open_device();
	struct pair p = new_pair(&d, d.cq);
	pthread_t poller;
	MUST(pthread_create(&poller, NULL, stream_writes, p.a) == 0);
	for (int i = 0; pthread_tryjoin_np(poller, NULL) != 0; i++) {
		int size = 2 * STREAM_BURST << i % 8;
		MUST(ibv_resize_cq(d.cq, size) == 0 && d.cq->cqe >= size);
		usleep(200);
	}
	destroy_pair(p);
	close_device(&d);
}

// ibv_bind_mw shares the send queue with ibv_post_send.
static void window_of_type_1(void)
{
	struct device d = open_device();
	struct pair p = new_pair(&d, d.cq);
	char *page = new_pages(PAGE);
	struct ibv_mr *mr = ibv_reg_mr(d.pd, page, PAGE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
	struct ibv_mw *mw = ibv_alloc_mw(d.pd, IBV_MW_TYPE_1);
	MUST(mr && mw);
	uint32_t unbound = mw->rkey;
	struct ibv_mw_bind bind = {2, IBV_SEND_SIGNALED, {mr, (uintptr_t)page + 100, 8, IBV_ACCESS_REMOTE_WRITE}};
	MUST(post_empty(p.b, IBV_WR_RDMA_WRITE, 1) == 0 && ibv_bind_mw(p.b, mw, &bind) == 0 && mw->rkey != unbound);
	MUST(post_empty(p.b, IBV_WR_RDMA_WRITE, 3) == 0);
	next_success(d.cq, 1);
	MUST(next_success(d.cq, 2).opcode == IBV_WC_BIND_MW);
	next_success(d.cq, 3);

	strcpy(page, "window");
	MUST(transfer(p.a, IBV_WR_RDMA_WRITE, page, mr->lkey, page + 100, mw->rkey, 8) == IBV_WC_SUCCESS);
	MUST(strcmp(page + 100, "window") == 0);
	MUST(transfer(p.a, IBV_WR_RDMA_WRITE, page, mr->lkey, page + 101, mw->rkey, 8) == IBV_WC_REM_ACCESS_ERR);
	destroy_pair(p);
	MUST(ibv_dealloc_mw(mw) == 0 && ibv_dereg_mr(mr) == 0);
	close_device(&d);
}

int main(int, char **argv)
{
	static const struct check checks[] = {
		{"srq-resize-and-limit", srq_resize_and_limit}, {"send-queue-drain", send_queue_drain},
		{"cq-overflow", cq_overflow}, {"unread-events", unread_events}, {"stale-completions", stale_completions},
		{"on-demand", on_demand}, {"read-only-memory", read_only_memory}, {"early-send", early_send},
		{"cq-resize", cq_resize}, {"window-of-type-1", window_of_type_1},
	};
	return run_checks(argv + 1, checks, COUNT(checks));
}
