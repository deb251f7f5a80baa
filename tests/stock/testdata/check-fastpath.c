// Posting and polling by the preload library itself.

#include "check.h"

#include <pthread.h>
#include <stdatomic.h>

enum { DEPTH = 15, GRH_BYTES = 40, QKEY = 0x11 };

static struct ibv_qp_ex *new_extended_qp(struct device *d, enum ibv_qp_type type, struct ibv_qp_cap *cap)
{
	struct ibv_qp_init_attr_ex init = {
		.send_cq = d->cq, .recv_cq = d->cq, .qp_type = type, .cap = {DEPTH, DEPTH, 2, 2, 64}, .pd = d->pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | (type == IBV_QPT_RC ? IBV_QP_EX_WITH_RDMA_WRITE : 0),
	};
	struct ibv_qp *qp = ibv_create_qp_ex(d->context, &init);
	MUST(qp);
	if (cap)
		*cap = init.cap;
	return ibv_qp_to_qp_ex(qp);
}

static char *counting_page(void)
{
	char *page = new_pages(PAGE);
	for (int i = 0; i < PAGE; i++)
		page[i] = (char)(i % 251);
	return page;
}

static void receive_into(struct ibv_qp *qp, struct ibv_mr *mr)
{
	struct ibv_sge sge = {(uintptr_t)mr->addr, mr->length, mr->lkey};
	struct ibv_recv_wr wr = {.wr_id = 7, .sg_list = &sge, .num_sge = 1}, *bad;
	MUST(ibv_post_recv(qp, &wr, &bad) == 0);
}

static void gather_lists(void)
{
	struct device d = open_device();
	char *from = counting_page(), *to = new_pages(PAGE);
	struct ibv_mr *source = ibv_reg_mr(d.pd, from, PAGE, 0), *sink = ibv_reg_mr(d.pd, to, PAGE, ALL_ACCESS);
	MUST(source && sink);
	struct ibv_qp_ex *qp = new_extended_qp(&d, IBV_QPT_RC, NULL);
	struct pair p = connect_pair(&d, &qp->qp_base, new_qp(&d, d.cq, NULL));

	receive_into(p.b, sink);
	ibv_wr_start(qp);
	ibv_wr_send(qp);
	ibv_wr_set_sge_list(qp, 2, (struct ibv_sge[]){{(uintptr_t)from, 16, source->lkey}, {(uintptr_t)from + 99, 1000, source->lkey}});
	MUST(ibv_wr_complete(qp) == 0 && next_success(d.cq, 7).byte_len == 1016);
	MUST(memcmp(to, from, 16) == 0 && memcmp(to + 16, from + 99, 1000) == 0);

	// Inline data needs no IBV_SEND_INLINE in wr_flags.
	receive_into(p.b, sink);
	ibv_wr_start(qp);
	ibv_wr_send(qp);
	ibv_wr_set_inline_data_list(qp, 2, (struct ibv_data_buf[]){{from + 5, 10}, {from + 200, 20}});
	MUST(ibv_wr_complete(qp) == 0 && next_success(d.cq, 7).byte_len == 30);
	MUST(memcmp(to, from + 5, 10) == 0 && memcmp(to + 10, from + 200, 20) == 0);

	// A buffer is the program's until ibv_wr_complete.
	receive_into(p.b, sink);
	ibv_wr_start(qp);
	ibv_wr_send(qp);
	ibv_wr_set_sge(qp, source->lkey, (uintptr_t)from, 5);
	strcpy(from, "late");
	MUST(ibv_wr_complete(qp) == 0 && next_success(d.cq, 7).byte_len == 5 && strcmp(to, "late") == 0);
	destroy_pair(p);
	MUST(ibv_dereg_mr(source) == 0 && ibv_dereg_mr(sink) == 0);
	close_device(&d);
}

static void start_writes(struct ibv_qp_ex *qp, uint64_t id, unsigned count)
{
	ibv_wr_start(qp);
	qp->wr_id = id;
	qp->wr_flags = IBV_SEND_SIGNALED;
	for (unsigned i = 0; i < count; i++)
		ibv_wr_rdma_write(qp, 0, 0);
}

