// FLUSH, prefetch and the port's speed, which need a newer rdma-core than Debian 12's.
//
// The "target" and "initiator" checks are two processes. Each prints its ADDRESS and reads the
// other's from the file that $PEER names.

#include "check.h"

#include <arpa/inet.h>
#include <inttypes.h>

#define PATTERN UINT64_C(0x0123456789abcdef)

static void prefetch(void)
{
	enum { PAGES = 16 };
	struct device d = open_device();
	char *pages = new_pages(PAGES * PAGE);
	struct ibv_mr *mr = ibv_reg_mr(d.pd, pages, PAGES * PAGE, ALL_ACCESS | IBV_ACCESS_ON_DEMAND);
	struct ibv_mr *pinned = ibv_reg_mr(d.pd, &d, sizeof(d), 0);
	MUST(mr && pinned);
	struct ibv_sge sge = {(uintptr_t)pages + PAGE + 1, 2 * PAGE, mr->lkey};
	unsigned char present[PAGES];
	MUST(ibv_advise_mr(d.pd, IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, IBV_ADVISE_MR_FLAG_FLUSH, &sge, 1) == 0);
	MUST(mincore(pages, PAGES * PAGE, present) == 0 && !present[1]);
	MUST(ibv_advise_mr(d.pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH, &sge, 1) == 0);
	MUST(mincore(pages, PAGES * PAGE, present) == 0 && present[1] && present[2] && present[3]);
	sge.length = PAGES * PAGE;
	MUST(ibv_advise_mr(d.pd, IBV_ADVISE_MR_ADVICE_PREFETCH, 0, &sge, 1) == EFAULT);
	sge = (struct ibv_sge){(uintptr_t)&d, 1, pinned->lkey};
	MUST(ibv_advise_mr(d.pd, IBV_ADVISE_MR_ADVICE_PREFETCH, 0, &sge, 1) == EINVAL);
}

static void speed(void)
{
	struct device d = open_device();
	uint64_t hundreds_of_mbps;
	MUST(ibv_query_port_speed(d.context, 1, &hundreds_of_mbps) == 0 && hundreds_of_mbps == 100); // that of a veth
	MUST(ibv_query_port_speed(d.context, 2, &hundreds_of_mbps) == EINVAL);
}

struct end {
	struct device d;
	struct ibv_qp *qp;
	volatile uint64_t *word;
	uint64_t peer_addr;
	uint32_t peer_rkey;
};

static struct end meet(void)
{
	enum { ACCESS = ALL_ACCESS | IBV_ACCESS_FLUSH_GLOBAL };
	struct end e = {.d = open_device(), .word = (void *)new_pages(PAGE)};
	struct ibv_mr *mr = ibv_reg_mr(e.d.pd, (void *)e.word, PAGE, ACCESS);
	struct ibv_qp_init_attr_ex init = {
		.send_cq = e.d.cq, .recv_cq = e.d.cq, .qp_type = IBV_QPT_RC, .cap = {8, 8, 1, 1, 8}, .sq_sig_all = 1, .pd = e.d.pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_FLUSH | IBV_QP_EX_WITH_ATOMIC_WRITE,
	};
	MUST(mr && (e.qp = ibv_create_qp_ex(e.d.context, &init)));
	char gid[INET6_ADDRSTRLEN];
	printf("ADDRESS %s %u %" PRIuPTR " %u\n", inet_ntop(AF_INET6, &e.d.gid, gid, sizeof(gid)), e.qp->qp_num, (uintptr_t)e.word, mr->rkey);

	FILE *peer;
	while (!(peer = fopen(getenv("PEER"), "r")))
		usleep(10000);
	union ibv_gid peer_gid;
	uint32_t qpn;
	MUST(fscanf(peer, "%45s %u %" SCNu64 " %u", gid, &qpn, &e.peer_addr, &e.peer_rkey) == 4);
	MUST(inet_pton(AF_INET6, gid, &peer_gid) == 1);
	connect_qp(e.qp, peer_gid, qpn, ACCESS);
	return e;
}

static void target(void)
{
	struct end e = meet();
	post_receive(e.qp, 0);
	puts("ready");
	MUST(next_completion(e.d.cq).status == IBV_WC_SUCCESS && *e.word == PATTERN);
	// The refused FLUSH fails this QP.
	for (struct ibv_qp_attr attr = {0}; attr.qp_state != IBV_QPS_ERR; usleep(10000))
		MUST(ibv_query_qp(e.qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}) == 0);
}

static enum ibv_wc_status flush(struct end *e, uint8_t placement, uint8_t level)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e->qp);
	ibv_wr_start(qp);
	ibv_wr_flush(qp, e->peer_rkey, e->peer_addr, 64, placement, level);
	MUST(ibv_wr_complete(qp) == 0);
	struct ibv_wc wc = next_completion(e->d.cq);
	MUST(wc.status != IBV_WC_SUCCESS || wc.opcode == IBV_WC_FLUSH);
	return wc.status;
}

static void initiator(void)
{
	struct end e = meet();
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e.qp);
	ibv_wr_start(qp);
	ibv_wr_atomic_write(qp, e.peer_rkey, e.peer_addr, &(uint64_t){PATTERN});
	MUST(ibv_wr_complete(qp) == 0 && next_completion(e.d.cq).status == IBV_WC_SUCCESS);
	MUST(flush(&e, IBV_FLUSH_GLOBAL, IBV_FLUSH_RANGE) == IBV_WC_SUCCESS);
	MUST(flush(&e, IBV_FLUSH_GLOBAL, IBV_FLUSH_MR) == IBV_WC_SUCCESS);
	MUST(post_empty(e.qp, IBV_WR_SEND, 0) == 0 && next_completion(e.d.cq).status == IBV_WC_SUCCESS);
	enum ibv_wc_status refusal = flush(&e, IBV_FLUSH_PERSISTENT, IBV_FLUSH_RANGE);
	MUST(refusal == IBV_WC_REM_ACCESS_ERR || refusal == IBV_WC_REM_INV_REQ_ERR);
}

int main(int, char **argv)
{
	static const struct check checks[] = {{"prefetch", prefetch}, {"speed", speed}, {"target", target}, {"initiator", initiator}};
	return run_checks(argv + 1, checks, COUNT(checks));
}
