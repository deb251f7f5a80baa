#include "rig.h"

struct end a, b;
struct ibv_context *context;
struct ibv_pd *pd;
char **arguments;

static struct program {
	const char *name;
	void (*run)(void);
} programs[200];

void add_program(const char *name, void (*run)(void))
{
	static size_t count;
	programs[count++] = (struct program){name, run};
}

void fail(const char *file, int line, const char *what)
{
	fprintf(stderr, "%s:%d: not true: %s (errno: %s)\n", file, line, what, strerror(errno));
	_exit(1);
}

struct ibv_qp_init_attr *qp_init(struct ibv_cq *cq, enum ibv_qp_type type)
{
	static struct ibv_qp_init_attr init;
	init = (struct ibv_qp_init_attr){.send_cq = cq, .recv_cq = cq, .qp_type = type, .cap = {15, 15, 2, 2, 32}};
	return &init;
}

void use_type(enum ibv_qp_type type)
{
	MUST(a.qp = ibv_create_qp(pd, qp_init(a.cq, type)));
	MUST(b.qp = ibv_create_qp(pd, qp_init(b.cq, type)));
	a.attr.dest_qp_num = b.qp->qp_num;
	b.attr.dest_qp_num = a.qp->qp_num;
}

void raise_to(struct end *end, enum ibv_qp_state state)
{
	int masks[] = {[IBV_QPS_INIT] = TO_INIT, TO_RTR, TO_RTS};
	if (end->qp->qp_type != IBV_QPT_RC) {
		masks[IBV_QPS_RTR] &= ~(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
		masks[IBV_QPS_RTS] = IBV_QP_STATE | IBV_QP_SQ_PSN;
	}
	if (end->qp->qp_type == IBV_QPT_UD) {
		masks[IBV_QPS_INIT] ^= IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY;
		masks[IBV_QPS_RTR] = IBV_QP_STATE;
	}
	for (end->attr.qp_state = IBV_QPS_INIT; end->attr.qp_state <= state; end->attr.qp_state++)
		MUST(ibv_modify_qp(end->qp, &end->attr, masks[end->attr.qp_state]) == 0);
}

void connect_both(void)
{
	raise_to(&a, IBV_QPS_RTS);
	raise_to(&b, IBV_QPS_RTS);
}

void *pages(size_t length)
{
	void *start = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	MUST(start != MAP_FAILED);
	return start;
}

enum ibv_wc_status outcome(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int n;
	while ((n = ibv_poll_cq(cq, 1, &wc)) == 0)
		usleep(50);
	MUST(n == 1);
	return wc.status;
}

void await_event(enum ibv_event_type type)
{
	struct ibv_async_event event;
	do {
		MUST(ibv_get_async_event(context, &event) == 0);
		ibv_ack_async_event(&event);
	} while (event.event_type != type);
}

struct ibv_send_wr *send_of(struct ibv_mr *local, uint32_t length)
{
	static _Thread_local struct ibv_sge sge;
	static _Thread_local struct ibv_send_wr wr;
	sge = (struct ibv_sge){(uintptr_t)local->addr, length, local->lkey};
	wr = (struct ibv_send_wr){.wr_id = 7, .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
	return &wr;
}

struct ibv_send_wr *rdma_of(enum ibv_wr_opcode opcode, struct ibv_mr *local, struct ibv_mr *remote, uint32_t length)
{
	struct ibv_send_wr *wr = send_of(local, length);
	wr->opcode = opcode;
	wr->wr.rdma.remote_addr = (uintptr_t)remote->addr;
	*(opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? &wr->wr.atomic.rkey : &wr->wr.rdma.rkey) = remote->rkey;
	return wr;
}

struct ibv_send_wr *datagram_of(uint32_t length, uint32_t qkey)
{
	struct ibv_send_wr *wr = send_of(a.mr, length);
	MUST(wr->wr.ud.ah = ibv_create_ah(pd, &a.attr.ah_attr));
	wr->wr.ud.remote_qpn = a.attr.dest_qp_num;
	wr->wr.ud.remote_qkey = qkey;
	return wr;
}

struct ibv_recv_wr *receive_of(struct ibv_mr *local, uint32_t length)
{
	static _Thread_local struct ibv_sge sge;
	static _Thread_local struct ibv_recv_wr wr;
	sge = (struct ibv_sge){(uintptr_t)local->addr, length, local->lkey};
	wr = (struct ibv_recv_wr){.wr_id = 7, .sg_list = &sge, .num_sge = 1};
	return &wr;
}

static void prepare(struct end *end)
{
	MUST(end->cq = ibv_create_cq(context, 100, NULL, NULL, 0));
	MUST(end->mr = ibv_reg_mr(pd, pages(4 * PAGE), 4 * PAGE, ALL));
	end->attr = (struct ibv_qp_attr){
		.port_num = 1, .qp_access_flags = ALL, .qkey = QKEY, .path_mtu = IBV_MTU_1024, .sq_psn = 100, .rq_psn = 100,
		.max_dest_rd_atomic = 4, .max_rd_atomic = 4, .min_rnr_timer = 12, .timeout = 15, .retry_cnt = 7, .rnr_retry = 7,
		.ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = GID_INDEX, .hop_limit = 64}},
	};
	MUST(ibv_query_gid(context, 1, GID_INDEX, &end->attr.ah_attr.grh.dgid) == 0);
}

int main(int argc, char **argv)
{
	const struct program *program = programs;
	while (argc > 1 && program->name && strcmp(program->name, argv[1]) != 0)
		program++;
	MUST(argc > 1 && program->name);
	arguments = argv + 2;
	struct ibv_device **list = ibv_get_device_list(NULL);
	MUST(list && list[0]);
	MUST(context = ibv_open_device(list[0]));
	ibv_free_device_list(list);
	MUST(pd = ibv_alloc_pd(context));
	prepare(&a);
	prepare(&b);
	use_type(IBV_QPT_RC);
	program->run();
	return 0;
}