// Of a list, the requests before the bad one run. Of those from ibv_wr_start on, none does.
static void refused_sends(void)
{
	struct device d = open_device();
	struct ibv_qp_cap cap;
	struct ibv_qp_ex *qp = new_extended_qp(&d, IBV_QPT_RC, &cap);
	start_writes(qp, 9, 1);
	MUST(ibv_wr_complete(qp) == EINVAL);
	struct pair p = connect_pair(&d, &qp->qp_base, new_qp(&d, d.cq, NULL));

	char *page = new_pages(PAGE);
	struct ibv_sge too_long = {(uintptr_t)page, cap.max_inline_data + 1, 0};
	struct ibv_send_wr faults[] = {
		{.opcode = IBV_WR_RDMA_WRITE, .sg_list = (void *)page, .num_sge = (int)cap.max_send_sge + 1},
		{.opcode = IBV_WR_RDMA_WRITE, .num_sge = -1},
		{.opcode = IBV_WR_RDMA_WRITE, .sg_list = &too_long, .num_sge = 1, .send_flags = IBV_SEND_INLINE},
		{.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .num_sge = 0},
		{.opcode = IBV_WR_BIND_MW},
	};
	struct ibv_send_wr after = {.wr_id = 9, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED}, before = after, *bad;
	for (size_t i = 0; i < COUNT(faults); i++) {
		before.wr_id = i;
		before.next = &faults[i];
		faults[i].next = &after;
		MUST(ibv_post_send(p.a, &before, &bad) == EINVAL && bad == &faults[i]);
		next_success(d.cq, i);
	}

	start_writes(qp, 9, 2);
	ibv_wr_set_inline_data(qp, page, too_long.length);
	MUST(ibv_wr_complete(qp) == EINVAL);
	start_writes(qp, 9, cap.max_send_wr + 1);
	MUST(ibv_wr_complete(qp) == ENOMEM);
	start_writes(qp, 9, 2);
	ibv_wr_abort(qp);
	start_writes(qp, 1, 1);
	MUST(ibv_wr_complete(qp) == 0);
	next_success(d.cq, 1);

	// The peer has no receive, so the queue fills.
	struct ibv_send_wr send = {.opcode = IBV_WR_SEND};
	for (unsigned i = 0; i < cap.max_send_wr; i++)
		MUST(ibv_post_send(p.a, &send, &bad) == 0);
	MUST(ibv_post_send(p.a, &send, &bad) == ENOMEM && bad == &send);
	destroy_pair(p);
	close_device(&d);
}

static void refused_receives(void)
{
	struct device d = open_device();
	struct ibv_qp_cap cap;
	struct ibv_qp *a = &new_extended_qp(&d, IBV_QPT_RC, &cap)->qp_base;
	struct ibv_recv_wr second = {.num_sge = (int)cap.max_recv_sge + 1}, first = {.next = &second}, *bad;
	MUST(ibv_post_recv(a, &first, &bad) == EINVAL && bad == &first); // in RESET

	struct ibv_srq *srq = ibv_create_srq(d.pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 1, .max_sge = 1}});
	MUST(srq);
	struct pair p = connect_pair(&d, a, new_qp(&d, d.cq, srq));
	MUST(ibv_post_recv(p.b, &first, &bad) == EINVAL && bad == &first); // it has an SRQ
	MUST(ibv_post_recv(a, &first, &bad) == EINVAL && bad == &second);
	for (unsigned i = 1; i < cap.max_recv_wr; i++)
		post_receive(a, i);
	MUST(ibv_post_recv(a, &first, &bad) == ENOMEM && bad == &first);
	destroy_pair(p);
	MUST(ibv_destroy_srq(srq) == 0);
	close_device(&d);
}

