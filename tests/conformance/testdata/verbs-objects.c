// The errno of each verb for an unknown handle, an object in use, and a bad argument.

#include "verbs-rig.h"

#include <arpa/inet.h>

enum { GARBLE = 0x10000000 };

// Gives the result of a call while an object's handle is one that nothing has.
#define GARBLED(object, call) \
	({ \
		(object)->handle ^= GARBLE; \
		int result_ = (call); \
		(object)->handle ^= GARBLE; \
		result_; \
	})

static const union ibv_gid group = {.raw = {[10] = 0xff, 0xff, 239, 1, 2, 3}};

static struct ibv_srq *new_srq(struct ibv_pd *pd, uint32_t max_wr, uint32_t max_sge, uint32_t limit)
{
	return ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {max_wr, max_sge, limit}});
}

CASE(destroying_an_unknown_handle)
{
	struct rig r = new_rig();
	struct ibv_ah_attr address = own_address(&r.d);
	struct ibv_pd *pd = ibv_alloc_pd(r.d.context);
	struct ibv_mw *mw = ibv_alloc_mw(r.d.pd, IBV_MW_TYPE_1);
	struct ibv_srq *srq = new_srq(r.d.pd, 4, 1, 0);
	struct ibv_ah *ah = ibv_create_ah(r.d.pd, &address);
	MUST(pd && mw && srq && ah);
	EQUAL(GARBLED(pd, ibv_dealloc_pd(pd)), ENOENT);
	EQUAL(GARBLED(r.local_mr, ibv_dereg_mr(r.local_mr)), ENOENT);
	EQUAL(GARBLED(mw, ibv_dealloc_mw(mw)), ENOENT);
	EQUAL(GARBLED(r.d.cq, ibv_destroy_cq(r.d.cq)), ENOENT);
	EQUAL(GARBLED(srq, ibv_destroy_srq(srq)), ENOENT);
	EQUAL(GARBLED(ah, ibv_destroy_ah(ah)), ENOENT);
	EQUAL(GARBLED(r.requester, ibv_destroy_qp(r.requester)), ENOENT);
	MUST(!ibv_dealloc_pd(pd) && !ibv_dereg_mr(r.local_mr) && !ibv_dealloc_mw(mw) && !ibv_destroy_cq(r.d.cq));
	MUST(!ibv_destroy_srq(srq) && !ibv_destroy_ah(ah) && !ibv_destroy_qp(r.requester));
}

CASE(using_an_unknown_handle)
{
	struct rig r = new_rig();
	struct ibv_pd *pd = r.d.pd;
	struct ibv_ah_attr address = own_address(&r.d);
	struct ibv_qp *qp = ready_datagram_qp(&r.d);
	struct ibv_qp_init_attr init = qp_init(r.d.cq, IBV_QPT_RC), queried;
	MUST(init.srq = new_srq(pd, 4, 1, 0));
	EQUAL(GARBLED(pd, REFUSAL_OF(ibv_reg_mr(pd, r.local, PAGE, 0))), ENOENT);
	EQUAL(GARBLED(pd, REFUSAL_OF(ibv_alloc_mw(pd, IBV_MW_TYPE_1))), ENOENT);
	EQUAL(GARBLED(pd, REFUSAL_OF(ibv_create_ah(pd, &address))), ENOENT);
	EQUAL(GARBLED(pd, REFUSAL_OF(new_srq(pd, 4, 1, 0))), ENOENT);
	EQUAL(GARBLED(pd, REFUSAL_OF(ibv_create_qp(pd, &init))), ENOENT);
	EQUAL(GARBLED(r.d.cq, REFUSAL_OF(ibv_create_qp(pd, &init))), ENOENT);
	EQUAL(GARBLED(init.srq, REFUSAL_OF(ibv_create_qp(pd, &init))), ENOENT);
	EQUAL(GARBLED(r.d.cq, ibv_resize_cq(r.d.cq, 10)), ENOENT);
	EQUAL(GARBLED(r.d.cq, ibv_req_notify_cq(r.d.cq, 0)), ENOENT);
	EQUAL(GARBLED(init.srq, ibv_query_srq(init.srq, &(struct ibv_srq_attr){0})), ENOENT);
	EQUAL(GARBLED(init.srq, ibv_modify_srq(init.srq, &(struct ibv_srq_attr){0}, IBV_SRQ_LIMIT)), ENOENT);
	EQUAL(GARBLED(qp, ibv_query_qp(qp, &(struct ibv_qp_attr){0}, IBV_QP_STATE, &queried)), ENOENT);
	EQUAL(GARBLED(qp, move_to(qp, IBV_QPS_ERR)), ENOENT);
	EQUAL(GARBLED(qp, ibv_attach_mcast(qp, &group, 0)), ENOENT);
	EQUAL(GARBLED(qp, ibv_detach_mcast(qp, &group, 0)), ENOENT);
	EQUAL(GARBLED(r.requester, post_empty(r.requester, IBV_WR_RDMA_WRITE, 0)), ENOENT);
}

