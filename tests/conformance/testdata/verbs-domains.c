// Thread and parent domains, the finer points of a CQ, and privileged Q_Keys.

#include "verbs-rig.h"

#include <linux/capability.h>
#include <sys/param.h>
#include <sys/syscall.h>
#include <time.h>

static bool has_domains(struct device *d, struct ibv_td **td)
{
	return DIFFERS(REFUSAL_OF(*td = ibv_alloc_td(d->context, &(struct ibv_td_init_attr){0})), 0, EOPNOTSUPP, "rxe has no thread domains");
}

static struct ibv_cq *cq_in(struct device *d, struct ibv_pd *parent)
{
	struct ibv_cq_init_attr_ex init = {.cqe = 16, .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD, .parent_domain = parent};
	return ibv_cq_ex_to_cq(ibv_create_cq_ex(d->context, &init));
}

CASE(parent_domain_stands_for_its_pd)
{
	struct rig r = new_rig();
	struct ibv_td *td;
	if (!has_domains(&r.d, &td))
		return;
	struct device d = r.d;
	MUST(d.pd = ibv_alloc_parent_domain(d.context, &(struct ibv_parent_domain_init_attr){.pd = r.d.pd, .td = td}));
	struct ibv_cq *cq = cq_in(&d, d.pd);
	struct pair p = new_pair(&d, cq);
	struct ibv_mr *mr = ibv_reg_mr(d.pd, r.remote, PAGE, ALL_ACCESS);
	*r.local = 7;
	MUST(transfer(p.a, IBV_WR_RDMA_WRITE, r.local, r.local_mr->lkey, r.remote, r.remote_mr->rkey, 8) == IBV_WC_SUCCESS && r.remote[0] == 7);
	MUST(transfer(r.requester, IBV_WR_RDMA_WRITE, r.local, r.local_mr->lkey, r.remote + 1, mr->rkey, 8) == IBV_WC_SUCCESS && r.remote[1] == 7);

	MUST(ibv_dealloc_td(td) == EBUSY && ibv_dealloc_pd(d.pd) == EBUSY);
	destroy_pair(p);
	MUST(ibv_dereg_mr(mr) == 0 && ibv_dealloc_pd(d.pd) == EBUSY);
	MUST(ibv_destroy_cq(cq) == 0 && ibv_dealloc_pd(d.pd) == 0 && ibv_dealloc_td(td) == 0);

	struct ibv_pd *pd = ibv_alloc_pd(d.context), *parent = ibv_alloc_parent_domain(d.context, &(struct ibv_parent_domain_init_attr){.pd = pd});
	MUST(ibv_dealloc_pd(pd) == EBUSY && ibv_dealloc_pd(parent) == 0 && ibv_dealloc_pd(pd) == 0);
	EQUAL(REFUSAL_OF(ibv_alloc_parent_domain(d.context, &(struct ibv_parent_domain_init_attr){0})), EINVAL);
	EQUAL(REFUSAL_OF(ibv_alloc_parent_domain(d.context, &(struct ibv_parent_domain_init_attr){.pd = r.d.pd, .comp_mask = 1 << 9})), EINVAL);
	EQUAL(REFUSAL_OF(ibv_alloc_td(d.context, &(struct ibv_td_init_attr){.comp_mask = 1})), EINVAL);
}

struct pool {
	struct ibv_pd *parent;
	int held;
	enum { GIVES, FAILS, DECLINES } mood;
};

static void *pool_alloc(struct ibv_pd *pd, void *pd_context, size_t size, size_t alignment, uint64_t type)
{
	struct pool *pool = pd_context;
	MUST(pd == pool->parent && size > 0);
	if (pool->mood != GIVES)
		return pool->mood == FAILS ? NULL : IBV_ALLOCATOR_USE_DEFAULT;
	uint64_t *buffer = aligned_alloc(alignment, size + alignment);
	buffer[0] = type;
	pool->held++;
	return memset((char *)buffer + alignment, 0, size);
}

static void pool_free(struct ibv_pd *pd, void *pd_context, void *ptr, uint64_t type)
{
	struct pool *pool = pd_context;
	uint64_t *buffer = (void *)((char *)ptr - getpagesize());
	MUST(pd == pool->parent && buffer[0] == type);
	free(buffer);
	pool->held--;
}