// An extended CQ is drained again and again, as its manual page says.
static void extended_cq(void)
{
	struct device d = open_device();
	struct ibv_cq_init_attr_ex init = {.cqe = 16, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM | IBV_WC_EX_WITH_QP_NUM};
	struct ibv_cq_ex *cq = ibv_create_cq_ex(d.context, &init);
	MUST(cq);
	struct pair p = connect_pair(&d, new_qp(&d, d.cq, NULL), new_qp(&d, ibv_cq_ex_to_cq(cq), NULL));
	struct ibv_poll_cq_attr attr = {0};
	for (uint32_t sent = 0, seen = 0; sent < 60;) {
		MUST(ibv_start_poll(cq, &attr) == ENOENT);
		for (int i = 0; i < 3; i++, sent++) {
			post_receive(p.b, sent);
			struct ibv_send_wr wr = {.opcode = IBV_WR_SEND_WITH_IMM, .imm_data = ~sent, .send_flags = IBV_SEND_SIGNALED}, *bad;
			MUST(ibv_post_send(p.a, &wr, &bad) == 0);
			next_success(d.cq, 0);
		}
		while (seen < sent) {
			if (ibv_start_poll(cq, &attr) == ENOENT)
				continue;
			do {
				MUST(cq->wr_id == seen && cq->status == IBV_WC_SUCCESS && ibv_wc_read_opcode(cq) == IBV_WC_RECV);
				MUST(ibv_wc_read_wc_flags(cq) == IBV_WC_WITH_IMM && ibv_wc_read_imm_data(cq) == ~seen);
				MUST(ibv_wc_read_qp_num(cq) == p.b->qp_num && ibv_wc_read_byte_len(cq) == 0);
				seen++;
			} while (ibv_next_poll(cq) == 0);
			ibv_end_poll(cq);
		}
	}
	destroy_pair(p);
	MUST(ibv_destroy_cq(ibv_cq_ex_to_cq(cq)) == 0);
	close_device(&d);
}

static void datagrams(void)
{
	struct device d = open_device();
	struct ibv_qp_ex *qp = new_extended_qp(&d, IBV_QPT_UD, NULL);
	struct ibv_qp *self = &qp->qp_base;
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY};
	MUST(ibv_modify_qp(self, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY) == 0);
	attr.qp_state = IBV_QPS_RTR;
	MUST(ibv_modify_qp(self, &attr, IBV_QP_STATE) == 0);
	attr.qp_state = IBV_QPS_RTS;
	MUST(ibv_modify_qp(self, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN) == 0);
	struct ibv_ah *ah = ibv_create_ah(
		d.pd, &(struct ibv_ah_attr){.is_global = 1, .port_num = 1, .grh = {.dgid = d.gid, .sgid_index = GID_INDEX, .hop_limit = 1}});
	char *from = counting_page(), *to = new_pages(PAGE);
	struct ibv_mr *source = ibv_reg_mr(d.pd, from, PAGE, 0), *sink = ibv_reg_mr(d.pd, to, PAGE, ALL_ACCESS);
	MUST(ah && source && sink);

	receive_into(self, sink);
	struct ibv_sge sge = {(uintptr_t)from, 20, source->lkey};
	struct ibv_send_wr wr = {.opcode = IBV_WR_SEND, .sg_list = &sge, .num_sge = 1, .wr.ud = {NULL, self->qp_num, QKEY}}, *bad;
	MUST(ibv_post_send(self, &wr, &bad) == EINVAL && bad == &wr);
	wr.wr.ud.ah = ah;
	MUST(ibv_post_send(self, &wr, &bad) == 0);
	MUST(next_success(d.cq, 7).byte_len == GRH_BYTES + 20 && memcmp(to + GRH_BYTES, from, 20) == 0);

	receive_into(self, sink);
	ibv_wr_start(qp);
	ibv_wr_send(qp);
	ibv_wr_set_sge(qp, source->lkey, (uintptr_t)from + 50, 30);
	ibv_wr_set_ud_addr(qp, ah, self->qp_num, QKEY);
	MUST(ibv_wr_complete(qp) == 0);
	MUST(next_success(d.cq, 7).byte_len == GRH_BYTES + 30 && memcmp(to + GRH_BYTES, from + 50, 30) == 0);
	MUST(ibv_destroy_qp(self) == 0 && ibv_destroy_ah(ah) == 0 && ibv_dereg_mr(source) == 0 && ibv_dereg_mr(sink) == 0);
	close_device(&d);
}

struct outcome {
	enum ibv_wc_status status;
	bool copied; // the payload was in the send queue
};

