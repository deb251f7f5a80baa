// usage: check-loading [dlsym|dlvsym LIBRARY]
//
// Uses what only the library offers, through a libibverbs that is loaded, or else linked in one way or another.
// The test has the second ibv_post_send fail with ENOMEM.

#include "check.h"

static void *library;
static bool by_version;

#ifdef LOADS
#define VERB(name) ((__typeof__(&(name)))(by_version ? dlvsym(library, #name, "IBVERBS_1.1") : dlsym(library, #name)))
#else
#define VERB(name) (name)
#endif

int main(int argc, char **argv)
{
	MUST(!dlsym(RTLD_DEFAULT, "ibv_open_device") || argc == 1); // the preload library must not pass for libibverbs
	if (argc == 3) {
		by_version = strcmp(argv[1], "dlvsym") == 0;
		MUST(library = dlopen(argv[2], RTLD_NOW | RTLD_LOCAL));
	}
	struct ibv_device **list = VERB(ibv_get_device_list)(NULL);
	struct ibv_context *context;
	MUST(list && list[0] && (context = VERB(ibv_open_device)(list[0])) && fcntl(context->async_fd, F_GETFD) >= 0);
	struct ibv_cq_ex *cq = ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){.cqe = 4, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP});
	struct ibv_pd *pd = VERB(ibv_alloc_pd)(context);
	MUST(cq && pd);

	char *pages = new_pages(2 * PAGE), *target = pages + PAGE;
	struct ibv_mr *mr = VERB(ibv_reg_mr)(pd, pages, PAGE, ALL_ACCESS);
	MUST(mr && VERB(ibv_rereg_mr)(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, target, PAGE, 0) == 0 && mr->addr == target);

	struct ibv_qp *qp = ibv_create_qp_ex(context, &(struct ibv_qp_init_attr_ex){
		.send_cq = ibv_cq_ex_to_cq(cq), .recv_cq = ibv_cq_ex_to_cq(cq), .qp_type = IBV_QPT_RC, .cap = {2, 1, 2, 1, 64}, .pd = pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE});
	union ibv_gid gid;
	MUST(qp && VERB(ibv_query_gid)(context, 1, GID_INDEX, &gid) == 0);
	connect_qp_by(VERB(ibv_modify_qp), qp, gid, qp->qp_num, ALL_ACCESS);

	struct ibv_qp_ex *builder = (struct ibv_qp_ex *)qp;
	ibv_wr_start(builder);
	builder->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_rdma_write(builder, mr->rkey, (uintptr_t)target);
	ibv_wr_set_inline_data_list(builder, 2, (struct ibv_data_buf[]){{"left-", 5}, {"right", 5}});
	MUST(ibv_wr_complete(builder) == 0);
	while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}) == ENOENT)
		continue;
	MUST(cq->status == IBV_WC_SUCCESS && ibv_wc_read_completion_ts(cq) > 0 && ibv_next_poll(cq) == ENOENT);
	ibv_end_poll(cq);
	MUST(strcmp(target, "left-right") == 0);
	MUST(post_empty(qp, IBV_WR_RDMA_WRITE, 0) == ENOMEM);
	puts("ok");
}