CASE(queues_call_the_allocator)
{
	struct device d = open_device();
	struct ibv_td *td;
	if (!has_domains(&d, &td))
		return;
	struct pool pool = {0};
	struct ibv_parent_domain_init_attr init = {.pd = d.pd, .alloc = pool_alloc, .free = pool_free, .pd_context = &pool,
						   .comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT};
	MUST(pool.parent = ibv_alloc_parent_domain(d.context, &init));
	for (pool.mood = GIVES; pool.mood <= DECLINES; pool.mood++) {
		struct ibv_qp_init_attr qp_attr = qp_init(d.cq, IBV_QPT_RC);
		struct ibv_qp *qp;
		struct ibv_srq *srq;
		struct ibv_cq *cq;
		int want = pool.mood == FAILS ? ENOMEM : 0;
		EQUAL(REFUSAL_OF(qp = ibv_create_qp(pool.parent, &qp_attr)), want);
		EQUAL(REFUSAL_OF(srq = ibv_create_srq(pool.parent, &(struct ibv_srq_init_attr){.attr = {8, 1}})), want);
		EQUAL(REFUSAL_OF(cq = cq_in(&d, pool.parent)), want);
		EQUAL(pool.held, pool.mood == GIVES ? 3 : 0);
		MUST(want || (ibv_destroy_qp(qp) == 0 && ibv_destroy_srq(srq) == 0 && ibv_destroy_cq(cq) == 0));
		EQUAL(pool.held, 0);
	}
	MUST(ibv_dealloc_pd(pool.parent) == 0 && ibv_dealloc_td(td) == 0);
	close_device(&d);
}

static int moderate(struct ibv_cq *cq, uint16_t count, uint16_t period)
{
	return ibv_modify_cq(cq, &(struct ibv_modify_cq_attr){IBV_CQ_ATTR_MODERATE, {count, period}});
}

static long microseconds(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

CASE(moderation_delays_an_event)
{
	struct device d = open_device();
	struct ibv_device_attr_ex attr;
	MUST(ibv_query_device_ex(d.context, NULL, &attr) == 0);
	if (!DIFFERS(moderate(d.cq, 8, attr.cq_mod_caps.max_cq_period), 0, EOPNOTSUPP, "rxe has no CQ moderation"))
		return;
	EQUAL(moderate(d.cq, 8, attr.cq_mod_caps.max_cq_period + 1), EINVAL);
	EQUAL(ibv_modify_cq(d.cq, &(struct ibv_modify_cq_attr){.attr_mask = 2}), EINVAL);
	struct pair p = new_pair(&d, d.cq);
	long longest = 0;
	for (int i = 0; i < 10; i++) {
		struct ibv_cq *fired;
		void *context;
		long start = microseconds();
		MUST(ibv_req_notify_cq(d.cq, 0) == 0 && post_empty(p.a, IBV_WR_RDMA_WRITE, i) == 0);
		MUST(ibv_get_cq_event(d.channel, &fired, &context) == 0);
		longest = MAX(longest, microseconds() - start);
		next_success(d.cq, i);
	}
	// The period counts from the start of a worker's step, which can come before a post.
	MUST(longest > attr.cq_mod_caps.max_cq_period / 2);
}

CASE(cq_can_ignore_its_overrun)
{
	struct device d = open_device();
	struct ibv_cq_init_attr_ex init = {.cqe = 1, .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS, .flags = IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN};
	struct ibv_cq *cq = ibv_cq_ex_to_cq(ibv_create_cq_ex(d.context, &init));
	if (!DIFFERS(REFUSAL_OF(cq), 0, EOPNOTSUPP, "rxe cannot ignore a CQ's overrun"))
		return;
	struct pair p = connect_pair(&d, new_qp(&d, d.cq, NULL), new_qp(&d, cq, NULL));
	uint64_t *words = (void *)new_pages(PAGE);
	struct ibv_mr *mr = ibv_reg_mr(d.pd, words, PAGE, ALL_ACCESS);
	for (int i = 1; i < cq->cqe + 9; i++) {
		words[0] = i;
		receive_into(p.b, i, &words[i], 8, mr->lkey);
		EQUAL(transfer(p.a, IBV_WR_SEND, words, mr->lkey, NULL, 0, 8), IBV_WC_SUCCESS);
		EQUAL(words[i], i);
	}
	MUST(state_of(p.b) == IBV_QPS_RTS && !readable(d.context->async_fd, 0));
}

CASE(privileged_qkey_needs_cap_net_raw)
{
	struct device d = open_device();
	struct ibv_qp *qp = ready_datagram_qp(&d);
	EQUAL(ibv_modify_qp(qp, &(struct ibv_qp_attr){.qkey = 0x80001234}, IBV_QP_QKEY), 0);
	DIFFERS(ibv_modify_qp(qp, &(struct ibv_qp_attr){.qkey = 0x80010000}, IBV_QP_QKEY), EPERM, 0, "Linux gives out the Q_Key of QP 1");

	struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
	struct __user_cap_data_struct caps[_LINUX_CAPABILITY_U32S_3];
	MUST(syscall(SYS_capget, &header, caps) == 0);
	caps[0].effective &= ~CAP_TO_MASK(CAP_NET_RAW);
	MUST(syscall(SYS_capset, &header, caps) == 0);
	EQUAL(ibv_modify_qp(qp, &(struct ibv_qp_attr){.qkey = 0x80001235}, IBV_QP_QKEY), EPERM);
}