// WRITEs through a new pair of QPs. text is what sge names, or NULL if it names nothing.
static struct outcome write_short(struct device *d, struct ibv_sge sge, unsigned flags, const char *text)
{
	char *to = new_pages(PAGE);
	struct ibv_mr *sink = ibv_reg_mr(d->pd, to, PAGE, ALL_ACCESS);
	MUST(sink);
	struct pair p = new_pair(d, d->cq);
	struct ibv_send_wr wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED | flags,
				 .wr.rdma = {(uintptr_t)to, sink->rkey}}, *bad;
	MUST(ibv_post_send(p.a, &wr, &bad) == 0);
	struct outcome outcome = {.status = next_completion(d->cq).status};
	if (text) {
		static char rings[2 << 20];
		ssize_t got = pread(d->context->cmd_fd, rings, sizeof(rings), 0);
		MUST(strcmp(to, text) == 0 && got > 0);
		outcome.copied = memmem(rings, got, text, strlen(text)) != NULL;
	}
	destroy_pair(p);
	MUST(ibv_dereg_mr(sink) == 0);
	return outcome;
}

static bool is_copied(struct device *d, struct ibv_mr *mr, uint64_t iova, unsigned flags, const char *text)
{
	enum { OFFSET = 100 };
	strcpy((char *)mr->addr + OFFSET, text);
	struct outcome outcome = write_short(d, (struct ibv_sge){iova + OFFSET, strlen(text), mr->lkey}, flags, text);
	MUST(outcome.status == IBV_WC_SUCCESS);
	return outcome.copied;
}

static void expect_protection_error(struct device *d, uint64_t addr, uint32_t lkey)
{
	MUST(write_short(d, (struct ibv_sge){addr, 16, lkey}, 0, NULL).status == IBV_WC_LOC_PROT_ERR);
}

static void short_payloads(void)
{
	enum { IOVA = 0x7000, COPIED_FLAG = 1 << 30 };
	struct device d = open_device();
	char *page = new_pages(3 * PAGE) + PAGE;
	uintptr_t addr = (uintptr_t)page;
	MUST(mprotect(page - PAGE, PAGE, PROT_NONE) == 0 && mprotect(page + PAGE, PAGE, PROT_NONE) == 0);
	struct ibv_mr *mr = ibv_reg_mr(d.pd, page, PAGE, 0), *moved = ibv_reg_mr_iova(d.pd, page, PAGE, IOVA, 0);
	struct ibv_mr *on_demand = ibv_reg_mr(d.pd, page, 2 * PAGE, IBV_ACCESS_ON_DEMAND);
	MUST(mr && moved && on_demand);

	MUST(is_copied(&d, mr, addr, 0, "a plain region"));
	MUST(is_copied(&d, moved, IOVA, 0, "a region with an IOVA"));
	MUST(!is_copied(&d, mr, addr, IBV_SEND_FENCE, "behind a fence"));
	MUST(!is_copied(&d, mr, addr, IBV_SEND_FENCE | COPIED_FLAG, "the program's own flag"));
	MUST(!is_copied(&d, on_demand, addr, 0, "an on-demand region"));

	// The library would crash if it read any of these.
	expect_protection_error(&d, addr - 1, mr->lkey);
	expect_protection_error(&d, addr + PAGE - 15, mr->lkey);
	expect_protection_error(&d, UINT64_MAX - 7, mr->lkey);
	expect_protection_error(&d, IOVA + PAGE, moved->lkey);
	expect_protection_error(&d, addr + PAGE, on_demand->lkey);
	uint32_t stale = mr->lkey;
	MUST(ibv_dereg_mr(mr) == 0 && ibv_dereg_mr(moved) == 0 && ibv_dereg_mr(on_demand) == 0 && mprotect(page, PAGE, PROT_NONE) == 0);
	expect_protection_error(&d, addr, stale);
	expect_protection_error(&d, addr, 0);
	close_device(&d);
}

