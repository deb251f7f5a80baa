// usage: check-model FIRST_SEED SEEDS [RESPONDER]
//
// Gives random work to a connection, and holds every byte and completion against a model in which requests
// run one at a time. Both ends make the same plan from the seed. Each seed has a new pair of processes,
// one of which exits in the middle of the work without closing anything.

#include "check.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>

enum { PORT = 7000, SLOTS = 4, SLOT_BYTES = 3 * PAGE, MAX_OPS = 200, DEPTH = 32, SGES = 3, INLINE = 64, RECEIVES = 4 };

struct op {
	enum ibv_wr_opcode opcode;
	unsigned flags, length, sges;
	unsigned local, remote; // offsets
	uint64_t operand;
	// Before it is posted, the requester waits for all earlier ops up to this one, or for none if it is -1.
	int after;
	bool refills; // it then checks the op's local slot, and fills it anew
	bool ends_list;
	char before[SLOT_BYTES], refill[SLOT_BYTES], message[SLOT_BYTES];
};

static struct plan {
	struct op ops[MAX_OPS];
	int count;
	int last; // the op after which one end exits
	bool responder_exits;
	char local[SLOTS * SLOT_BYTES], remote[SLOTS * SLOT_BYTES];
} plan;

static unsigned seed;
static int peer;

#define HOLDS(condition, index) ((condition) ? (void)0 : broken(#condition, index))

static void broken(const char *what, int index)
{
	const struct op *op = &plan.ops[index];
	printf("seed %u, op %d of %d (opcode %d, %u bytes, flags %#x; the %s exits at %d): not true: %s\n", seed, index, plan.count,
	       op->opcode, op->length, op->flags, plan.responder_exits ? "responder" : "requester", plan.last, what);
	_exit(1);
}

static unsigned below(unsigned n)
{
	return random() % n;
}

static void fill(char *bytes, size_t n)
{
	uint64_t state = random();
	for (size_t i = 0; i < n; i++) {
		state = state * 6364136223846793005 + 1;
		bytes[i] = state >> 56;
	}
}

static bool is_atomic(const struct op *op)
{
	return op->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || op->opcode == IBV_WR_ATOMIC_CMP_AND_SWP;
}

static bool fetches(const struct op *op)
{
	return op->opcode == IBV_WR_RDMA_READ || is_atomic(op);
}

static bool is_send(const struct op *op)
{
	return op->opcode == IBV_WR_SEND || op->opcode == IBV_WR_SEND_WITH_IMM;
}

