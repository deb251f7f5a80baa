/*
 * rxe-peer: drive one verbs operation with known PSNs and payload.
 *
 * build: cc -O2 -o rxe-peer rxe-peer.c -libverbs
 * usage: rxe-peer [options] OP [SERVER]      (same options on both ends)
 *   OP: send send-imm send-inv write write-imm read fadd cswap
 *   -s BYTES (64)  -n COUNT (1)  -m PATH_MTU (1024)  -g GID_INDEX (1)
 *   -p FIRST_PSN (0x100)  -t TRAFFIC_CLASS  -u use UC  -e solicited event
 *   -f FAULT: rnr (receive posted 60 ms late), rnr-exceed (never, rnr_retry 2),
 *      rkey, bounds, short (receive buffer too small)
 *
 * Byte i of the sender's buffer is i % 251; of the target's, 255 - i % 251.
 * Immediate data is 0x11223344. The atomic word starts at 0x0102030405060708;
 * fadd adds 0x10; cswap swaps that start value for 0xa1a2a3a4a5a6a7a8.
 * QP numbers and keys are exchanged over TCP port 18600.
 */
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MUST(x) do { if (!(x)) { perror(#x); exit(2); } } while (0)
#define IS(a, b) (strcmp(a, b) == 0)
#define WORD 0x0102030405060708ULL

struct endpoint { union ibv_gid gid; uint64_t addr; uint32_t qpn, rkey; };

static int side_channel(const char *server)
{
	struct addrinfo *ai, hint = { .ai_socktype = SOCK_STREAM };
	int fd, on = 1;

	MUST(!getaddrinfo(server ? server : "::", "18600", &hint, &ai));
	for (int tries = 0; server; tries++, usleep(100000)) {
		MUST(tries < 200 && (fd = socket(ai->ai_family, SOCK_STREAM, 0)) >= 0);
		if (!connect(fd, ai->ai_addr, ai->ai_addrlen))
			return fd;
		close(fd);
	}
	MUST((fd = socket(AF_INET6, SOCK_STREAM, 0)) >= 0);
	setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
	MUST(!bind(fd, ai->ai_addr, ai->ai_addrlen) && !listen(fd, 1));
	MUST((fd = accept(fd, NULL, NULL)) >= 0);
	return fd;
}

static void swap(int fd, const void *out, void *in, ssize_t n)
{
	MUST(write(fd, out, n) == n && recv(fd, in, n, MSG_WAITALL) == n);
}

/* Print up to `want` completions, waiting at most `secs` for them. */
static void reap(struct ibv_cq *cq, int want, int secs)
{
	struct ibv_wc wc;

	for (time_t end = time(NULL) + secs; want;) {
		if (ibv_poll_cq(cq, 1, &wc) == 1) {
			want--;
			printf("wc: %s", ibv_wc_status_str(wc.status));
			if (!wc.status)
				printf(" opcode=%d len=%u flags=%#x", wc.opcode, wc.byte_len, wc.wc_flags);
			puts("");
		} else if (time(NULL) >= end) {
			break;
		} else {
			usleep(1000);
		}
	}
}

int main(int argc, char **argv)
{
	int size = 64, count = 1, mtu = 1024, gid = 1, psn = 0x100, tclass = 0, uc = 0, se = 0, c;
	const char *fault = "";

	while ((c = getopt(argc, argv, "s:n:m:g:p:t:f:ue")) != -1) {
		int v = optarg ? strtol(optarg, NULL, 0) : 0;

		switch (c) {
		case 's': size = v; break;
		case 'n': count = v; break;
		case 'm': mtu = v; break;
		case 'g': gid = v; break;
		case 'p': psn = v; break;
		case 't': tclass = v; break;
		case 'f': fault = optarg; break;
		case 'u': uc = 1; break;
		case 'e': se = IBV_SEND_SOLICITED; break;
		default: return 2;
		}
	}
	MUST(optind < argc);
	const char *op = argv[optind], *server = argv[optind + 1];
	static const struct { const char *name; int code; } ops[] = {
		{ "send", IBV_WR_SEND }, { "send-imm", IBV_WR_SEND_WITH_IMM },
		{ "send-inv", IBV_WR_SEND_WITH_INV }, { "write", IBV_WR_RDMA_WRITE },
		{ "write-imm", IBV_WR_RDMA_WRITE_WITH_IMM }, { "read", IBV_WR_RDMA_READ },
		{ "fadd", IBV_WR_ATOMIC_FETCH_AND_ADD }, { "cswap", IBV_WR_ATOMIC_CMP_AND_SWP },
	};
	int code = -1, atomic = IS(op, "fadd") || IS(op, "cswap");

	for (size_t i = 0; i < sizeof ops / sizeof *ops; i++)
		if (IS(op, ops[i].name))
			code = ops[i].code;
	MUST(code >= 0);
	if (atomic)
		size = 8;

	int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
		     IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
	struct ibv_device **devs = ibv_get_device_list(NULL);
	struct ibv_context *ctx;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	struct ibv_qp *qp;
	uint8_t *buf;

	MUST(devs && devs[0] && (ctx = ibv_open_device(devs[0])) && (pd = ibv_alloc_pd(ctx)));
	MUST(!posix_memalign((void **)&buf, 4096, size + 16));
	for (int i = 0; i < size + 16; i++)
		buf[i] = server ? i % 251 : 255 - i % 251;
	if (atomic)
		*(uint64_t *)buf = server ? 0 : WORD;
	MUST((cq = ibv_create_cq(ctx, 2 * count, NULL, NULL, 0)));
	MUST((mr = ibv_reg_mr(pd, buf, size + 16, access | IBV_ACCESS_MW_BIND)));
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = { count, count, 1, 1, 0 },
		.qp_type = uc ? IBV_QPT_UC : IBV_QPT_RC, .sq_sig_all = 1 };
	MUST((qp = ibv_create_qp(pd, &init)));

	struct endpoint me = { .addr = (uintptr_t)buf, .qpn = qp->qp_num, .rkey = mr->rkey }, peer;
	struct ibv_mw *mw = NULL;
	int fd = side_channel(server);
	char token = 0;

	if (!server && code == IBV_WR_SEND_WITH_INV) {
		MUST((mw = ibv_alloc_mw(pd, IBV_MW_TYPE_2)));
		me.rkey = ibv_inc_rkey(mw->rkey);
	}
	MUST(!ibv_query_gid(ctx, 1, gid, &me.gid));
	swap(fd, &me, &peer, sizeof me);
	struct ibv_qp_attr a = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = access,
		.path_mtu = __builtin_ctz(mtu) - 7, .dest_qp_num = peer.qpn, .rq_psn = psn, .sq_psn = psn,
		.max_dest_rd_atomic = 4, .max_rd_atomic = 4, .min_rnr_timer = 22, .timeout = 16,
		.retry_cnt = 7, .rnr_retry = IS(fault, "rnr-exceed") ? 2 : 7,
		.ah_attr = { .is_global = 1, .port_num = 1, .grh = { .dgid = peer.gid,
			.sgid_index = gid, .hop_limit = 64, .traffic_class = tclass } } };
	MUST(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	a.qp_state = IBV_QPS_RTR;
	MUST(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
		IBV_QP_RQ_PSN | (uc ? 0 : IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)));
	a.qp_state = IBV_QPS_RTS;
	MUST(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_SQ_PSN | (uc ? 0 : IBV_QP_TIMEOUT |
		IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC)));
	printf("qpn=%#x addr=%#" PRIx64 " rkey=%#x\n", me.qpn, me.addr, me.rkey);

	struct ibv_sge sge = { me.addr, size, mr->lkey };
	struct ibv_send_wr wr = { .sg_list = &sge, .num_sge = !!size, .opcode = code,
		.send_flags = se, .imm_data = htonl(0x11223344) }, *bad;

	if (server) {
		uint64_t addr = peer.addr + (IS(fault, "bounds") ? 17 : 0);
		uint32_t rkey = peer.rkey ^ (IS(fault, "rkey") ? 0x55 : 0);

		if (atomic) {
			wr.wr.atomic.remote_addr = addr;
			wr.wr.atomic.rkey = rkey;
			wr.wr.atomic.compare_add = IS(op, "fadd") ? 0x10 : WORD;
			wr.wr.atomic.swap = IS(op, "fadd") ? 0 : 0xa1a2a3a4a5a6a7a8ULL;
		} else {
			wr.wr.rdma.remote_addr = addr;
			wr.wr.rdma.rkey = rkey;
		}
		if (code == IBV_WR_SEND_WITH_INV)
			wr.invalidate_rkey = rkey;
		swap(fd, &token, &token, 1);
		for (int i = 0; i < count; i++)
			MUST(!ibv_post_send(qp, &wr, &bad));
		reap(cq, count, 6);
	} else {
		struct ibv_recv_wr rwr = { .sg_list = &sge, .num_sge = 1 }, *rbad;
		int late = !strncmp(fault, "rnr", 3);

		if (mw) {
			struct ibv_send_wr bind = { .opcode = IBV_WR_BIND_MW, .bind_mw = { mw, me.rkey,
				{ mr, me.addr, size, IBV_ACCESS_REMOTE_WRITE } } };
			MUST(!ibv_post_send(qp, &bind, &bad));
			reap(cq, 1, 2);
		}
		if (IS(fault, "short"))
			sge.length /= 2;
		if (late) {
			swap(fd, &token, &token, 1);
			usleep(60000);
		}
		for (int i = 0; i < count && !IS(fault, "rnr-exceed"); i++)
			MUST(!ibv_post_recv(qp, &rwr, &rbad));
		if (!late)
			swap(fd, &token, &token, 1);
	}
	swap(fd, &token, &token, 1);
	usleep(50000);
	reap(cq, count, 0);
	MUST(!ibv_query_qp(qp, &a, IBV_QP_STATE, &init));
	printf("state=%s", a.qp_state == IBV_QPS_RTS ? "RTS" : a.qp_state == IBV_QPS_ERR ? "ERR" : "other");
	if (atomic)
		printf(" word=%#018" PRIx64, *(uint64_t *)buf);
	puts("");
	return 0;
}