// Every length arrives whole, on both sides of the longest that an entry holds.
static void every_short_length(void)
{
	struct device d = open_device();
	char *from = counting_page(), *to = new_pages(PAGE);
	struct ibv_mr *source = ibv_reg_mr(d.pd, from, PAGE, 0), *sink = ibv_reg_mr(d.pd, to, PAGE, ALL_ACCESS);
	MUST(source && sink);
	struct pair p = new_pair(&d, d.cq);
	for (uint32_t len = 1; len < 1024; len++) {
		MUST(transfer(p.a, IBV_WR_RDMA_WRITE, from + len, source->lkey, to, sink->rkey, len) == IBV_WC_SUCCESS);
		MUST(memcmp(to, from + len, len) == 0 && to[len] == 0);
	}
	destroy_pair(p);
	MUST(ibv_dereg_mr(source) == 0 && ibv_dereg_mr(sink) == 0);
	close_device(&d);
}

enum { SHARERS = 4, SHARED_WRITES = 2000 };
static _Atomic int next_sharer, times_completed[SHARERS * SHARED_WRITES];

// Each thread takes as many completions as it posts requests, but not its own.
static void *share_queues(void *qp)
{
	enum { BURST = 20 };
	struct ibv_qp *a = qp;
	int first = next_sharer++ * SHARED_WRITES;
	for (int id = first; id < first + SHARED_WRITES; id += BURST) {
		for (int i = 0; i < BURST; i++)
			MUST(post_empty(a, IBV_WR_RDMA_WRITE, id + i) == 0);
		for (int i = 0; i < BURST; i++) {
			struct ibv_wc wc = next_completion(a->send_cq);
			MUST(wc.status == IBV_WC_SUCCESS && wc.wr_id < COUNT(times_completed));
			times_completed[wc.wr_id]++;
		}
	}
	return NULL;
}

static void shared_queues(void)
{
	struct device d = open_device();
	struct pair p = new_pair(&d, d.cq);
	pthread_t threads[SHARERS];
	for (int i = 0; i < SHARERS; i++)
		MUST(pthread_create(&threads[i], NULL, share_queues, p.a) == 0);
	for (int i = 0; i < SHARERS; i++)
		MUST(pthread_join(threads[i], NULL) == 0);
	for (size_t id = 0; id < COUNT(times_completed); id++)
		MUST(times_completed[id] == 1);
	destroy_pair(p);
	close_device(&d);
}

static int ring_mappings(void)
{
	char line[512];
	int count = 0;
	FILE *maps = fopen("/proc/self/maps", "r");
	while (fgets(line, sizeof(line), maps))
		count += strstr(line, "roced-rings") != NULL;
	fclose(maps);
	return count;
}

// Uses every slot of the send queue of a QP from new_qp.
static void go_round(struct ibv_qp *qp)
{
	enum { HALF = 256 };
	for (int half = 0; half < 2; half++) {
		for (int id = 0; id < HALF; id++)
			MUST(post_empty(qp, IBV_WR_RDMA_WRITE, id) == 0);
		for (int id = 0; id < HALF; id++)
			next_success(qp->send_cq, id);
	}
}

// The rings fill several of the library's windows, and some lie across the end of one.
static void many_rings(void)
{
	enum { PAIRS = 60, PROVIDER_MAPPINGS = 4 * PAIRS };
	int before = ring_mappings();
	struct device d = open_device();
	struct pair pairs[PAIRS];
	for (int i = 0; i < PAIRS; i++)
		pairs[i] = new_pair(&d, d.cq);
	MUST(ring_mappings() - before < PROVIDER_MAPPINGS + PAIRS / 2);
	for (int i = 0; i < PAIRS; i++) {
		go_round(pairs[i].a);
		go_round(pairs[i].b);
		destroy_pair(pairs[i]);
	}
	close_device(&d);
	MUST(ring_mappings() == before);
}

// Returns the address of the one mapping that a child would not inherit, or 0.
static uintptr_t canary_page(void)
{
	char line[512];
	uintptr_t start = 0, found = 0;
	FILE *smaps = fopen("/proc/self/smaps", "r");
	while (fgets(line, sizeof(line), smaps)) {
		char *end;
		uintptr_t number = strtoul(line, &end, 16);
		if (*end == '-')
			start = number;
		if (strncmp(line, "VmFlags:", strlen("VmFlags:")) == 0 && strstr(line, " dc ")) {
			MUST(found == 0 && strstr(line, " wr ") && !strstr(line, " sh "));
			found = start;
		}
	}
	fclose(smaps);
	return found;
}

