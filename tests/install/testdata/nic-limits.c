// Tries a device's limits and features, and prints what it finds. With an argument, it counts on that many inline bytes instead.
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;

static struct ibv_qp *make_qp(enum ibv_qp_type type, struct ibv_qp_cap cap)
{
	return ibv_create_qp(pd, &(struct ibv_qp_init_attr){.send_cq = cq, .recv_cq = cq, .cap = cap, .qp_type = type});
}

// Connects a QP to itself.
static bool connect_qp(struct ibv_qp *qp, int reads)
{
	struct ibv_qp_attr a = {.qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num,
				.max_dest_rd_atomic = reads, .max_rd_atomic = 1, .ah_attr = {.is_global = 1, .port_num = 1, .grh.sgid_index = 1}};
	ibv_query_gid(context, 1, 1, &a.ah_attr.grh.dgid);
	errno = ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
	a.qp_state = IBV_QPS_RTR;
	errno = errno ?: ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
	a.qp_state = IBV_QPS_RTS;
	errno = errno ?: ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
	return errno == 0;
}

static bool post(enum ibv_wr_opcode opcode, unsigned inline_bytes)
{
	static char data[512];
	struct ibv_qp *qp = make_qp(IBV_QPT_RC, (struct ibv_qp_cap){1, 1, 4, 1, inline_bytes});
	struct ibv_sge sge = {(uintptr_t)data, inline_bytes ?: 8, 0};
	struct ibv_send_wr *bad, wr = {.sg_list = &sge, .num_sge = 1, .opcode = opcode, .send_flags = inline_bytes ? IBV_SEND_INLINE : 0};
	if (!qp || !connect_qp(qp, 1))
		exit(2);
	errno = ibv_post_send(qp, &wr, &bad);
	return errno == 0;
}

static bool try_requests(int n) { return make_qp(IBV_QPT_RC, (struct ibv_qp_cap){n, 1, 1, 1, 0}); }
static bool try_sges(int n) { return make_qp(IBV_QPT_RC, (struct ibv_qp_cap){1, 1, n, 1, 0}); }
static bool try_reads(int n) { return connect_qp(make_qp(IBV_QPT_RC, (struct ibv_qp_cap){1, 1, 1, 1, 0}), n); }
static bool try_srq(int n) { return ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {n, 1, 0}}); }

static void limit(const char *name, int reported, bool (*try)(int))
{
	bool exact = try(reported) && !try(reported + 1) && errno == EINVAL;
	printf("%s=%d%s ", name, reported, exact || reported == 0 ? "" : "(not enforced)");
}

static void feature(const char *name, bool works, int refusal)
{
	if (!works)
		printf("no-%s%s ", name, errno == refusal ? "" : strerror(errno));
}

int main(int argc, char **argv)
{
	struct ibv_device_attr a;
	context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	pd = ibv_alloc_pd(context);
	cq = ibv_create_cq(context, 16, NULL, NULL, 0);
	if (argc > 1)
		return post(IBV_WR_SEND, atoi(argv[1])) ? 0 : (perror("ibv_post_send"), 1);

	ibv_query_device(context, &a);
	limit("requests", a.max_qp_wr, try_requests);
	limit("sges", a.max_sge, try_sges);
	limit("reads", a.max_qp_rd_atom, try_reads);
	limit("srq", a.max_srq_wr, try_srq);
	feature("inline-102", make_qp(IBV_QPT_RC, (struct ibv_qp_cap){1, 1, 1, 1, 102}), EINVAL);
	feature("uc", make_qp(IBV_QPT_UC, (struct ibv_qp_cap){1, 1, 1, 1, 0}), EOPNOTSUPP);
	feature("ud", make_qp(IBV_QPT_UD, (struct ibv_qp_cap){1, 1, 1, 1, 0}), EOPNOTSUPP);
	feature("srq", try_srq(1), EOPNOTSUPP);
	feature("windows", ibv_alloc_mw(pd, IBV_MW_TYPE_1), a.max_mw == 0 ? EOPNOTSUPP : 0);
	feature("atomics", post(IBV_WR_ATOMIC_FETCH_AND_ADD, 0), a.atomic_cap == IBV_ATOMIC_NONE ? EINVAL : 0);
	feature("odp", ibv_reg_mr(pd, &a, sizeof(a), IBV_ACCESS_ON_DEMAND), EOPNOTSUPP);
	errno = ibv_resize_cq(cq, 64);
	feature("cq-resize", errno == 0, EOPNOTSUPP);
	feature("td", ibv_alloc_td(pd->context, &(struct ibv_td_init_attr){0}), EOPNOTSUPP);
	feature("dm", ibv_alloc_dm(pd->context, &(struct ibv_alloc_dm_attr){.length = 64}), EOPNOTSUPP);
	feature("dmabuf", ibv_reg_dmabuf_mr(pd, 0, 0, 0, -1, 0) || errno == EBADF, EOPNOTSUPP);
	puts("end");
}