CASE(channel_that_is_none)
{
	struct device d = open_device();
	struct ibv_comp_channel channel = {.context = d.context, .fd = open("/dev/null", O_RDONLY)};
	EQUAL(REFUSAL_OF(ibv_create_cq(d.context, 1, NULL, &channel, 0)), EBADF);
}

CASE(objects_in_use)
{
	struct rig r = new_rig();
	struct ibv_ah_attr address = own_address(&r.d);
	struct ibv_pd *pd = ibv_alloc_pd(r.d.context);
	struct ibv_mr *mr = ibv_reg_mr(pd, r.local, PAGE, 0);
	MUST(mr && ibv_dealloc_pd(pd) == EBUSY && ibv_dereg_mr(mr) == 0);
	struct ibv_mw *mw = ibv_alloc_mw(pd, IBV_MW_TYPE_2);
	MUST(mw && ibv_dealloc_pd(pd) == EBUSY && ibv_dealloc_mw(mw) == 0);
	struct ibv_ah *ah = ibv_create_ah(pd, &address);
	MUST(ah && ibv_dealloc_pd(pd) == EBUSY && ibv_destroy_ah(ah) == 0);
	struct ibv_qp_init_attr init = qp_init(r.d.cq, IBV_QPT_UD);
	MUST((init.srq = new_srq(pd, 4, 1, 0)) && ibv_dealloc_pd(pd) == EBUSY);

	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	MUST(qp && ibv_attach_mcast(qp, &group, 0) == 0);
	EQUAL(ibv_destroy_qp(qp), EBUSY);
	EQUAL(ibv_destroy_srq(init.srq), EBUSY);
	EQUAL(ibv_destroy_cq(r.d.cq), EBUSY);
	EQUAL(ibv_destroy_comp_channel(r.d.channel), EBUSY);
	MUST(!ibv_detach_mcast(qp, &group, 0) && !ibv_destroy_qp(qp) && !ibv_destroy_srq(init.srq) && !ibv_dealloc_pd(pd));
}

CASE(region_under_a_window)
{
	struct rig r = new_rig();
	struct ibv_mw *mw = bound_window(&r);
	DIFFERS(ibv_dereg_mr(r.remote_mr), EBUSY, EINVAL, "rxe gives EINVAL for a region under a window, and not EBUSY as for other objects in use");
	MUST(ibv_dealloc_mw(mw) == 0 && ibv_dereg_mr(r.remote_mr) == 0);
}

CASE(bad_registrations)
{
	struct device d = open_device();
	char *pages = new_pages(2 * PAGE);
	MUST(mprotect(pages, PAGE, PROT_READ) == 0 && munmap(pages + PAGE, PAGE) == 0);
	EQUAL(REFUSAL_OF(ibv_reg_mr(d.pd, pages, PAGE, IBV_ACCESS_REMOTE_READ)), 0);
	EQUAL(REFUSAL_OF(ibv_reg_mr(d.pd, pages, PAGE, IBV_ACCESS_REMOTE_WRITE)), EINVAL);
	EQUAL(REFUSAL_OF(ibv_reg_mr(d.pd, pages, PAGE, IBV_ACCESS_REMOTE_ATOMIC)), EINVAL);
	EQUAL(REFUSAL_OF(ibv_reg_mr(d.pd, pages, PAGE, 1 << 15)), EINVAL);
	EQUAL(REFUSAL_OF(ibv_reg_mr(d.pd, pages, PAGE, IBV_ACCESS_LOCAL_WRITE)), EFAULT);
	EQUAL(REFUSAL_OF(ibv_reg_mr(d.pd, pages, PAGE, IBV_ACCESS_MW_BIND)), EFAULT);
	EQUAL(REFUSAL_OF(ibv_reg_mr(d.pd, pages, PAGE + 1, 0)), EFAULT);
	EQUAL(REFUSAL_OF(ibv_reg_mr(d.pd, NULL, PAGE, 0)), EFAULT);
	EQUAL(REFUSAL_OF(ibv_reg_mr(d.pd, pages, 0, 0)), EINVAL);
	EQUAL(REFUSAL_OF(ibv_reg_mr(d.pd, pages + 1, 0, 0)), 0);
	EQUAL(REFUSAL_OF(ibv_reg_mr(d.pd, pages, SIZE_MAX, 0)), EINVAL);
	DIFFERS(REFUSAL_OF(ibv_reg_mr_iova(d.pd, pages, PAGE, 1, 0)), 0, EINVAL,
		"roced takes an IOVA with another page offset than its address, which --check reports");
	EQUAL(REFUSAL_OF(ibv_alloc_mw(d.pd, 3)), EINVAL);
}

