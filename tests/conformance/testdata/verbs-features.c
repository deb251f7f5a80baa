// What NICs have and kernel rxe lacks: registering a region anew, and the times of completions.

#include "verbs-rig.h"

#include <time.h>

static bool has_rereg(struct rig *r)
{
	return DIFFERS(ibv_rereg_mr(r->local_mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, ALL_ACCESS), 0, IBV_REREG_MR_ERR_CMD,
		       "the rxe provider has no ibv_rereg_mr");
}

static enum ibv_wc_status write_word(struct rig *r, void *from, void *to)
{
	return transfer(r->requester, IBV_WR_RDMA_WRITE, from, r->local_mr->lkey, to, r->remote_mr->rkey, 8);
}

CASE(rereg_moves_a_region)
{
	struct rig r = new_rig();
	if (!has_rereg(&r))
		return;
	uint64_t *from = (void *)new_pages(PAGE), *to = (void *)new_pages(2 * PAGE), *last = to + 2 * PAGE / 8 - 1;
	EQUAL(ibv_rereg_mr(r.local_mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, from, PAGE, 0), 0);
	EQUAL(ibv_rereg_mr(r.remote_mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, to, 2 * PAGE, 0), 0);
	MUST(r.remote_mr->addr == to && r.remote_mr->length == 2 * PAGE);
	*from = 7;
	MUST(write_word(&r, from, last) == IBV_WC_SUCCESS && *last == 7);
	MUST(write_word(&r, from, r.remote) == IBV_WC_REM_ACCESS_ERR && *r.remote == 0);
}

CASE(rereg_lets_go_of_the_old_range)
{
	struct rig r = new_rig();
	struct ibv_mr *mr = r.local_mr;
	r.local_mr = ibv_reg_mr(r.d.pd, r.local, PAGE, 0);
	if (!has_rereg(&r))
		return;
	EQUAL(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, new_pages(PAGE), PAGE, 0), 0);
	MUST(munmap(r.local, PAGE) == 0);
	r.local_mr = mr;
	EQUAL(write_word(&r, r.local, r.remote), IBV_WC_LOC_PROT_ERR);
}

CASE(rereg_changes_access)
{
	struct rig r = new_rig();
	if (!has_rereg(&r))
		return;
	EQUAL(ibv_rereg_mr(r.remote_mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_READ), 0);
	EQUAL(transfer(r.requester, IBV_WR_RDMA_READ, r.local, r.local_mr->lkey, r.remote, r.remote_mr->rkey, 8), IBV_WC_SUCCESS);
	EQUAL(write_word(&r, r.local, r.remote), IBV_WC_REM_ACCESS_ERR);
}

CASE(rereg_changes_the_pd)
{
	struct rig r = new_rig();
	if (!has_rereg(&r))
		return;
	struct ibv_pd *pd = ibv_alloc_pd(r.d.context);
	MUST(ibv_rereg_mr(r.remote_mr, IBV_REREG_MR_CHANGE_PD, pd, NULL, 0, 0) == 0 && r.remote_mr->pd == pd);
	EQUAL(write_word(&r, r.local, r.remote), IBV_WC_REM_ACCESS_ERR);
	EQUAL(ibv_dealloc_pd(pd), EBUSY);
	MUST(ibv_rereg_mr(r.remote_mr, IBV_REREG_MR_CHANGE_PD, r.d.pd, NULL, 0, 0) == 0 && ibv_dealloc_pd(pd) == 0);
}

CASE(refused_rereg_changes_nothing)
{
	struct rig r = new_rig();
	if (!has_rereg(&r))
		return;
	struct ibv_mr *mr = r.remote_mr;
	MUST(ibv_rereg_mr(mr, 1 << 9, NULL, NULL, 0, 0) == IBV_REREG_MR_ERR_INPUT && errno == EINVAL);
	MUST(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, r.local, 0, 0) == IBV_REREG_MR_ERR_INPUT && errno == EINVAL);
	MUST(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, r.d.pd, NULL, 0, ALL_ACCESS) == IBV_REREG_MR_ERR_INPUT && errno == EINVAL);
	MUST(ibv_rereg_mr(mr, 0, NULL, NULL, 0, 0) == IBV_REREG_MR_ERR_CMD && errno == EINVAL);
	MUST(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_WRITE) == IBV_REREG_MR_ERR_CMD && errno == EINVAL);
	MUST(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, (void *)PAGE, PAGE, 0) == IBV_REREG_MR_ERR_CMD && errno == EFAULT);
	bound_window(&r);
	MUST(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, 0) == IBV_REREG_MR_ERR_CMD && errno == EBUSY);
	MUST(mr->addr == r.remote && write_word(&r, r.local, r.remote) == IBV_WC_SUCCESS);
}

static uint64_t nanoseconds(struct timespec t)
{
	return t.tv_sec * UINT64_C(1000000000) + t.tv_nsec;
}

struct times {
	uint64_t device, wall;
};

static struct times read_clocks(struct device *d)
{
	struct ibv_values_ex values = {.comp_mask = IBV_VALUES_MASK_RAW_CLOCK};
	struct timespec wall;
	MUST(ibv_query_rt_values_ex(d->context, &values) == 0 && clock_gettime(CLOCK_REALTIME, &wall) == 0);
	return (struct times){nanoseconds(values.raw_clock), nanoseconds(wall)};
}

CASE(completions_have_their_times)
{
	struct device d = open_device();
	struct ibv_device_attr_ex attr;
	MUST(ibv_query_device_ex(d.context, NULL, &attr) == 0);
	if (!DIFFERS(attr.hca_core_clock, 1000000, 0, "rxe has no completion timestamps"))
		return;
	MUST(attr.completion_timestamp_mask == UINT64_MAX);
	struct ibv_cq_init_attr_ex init = {
		.cqe = 3, .channel = d.channel, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK};
	struct ibv_cq_ex *cq = ibv_create_cq_ex(d.context, &init);
	MUST(cq);
	struct pair p = connect_pair(&d, new_qp(&d, ibv_cq_ex_to_cq(cq), NULL), new_qp(&d, d.cq, NULL));
	for (int i = 0; i < 10; i++) {
		bool receives = i % 2;
		struct ibv_cq *fired;
		void *context;
		post_receive(receives ? p.a : p.b, 0);
		MUST(ibv_req_notify_cq(ibv_cq_ex_to_cq(cq), 0) == 0);
		struct times before = read_clocks(&d);
		MUST(post_empty(receives ? p.b : p.a, IBV_WR_SEND, 0) == 0 && ibv_get_cq_event(d.channel, &fired, &context) == 0);
		struct times after = read_clocks(&d); // so a time that is read at the poll is too late
		if (i == 5)
			EQUAL(ibv_resize_cq(fired, 100), 0);

		EQUAL(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}), 0);
		struct times at = {ibv_wc_read_completion_ts(cq), ibv_wc_read_completion_wallclock_ns(cq)};
		ibv_end_poll(cq);
		MUST(before.device <= at.device && at.device <= after.device);
		MUST(before.wall <= at.wall && at.wall <= after.wall);
	}
}