static void canary(void)
{
	MUST(canary_page() == 0);
	struct device first = open_device(), second = open_device();
	uintptr_t parents = canary_page();
	MUST(parents != 0);
	pid_t pid = fork();
	if (pid == 0) {
		MUST(canary_page() == 0);
		open_device();
		MUST(canary_page() != 0 && canary_page() != parents);
		_exit(0);
	}
	await_child(pid);
	close_device(&first);
	close_device(&second);
}

// A short message has arrived, and its region goes before the poll.
static void poll_after_deregistration(void)
{
	struct device d = open_device();
	for (int round = 0; round < 3; round++) { // each with the record of the CQ before
		struct ibv_cq *receives = ibv_create_cq(d.context, 1, NULL, NULL, 0);
		struct pair p = connect_pair(&d, new_qp(&d, d.cq, NULL), new_qp(&d, receives, NULL));
		char *page = strcpy(new_pages(PAGE), "message"), *buffer = page + 64;
		struct ibv_mr *mr = ibv_reg_mr(d.pd, page, PAGE, ALL_ACCESS);
		struct ibv_recv_wr *bad, wr = {.sg_list = &(struct ibv_sge){(uintptr_t)buffer, 8, mr->lkey}, .num_sge = 1};
		MUST(ibv_post_recv(p.b, &wr, &bad) == 0 && transfer(p.a, IBV_WR_SEND, page, mr->lkey, NULL, 0, 8) == IBV_WC_SUCCESS);
		MUST(ibv_dereg_mr(mr) == 0 && strcmp(buffer, "message") == 0);
		*buffer = 0;
		struct ibv_wc wc = next_success(receives, 0);
		MUST(wc.byte_len == 8 && wc.wc_flags == 0 && *buffer == 0);
		destroy_pair(p);
		MUST(ibv_destroy_cq(receives) == 0);
	}
}

// A program may call other verbs while it handles a completion.
static void verbs_within_a_poll(void)
{
	struct device d = open_device();
	struct ibv_cq_ex *cq = ibv_create_cq_ex(d.context, &(struct ibv_cq_init_attr_ex){.cqe = 4});
	MUST(cq);
	struct pair p = connect_pair(&d, new_qp(&d, d.cq, NULL), new_qp(&d, ibv_cq_ex_to_cq(cq), NULL));
	char *page = strcpy(new_pages(PAGE), "message"), *buffer = page + 64;
	struct ibv_mr *source = ibv_reg_mr(d.pd, page, 8, 0), *sink = ibv_reg_mr(d.pd, buffer, 8, ALL_ACCESS);
	MUST(source && sink);
	for (int i = 0; i < 3; i++) {
		receive_into(p.b, sink);
		MUST(transfer(p.a, IBV_WR_SEND, page, source->lkey, NULL, 0, 8) == IBV_WC_SUCCESS);
	}
	MUST(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}) == 0);
	*buffer = 0;
	MUST(ibv_dereg_mr(sink) == 0 && strcmp(buffer, "message") == 0);
	MUST(ibv_resize_cq(ibv_cq_ex_to_cq(cq), 100) == 0);
	MUST(ibv_next_poll(cq) == 0 && cq->status == IBV_WC_SUCCESS);
	destroy_pair(p);
	MUST(ibv_next_poll(cq) == ENOENT);
	ibv_end_poll(cq);
	MUST(ibv_destroy_cq(ibv_cq_ex_to_cq(cq)) == 0 && ibv_dereg_mr(source) == 0);
	close_device(&d);
}

int main(int, char **argv)
{
	static const struct check checks[] = {
		{"gather-lists", gather_lists}, {"refused-sends", refused_sends}, {"refused-receives", refused_receives},
		{"extended-cq", extended_cq}, {"datagrams", datagrams}, {"short-payloads", short_payloads},
		{"every-short-length", every_short_length}, {"shared-queues", shared_queues}, {"many-rings", many_rings},
		{"canary", canary}, {"poll-after-deregistration", poll_after_deregistration}, {"verbs-within-a-poll", verbs_within_a_poll},
	};
	return run_checks(argv + 1, checks, COUNT(checks));
}
