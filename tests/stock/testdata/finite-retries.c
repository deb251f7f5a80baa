// Preloaded under a program on kernel rxe, which reads a retry count of 7 as "for ever".
// The specification, NICs and roced read it as seven.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	if (mask & IBV_QP_RETRY_CNT && attr->retry_cnt == 7)
		attr->retry_cnt = 6;
	__typeof__(&ibv_modify_qp) real = dlvsym(RTLD_NEXT, "ibv_modify_qp", "IBVERBS_1.1");
	return real(qp, attr, mask);
}
