// With no arguments, prints its QP number, and then the flow labels of two datagrams.
// With an IPv6 address and that number, sends those: one with a label and one without.
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

enum { QKEY = 7, GLOBAL_GID = 2 };

static int await(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	while (ibv_poll_cq(cq, 1, &wc) == 0)
		continue;
	return wc.status;
}

int main(int argc, char **argv)
{
	static struct ibv_grh headers[2];
	struct ibv_pd *pd = ibv_alloc_pd(ibv_open_device(ibv_get_device_list(NULL)[0]));
	struct ibv_cq *cq = ibv_create_cq(pd->context, 4, NULL, NULL, 0);
	struct ibv_mr *mr = ibv_reg_mr(pd, headers, sizeof(headers), IBV_ACCESS_LOCAL_WRITE);
	struct ibv_qp *qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){.send_cq = cq, .recv_cq = cq, .cap = {2, 2, 1, 1, 0}, .qp_type = IBV_QPT_UD, .sq_sig_all = 1});
	int failed = ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY}, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
	failed |= ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTR}, IBV_QP_STATE);
	failed |= ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTS}, IBV_QP_STATE | IBV_QP_SQ_PSN);
	for (int i = 0; i < 2 && argc == 3; i++) {
		struct ibv_ah_attr to = {.is_global = 1, .port_num = 1, .grh = {.flow_label = i ? 0 : 0xabcde, .sgid_index = GLOBAL_GID, .hop_limit = 9}};
		inet_pton(AF_INET6, argv[1], &to.grh.dgid);
		struct ibv_send_wr *bad, wr = {.opcode = IBV_WR_SEND, .wr.ud = {ibv_create_ah(pd, &to), atoi(argv[2]), QKEY}};
		failed = failed || ibv_post_send(qp, &wr, &bad) || await(cq);
	}
	if (argc == 3)
		return failed;
	for (int i = 0; i < 2; i++) {
		struct ibv_recv_wr *bad, wr = {.sg_list = &(struct ibv_sge){(uintptr_t)&headers[i], sizeof(headers[i]), mr->lkey}, .num_sge = 1};
		failed |= ibv_post_recv(qp, &wr, &bad);
	}
	printf("%d\n", qp->qp_num);
	fflush(stdout);
	failed = failed || await(cq) || await(cq);
	fprintf(stderr, "labels %x %x\n", ntohl(headers[0].version_tclass_flow) & 0xfffff, ntohl(headers[1].version_tclass_flow) & 0xfffff);
	return failed;
}
