// usage: puppet SIZE OFFSET LENGTH
//
// A client with one QP and one region of SIZE bytes, of which LENGTH bytes at OFFSET map the file on
// descriptor 3. It prints its QP number, R_Key and address. Then it carries out one command for each
// line of its input, and prints a number: 0 or an errno, unless the command says otherwise.
//
// It is in C because a stalled copy can hold the process's memory map, which Go's runtime may need at any time.

#include "../../stock/testdata/check.h"

#include <arpa/inet.h>
#include <inttypes.h>

enum { MESSAGES = 4, MESSAGE = 16384, ORIGINAL = 'o', REUSED = 'r' };

static struct ibv_qp *qp;
static struct ibv_mr *mr;
static char *memory;
static size_t size, file_start, file_end;

static void fill_ordinary_pages(int value)
{
	memset(memory, value, file_start);
	memset(memory + file_end, value, size - file_end);
}

static long count_ordinary_bytes(int value)
{
	long n = 0;
	for (size_t i = 0; i < size; i++)
		n += (i < file_start || i >= file_end) && memory[i] == value;
	return n;
}

// Once a call has given the memory back, the program reuses it at once.
static int reuse_unless(int error)
{
	if (!error)
		fill_ordinary_pages(REUSED);
	return error;
}

static int move_to(enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = {.qp_state = state};
	return ibv_modify_qp(qp, &attr, IBV_QP_STATE);
}

// Takes every completion. They must be in order, and none may succeed after one has failed.
static void drain(void)
{
	bool failed = false;
	for (uint64_t id = 0; id < MESSAGES; id++) {
		struct ibv_wc wc = next_completion(qp->send_cq);
		MUST(wc.wr_id == id);
		MUST(!failed || wc.status == IBV_WC_WR_FLUSH_ERR);
		failed = wc.status != IBV_WC_SUCCESS;
	}
}

// Cuts the start of the region into messages, and posts a receive or a SEND for each.
static int post_messages(bool receive)
{
	int error = 0;
	for (uint64_t id = 0; id < MESSAGES && !error; id++) {
		struct ibv_sge sge = {(uintptr_t)memory + id * MESSAGE, MESSAGE, mr->lkey};
		struct ibv_recv_wr *bad_recv, recv = {.wr_id = id, .sg_list = &sge, .num_sge = 1};
		struct ibv_send_wr *bad_send, send = {
			.wr_id = id, .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
		error = receive ? ibv_post_recv(qp, &recv, &bad_recv) : ibv_post_send(qp, &send, &bad_send);
	}
	return error;
}

static long obey(const char *line)
{
	char address[64], value;
	uint32_t peer;
	if (sscanf(line, "connect %63s %" SCNu32, address, &peer) == 2) {
		union ibv_gid gid;
		MUST(inet_pton(AF_INET6, address, &gid) == 1);
		connect_qp(qp, gid, peer, ALL_ACCESS);
		return 0;
	}
	if (sscanf(line, "count %c", &value) == 1)
		return count_ordinary_bytes(value);
	if (!strcmp(line, "receive\n") || !strcmp(line, "send\n"))
		return post_messages(line[0] == 'r');
	if (!strcmp(line, "destroy\n"))
		return reuse_unless(ibv_destroy_qp(qp));
	if (!strcmp(line, "deregister\n"))
		return reuse_unless(ibv_dereg_mr(mr));
	if (!strcmp(line, "reset\n"))
		return reuse_unless(move_to(IBV_QPS_RESET));
	if (!strcmp(line, "flush\n")) {
		int error = move_to(IBV_QPS_ERR);
		if (!error)
			drain();
		return reuse_unless(error);
	}
	MUST(!strcmp(line, "modify\n"));
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RTS, .min_rnr_timer = 10};
	return ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_MIN_RNR_TIMER);
}

int main(int argc, char **argv)
{
	MUST(argc == 4);
	size = atol(argv[1]);
	file_start = atol(argv[2]);
	file_end = file_start + atol(argv[3]);
	memory = new_pages(size);
	MUST(mmap(memory + file_start, file_end - file_start, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, 3, 0) != MAP_FAILED);
	fill_ordinary_pages(ORIGINAL);

	struct device d = open_device();
	qp = new_qp(&d, d.cq, NULL);
	MUST(mr = ibv_reg_mr(d.pd, memory, size, ALL_ACCESS | IBV_ACCESS_ON_DEMAND)); // any other registration would itself block on the file
	setlinebuf(stdout);
	printf("%" PRIu32 " %" PRIu32 " %" PRIuPTR "\n", qp->qp_num, mr->rkey, (uintptr_t)memory);
	for (char line[128]; fgets(line, sizeof line, stdin);)
		printf("%ld\n", obey(line));
	return 0;
}