static bool takes_receive(const struct op *op)
{
	return is_send(op) || op->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static void choose(struct op *op, bool is_last)
{
	static const enum ibv_wr_opcode opcodes[] = {
		IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM,
		IBV_WR_RDMA_READ, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_CMP_AND_SWP};
	static const unsigned sizes[] = {1, 8, 64, 64, 176, 288, 1024, 2048, 9000}; // around each of which the way changes
	op->opcode = is_last ? IBV_WR_SEND : opcodes[below(COUNT(opcodes))];
	op->length = is_atomic(op) ? 8 : sizes[below(COUNT(sizes))] + below(3) - 1;
	op->sges = is_atomic(op) || below(4) ? 1 : 1 + below(SGES);
	op->local = below(SLOTS) * SLOT_BYTES + below(16);
	op->remote = below(SLOTS) * SLOT_BYTES + (is_atomic(op) ? 8 * below(4) : below(16));
	op->flags = (is_last || below(4) == 0 ? IBV_SEND_SIGNALED : 0) | (is_last || below(8) == 0 ? IBV_SEND_FENCE : 0);
	op->refills = below(5) == 0;
	op->ends_list = is_last || below(3) == 0;
	op->after = -1;
}

// Adds the waits and fences without which the verbs promise no result.
static void make_safe(int index)
{
	struct op *op = &plan.ops[index];
	bool fenced = false, untouched = true;
	for (int i = index - 1; i >= 0; i--) {
		const struct op *earlier = &plan.ops[i];
		bool same_local = earlier->local / SLOT_BYTES == op->local / SLOT_BYTES;
		bool same_remote = earlier->remote / SLOT_BYTES == op->remote / SLOT_BYTES;
		if (op->after < 0 && ((same_local && (op->refills || fetches(op))) || i == index - DEPTH))
			op->after = i;
		if (op->after < 0 && fetches(earlier) && (same_local || same_remote) && !fenced)
			op->flags |= IBV_SEND_FENCE;
		untouched &= op->after >= 0 || !same_local;
		fenced |= earlier->flags & IBV_SEND_FENCE;
	}
	if (op->after >= 0) {
		plan.ops[op->after].flags |= IBV_SEND_SIGNALED;
		plan.ops[index - 1].ends_list = true;
	}
	if (untouched && !fetches(op) && op->length <= INLINE && below(2))
		op->flags |= IBV_SEND_INLINE;
}

static void run_in_model(struct op *op)
{
	char *local = plan.local + op->local, *remote = plan.remote + op->remote;
	if (op->refills) {
		char *slot = plan.local + op->local / SLOT_BYTES * SLOT_BYTES;
		memcpy(op->before, slot, SLOT_BYTES);
		fill(op->refill, SLOT_BYTES);
		memcpy(slot, op->refill, SLOT_BYTES);
	}
	if (fetches(op))
		memcpy(local, remote, op->length);
	else
		memcpy(is_send(op) ? op->message : remote, local, op->length);
	if (is_atomic(op)) {
		uint64_t *word = (uint64_t *)remote;
		op->operand = *word + below(2);
		*word = op->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? *word + op->operand : *word == op->operand ? ~op->operand : *word;
	}
}

static void make_plan(char *memory, bool responder)
{
	srandom(seed);
	fill(plan.local, sizeof(plan.local));
	fill(plan.remote, sizeof(plan.remote));
	memcpy(memory, responder ? plan.remote : plan.local, sizeof(plan.local));
	plan.responder_exits = below(3);
	plan.count = 1 + below(MAX_OPS);
	plan.last = below(3) ? plan.count - 1 : (int)below(plan.count);
	for (int i = 0; i < plan.count; i++) {
		choose(&plan.ops[i], i == plan.last);
		make_safe(i);
		run_in_model(&plan.ops[i]);
	}
	plan.ops[plan.count - 1].ends_list = true;
}

static struct end {
	union ibv_gid gid;
	uint32_t qpn, rkey;
	uint64_t addr;
} theirs;

static struct ibv_qp *qp;
static struct ibv_mr *mr;
static char *memory;

static void exchange(const void *out, void *in, ssize_t len)
{
	MUST(send(peer, out, len, MSG_NOSIGNAL) == len && recv(peer, in, len, MSG_WAITALL) == len);
}

static int split(struct ibv_sge *list, char *bytes, unsigned length, unsigned count)
{
	for (unsigned i = 0; i < count; i++)
		list[i] = (struct ibv_sge){(uintptr_t)bytes + length * i / count, length * (i + 1) / count - length * i / count, mr->lkey};
	return length > 0 ? count : 0;
}

static int completed = -1;

// Takes the completions of the ops up to one, unless the responder has gone by then.
static void await(int index)
{
	if (plan.responder_exits && index > plan.last)
		index = plan.last;
	while (completed < index) {
		struct ibv_wc wc;
		while (ibv_poll_cq(qp->send_cq, 1, &wc) == 0)
			continue;
		do
			completed++;
		while (!(plan.ops[completed].flags & IBV_SEND_SIGNALED));
		HOLDS(wc.status == IBV_WC_SUCCESS, completed);
		HOLDS(wc.wr_id == (uint64_t)completed, completed);
		HOLDS(!fetches(&plan.ops[completed]) || wc.byte_len == plan.ops[completed].length, completed);
	}
}

static void request(void)
{
	static struct ibv_send_wr wrs[MAX_OPS], *bad;
	static struct ibv_sge lists[MAX_OPS][SGES];
	int end = plan.responder_exits ? plan.count : plan.last + 1;
	for (int i = 0, first = 0; i < end; i++) {
		const struct op *op = &plan.ops[i];
		await(op->after);
		if (completed < op->after)
			break;
		if (op->refills) {
			char *slot = memory + op->local / SLOT_BYTES * SLOT_BYTES;
			HOLDS(memcmp(slot, op->before, SLOT_BYTES) == 0, i);
			memcpy(slot, op->refill, SLOT_BYTES);
		}
		wrs[i] = (struct ibv_send_wr){
			.wr_id = i, .next = op->ends_list ? NULL : &wrs[i + 1], .sg_list = lists[i], .opcode = op->opcode,
			.num_sge = split(lists[i], memory + op->local, op->length, op->sges), .send_flags = op->flags,
			.imm_data = i, .wr.rdma = {theirs.addr + op->remote, theirs.rkey}};
		if (is_atomic(op))
			wrs[i].wr.atomic = (__typeof__(wrs[i].wr.atomic)){theirs.addr + op->remote, op->operand, ~op->operand, theirs.rkey};
		if (op->ends_list) {
			MUST(ibv_post_send(qp, &wrs[first], &bad) == 0);
			first = i + 1;
		}
	}
	if (!plan.responder_exits) {
		MUST(send(peer, &completed, sizeof(completed), MSG_NOSIGNAL) == sizeof(completed));
		return;
	}
	await(plan.last);
	HOLDS(plan.last < plan.count - 1 || memcmp(memory, plan.local, sizeof(plan.local)) == 0, plan.last);
}

// A buffer is used again at once. Its first SGE is too short for some messages.
static void post_buffer(uint64_t number)
{
	char *buffer = memset(memory + (SLOTS + number) * SLOT_BYTES, '.', SLOT_BYTES);
	unsigned first = below(4) ? SLOT_BYTES - 1 : below(200);
	struct ibv_sge list[] = {{(uintptr_t)buffer, first + 1, mr->lkey}, {(uintptr_t)buffer + first + 1, SLOT_BYTES - first - 1, mr->lkey}};
	struct ibv_recv_wr *bad;
	MUST(ibv_post_recv(qp, &(struct ibv_recv_wr){.wr_id = number, .sg_list = list, .num_sge = list[1].length ? 2 : 1}, &bad) == 0);
}

// Reports false if the requester has exited instead. What it saw complete must have arrived.
static bool receive(struct ibv_wc *wc, int index)
{
	for (bool gone = false; ibv_poll_cq(qp->recv_cq, 1, wc) == 0;) {
		if (gone) {
			HOLDS(index > completed, index);
			return false;
		}
		gone = !plan.responder_exits && recv(peer, &completed, sizeof(completed), MSG_DONTWAIT | MSG_PEEK) == sizeof(completed);
	}
	return true;
}

static void respond(void)
{
	uint64_t received = 0;
	for (int i = 0; i <= plan.last; i++) {
		const struct op *op = &plan.ops[i];
		struct ibv_wc wc;
		if (!takes_receive(op))
			continue;
		if (!receive(&wc, i))
			return;
		const char *buffer = memory + (SLOTS + received % RECEIVES) * SLOT_BYTES;
		unsigned placed = is_send(op) ? op->length : 0;
		HOLDS(wc.status == IBV_WC_SUCCESS && wc.wr_id == received % RECEIVES && wc.byte_len == op->length, i);
		HOLDS(wc.opcode == (is_send(op) ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM), i);
		HOLDS(op->opcode == IBV_WR_SEND ? wc.wc_flags == 0 : wc.wc_flags == IBV_WC_WITH_IMM && wc.imm_data == (unsigned)i, i);
		HOLDS(memcmp(buffer, op->message, placed) == 0 && buffer[placed] == '.', i);
		post_buffer(received++ % RECEIVES);
	}
	HOLDS(plan.last < plan.count - 1 || memcmp(memory, plan.remote, sizeof(plan.remote)) == 0, plan.last);
}

static void run_seed(bool responder)
{
	struct device d = open_device();
	memory = new_pages((SLOTS + RECEIVES) * SLOT_BYTES);
	make_plan(memory, responder);
	MUST(mr = ibv_reg_mr(d.pd, memory, (SLOTS + RECEIVES) * SLOT_BYTES, ALL_ACCESS));
	struct ibv_qp_init_attr init = {.send_cq = d.cq, .recv_cq = d.cq, .qp_type = IBV_QPT_RC, .cap = {DEPTH, RECEIVES, SGES, 2, INLINE}};
	MUST(qp = ibv_create_qp(d.pd, &init));
	struct end ours = {d.gid, qp->qp_num, mr->rkey, (uintptr_t)memory};
	exchange(&ours, &theirs, sizeof(ours));
	connect_qp(qp, theirs.gid, theirs.qpn, ALL_ACCESS);
	for (int i = 0; responder && i < RECEIVES; i++)
		post_buffer(i);
	exchange("", &(char){0}, 1);
	(responder ? respond : request)();
	// The responder stays for as long as the requester does, if it is the requester that exits.
	if (responder && !plan.responder_exits)
		MUST(recv(peer, &completed, sizeof(completed), MSG_WAITALL) == sizeof(completed));
}

static void meet_peer(const char *responder)
{
	struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(PORT)};
	int on = 1;
	peer = socket(AF_INET, SOCK_STREAM, 0);
	MUST(setsockopt(peer, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) == 0);
	if (responder)
		MUST(inet_pton(AF_INET, responder, &address.sin_addr) == 1 && connect(peer, (void *)&address, sizeof(address)) == 0);
	else
		MUST(bind(peer, (void *)&address, sizeof(address)) == 0 && listen(peer, 1) == 0 && (peer = accept(peer, NULL, NULL)) >= 0);
	MUST(setsockopt(peer, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) == 0);
}

int main(int argc, char **argv)
{
	MUST(argc == 3 || argc == 4);
	setlinebuf(stdout);
	meet_peer(argv[3]);
	unsigned first = atoi(argv[1]), seeds = atoi(argv[2]);
	for (seed = first; seed < first + seeds; seed++) {
		pid_t child = fork();
		if (child == 0) {
			alarm(60);
			run_seed(argc == 3);
			_exit(0);
		}
		await_child(child);
	}
	printf("ok %u seeds\n", seeds);
}