CASE(bad_sizes)
{
	struct device d = open_device();
	struct ibv_device_attr most;
	MUST(ibv_query_device(d.context, &most) == 0);
	int bad_depths[] = {-1, 0, most.max_cqe + 1};
	for (size_t i = 0; i < COUNT(bad_depths); i++) {
		EQUAL(REFUSAL_OF(ibv_create_cq(d.context, bad_depths[i], NULL, NULL, 0)), EINVAL);
		EQUAL(ibv_resize_cq(d.cq, bad_depths[i]), EINVAL);
	}
	EQUAL(REFUSAL_OF(ibv_create_cq(d.context, 1, NULL, NULL, d.context->num_comp_vectors - 1)), 0);
	EQUAL(REFUSAL_OF(ibv_create_cq(d.context, 1, NULL, NULL, d.context->num_comp_vectors)), EINVAL);
	EQUAL(REFUSAL_OF(ibv_create_cq(d.context, 1, NULL, NULL, -1)), EINVAL);

	struct ibv_qp_cap bad_caps[] = {{.max_send_wr = most.max_qp_wr + 1}, {.max_recv_wr = most.max_qp_wr + 1},
					{.max_send_sge = most.max_sge + 1}, {.max_recv_sge = most.max_sge + 1}, {.max_inline_data = 1 << 20}};
	for (size_t i = 0; i < COUNT(bad_caps); i++) {
		struct ibv_qp_init_attr init = qp_init(d.cq, IBV_QPT_RC);
		init.cap = bad_caps[i];
		EQUAL(REFUSAL_OF(ibv_create_qp(d.pd, &init)), EINVAL);
	}
	EQUAL(REFUSAL_OF(new_srq(d.pd, 0, 1, 0)), EINVAL);
	EQUAL(REFUSAL_OF(new_srq(d.pd, most.max_srq_wr + 1, 1, 0)), EINVAL);
	EQUAL(REFUSAL_OF(new_srq(d.pd, 1, most.max_srq_sge + 1, 0)), EINVAL);
	EQUAL(REFUSAL_OF(new_srq(d.pd, 1, 1, 0xdeadbeef)), 0); // the limit is irrelevant at creation
	struct ibv_srq *srq = new_srq(d.pd, 7, 1, 0);
	EQUAL(ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = 8}, IBV_SRQ_LIMIT), EINVAL);
	EQUAL(ibv_modify_srq(srq, &(struct ibv_srq_attr){.max_wr = 0}, IBV_SRQ_MAX_WR), EINVAL);
	EQUAL(ibv_modify_srq(srq, &(struct ibv_srq_attr){.max_wr = most.max_srq_wr + 1}, IBV_SRQ_MAX_WR), EINVAL);
}

CASE(qp_types)
{
	struct device d = open_device();
	int types[] = {0, 1, 5, 77, IBV_QPT_RAW_PACKET}, errors[] = {EINVAL, EINVAL, EINVAL, EINVAL, EOPNOTSUPP};
	for (size_t i = 0; i < COUNT(types); i++) {
		struct ibv_qp_init_attr init = qp_init(d.cq, types[i]);
		EQUAL(REFUSAL_OF(ibv_create_qp(d.pd, &init)), errors[i]);
	}
}

static int refusal_of_address(struct device *d, struct ibv_ah_attr address)
{
	return REFUSAL_OF(ibv_create_ah(d->pd, &address));
}

static int refusal_of_ipv4(struct device *d, const char *destination)
{
	struct ibv_ah_attr address = own_address(d);
	MUST(inet_pton(AF_INET, destination, address.grh.dgid.raw + 12) == 1);
	return refusal_of_address(d, address);
}

CASE(bad_addresses)
{
	struct device d = open_device();
	struct ibv_ah_attr good = own_address(&d), a = good;
	a.port_num = 2;
	EQUAL(refusal_of_address(&d, a), EINVAL);
	a = good, a.is_global = 0;
	EQUAL(refusal_of_address(&d, a), EINVAL);
	a = good, a.grh.sgid_index = 200;
	EQUAL(refusal_of_address(&d, a), ENODATA);
	DIFFERS(refusal_of_ipv4(&d, UNROUTED_IPV4), ENETUNREACH, ETIMEDOUT, "the kernel looks on the link for a GID to which it has no route");
	EQUAL(refusal_of_ipv4(&d, ABSENT_IPV4), ETIMEDOUT);
	EQUAL(ibv_query_port(d.context, 0, &(struct ibv_port_attr){0}), EINVAL);
	EQUAL(ibv_query_port(d.context, 2, &(struct ibv_port_attr){0}), EINVAL);
}

CASE(bad_attachments)
{
	struct rig r = new_rig();
	struct ibv_qp *qp = ready_datagram_qp(&r.d);
	EQUAL(ibv_attach_mcast(r.requester, &group, 0), EINVAL);
	EQUAL(ibv_attach_mcast(qp, &r.d.gid, 0), EINVAL);
	EQUAL(ibv_detach_mcast(qp, &group, 0), EINVAL);
	MUST(!ibv_attach_mcast(qp, &group, 0) && !ibv_attach_mcast(qp, &group, 0) && !ibv_detach_mcast(qp, &group, 0));
	EQUAL(ibv_detach_mcast(qp, &group, 0), EINVAL);
}
