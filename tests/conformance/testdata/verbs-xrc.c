// XRC: domains, their SRQs and receive QPs, and what processes share of those.

#include "verbs-rig.h"

static struct ibv_xrcd *domain_of(struct device *d, int fd, int flags)
{
	return ibv_open_xrcd(d->context, &(struct ibv_xrcd_init_attr){IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, flags});
}

static bool has_xrc(struct device *d, int fd, struct ibv_xrcd **xrcd)
{
	return DIFFERS(REFUSAL_OF(*xrcd = domain_of(d, fd, O_CREAT)), 0, EOPNOTSUPP, "rxe has no XRC");
}

static struct ibv_qp *receive_qp(struct ibv_xrcd *xrcd)
{
	struct ibv_qp_init_attr_ex init = {.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd};
	struct ibv_qp *qp = ibv_create_qp_ex(xrcd->context, &init);
	MUST(qp);
	return qp;
}

static struct ibv_qp *opened_qp(struct ibv_xrcd *xrcd, uint32_t number)
{
	struct ibv_qp_open_attr attr = {IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE, number, xrcd, NULL, IBV_QPT_XRC_RECV};
	return ibv_open_qp(xrcd->context, &attr);
}

// An SRQ, and a page in its PD.
struct inbox {
	struct ibv_srq *srq;
	uint32_t number;
	uint64_t *page;
	struct ibv_mr *mr;
};

static struct inbox new_inbox(struct device *d, struct ibv_xrcd *xrcd)
{
	struct ibv_srq_init_attr_ex init = {
		.attr = {8, 1, 0}, .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
		.srq_type = IBV_SRQT_XRC, .pd = d->pd, .xrcd = xrcd, .cq = d->cq};
	struct inbox in = {.srq = ibv_create_srq_ex(d->context, &init), .page = (void *)new_pages(PAGE)};
	MUST(in.srq && ibv_get_srq_num(in.srq, &in.number) == 0 && (in.mr = ibv_reg_mr(d->pd, in.page, PAGE, ALL_ACCESS)));
	struct ibv_recv_wr wr = {.wr_id = in.number, .sg_list = &(struct ibv_sge){(uintptr_t)in.page, PAGE, in.mr->lkey}, .num_sge = 1}, *bad;
	EQUAL(ibv_post_srq_recv(in.srq, &wr, &bad), 0);
	return in;
}

static struct ibv_qp *sender_to(struct rig *r, struct ibv_qp *target)
{
	return connect_pair(&r->d, typed_qp(&r->d, IBV_QPT_XRC_SEND), target).a;
}

static enum ibv_wc_status reach(struct rig *r, struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint32_t srq, const struct inbox *in, uint32_t length)
{
	struct ibv_sge sge = {(uintptr_t)r->local, length, r->local_mr->lkey};
	return status_of(qp, (struct ibv_send_wr){.opcode = opcode, .sg_list = &sge, .num_sge = 1, .wr.rdma = {(uintptr_t)in->page, in->mr->rkey},
						  .qp_type.xrc.remote_srqn = srq});
}

static void must_have_event(struct ibv_qp *qp, enum ibv_event_type type)
{
	struct ibv_async_event event;
	do {
		MUST(ibv_get_async_event(qp->context, &event) == 0);
		ibv_ack_async_event(&event);
	} while (event.event_type != type);
	MUST(event.element.qp == qp);
}

CASE(xrc_domains_go_by_inode)
{
	struct device d = open_device(), other = open_device();
	int fd = memfd_create("xrc", 0);
	struct ibv_xrcd *first, *second, *private;
	if (!has_xrc(&d, -1, &private))
		return;
	EQUAL(REFUSAL_OF(domain_of(&d, fd, 0)), EAGAIN);
	EQUAL(REFUSAL_OF(domain_of(&d, 999, O_CREAT)), EBADF);
	EQUAL(REFUSAL_OF(domain_of(&d, open("/", O_PATH), O_CREAT)), EBADF);
	MUST((first = domain_of(&d, fd, O_CREAT | O_EXCL)) && (second = domain_of(&other, fd, 0)));
	EQUAL(REFUSAL_OF(domain_of(&other, fd, O_CREAT | O_EXCL)), EINVAL);

	struct ibv_qp *made = receive_qp(first), *opened = opened_qp(second, made->qp_num);
	uint32_t number = made->qp_num;
	EQUAL(REFUSAL_OF(opened_qp(private, number)), EINVAL);
	EQUAL(post_empty(made, IBV_WR_SEND, 0), EINVAL);
	MUST(opened && ibv_close_xrcd(first) == EBUSY && ibv_destroy_qp(made) == 0 && ibv_close_xrcd(first) == 0);
	MUST(state_of(opened) == IBV_QPS_RESET && ibv_destroy_qp(opened) == 0);
	EQUAL(REFUSAL_OF(opened_qp(second, number)), EINVAL);

	struct inbox in = new_inbox(&other, second);
	MUST(ibv_close_xrcd(second) == EBUSY && ibv_destroy_cq(other.cq) == EBUSY && ibv_destroy_srq(in.srq) == 0 && ibv_close_xrcd(second) == 0);
	EQUAL(REFUSAL_OF(domain_of(&d, fd, 0)), EAGAIN);
}

CASE(xrc_requests_go_by_their_srq)
{
	struct rig r = new_rig();
	struct device owners[2] = {open_device(), open_device()};
	int fd = memfd_create("xrc", 0);
	struct ibv_xrcd *xrcd;
	if (!has_xrc(&r.d, fd, &xrcd))
		return;
	struct ibv_qp *target = receive_qp(xrcd), *qp = sender_to(&r, target);
	struct ibv_xrcd *second = domain_of(&owners[1], fd, 0);
	struct inbox in[2] = {new_inbox(&owners[0], domain_of(&owners[0], fd, 0)), new_inbox(&owners[1], second)};
	struct ibv_qp *opened = opened_qp(second, target->qp_num);
	for (unsigned i = 0; i < 2; i++) {
		r.local[0] = 10 + i;
		EQUAL(reach(&r, qp, IBV_WR_SEND, in[i].number, &in[i], i ? PAGE : 8), IBV_WC_SUCCESS);
		struct ibv_wc wc = next_completion(owners[i].cq);
		MUST(wc.status == IBV_WC_SUCCESS && wc.wr_id == in[i].number && wc.qp_num == target->qp_num && in[i].page[0] == 10 + i);
	}
	MUST(reach(&r, qp, IBV_WR_RDMA_READ, in[0].number, &in[0], PAGE) == IBV_WC_SUCCESS && r.local[0] == 10);
	MUST(reach(&r, qp, IBV_WR_RDMA_WRITE, in[1].number, &in[1], PAGE) == IBV_WC_SUCCESS && in[1].page[0] == 10);
	struct ibv_recv_wr receive = {0}, *bad;
	EQUAL(ibv_post_recv(qp, &receive, &bad), EINVAL);

	// A key counts only beside an SRQ of its own PD, and every process that has the QP hears of the failure.
	EQUAL(reach(&r, qp, IBV_WR_RDMA_WRITE, in[0].number, &in[1], 8), IBV_WC_REM_ACCESS_ERR);
	must_have_event(target, IBV_EVENT_QP_ACCESS_ERR);
	must_have_event(opened, IBV_EVENT_QP_ACCESS_ERR);

	target = receive_qp(xrcd);
	qp = sender_to(&r, target);
	MUST(reach(&r, qp, IBV_WR_RDMA_WRITE, in[0].number, &in[0], 8) == IBV_WC_SUCCESS && ibv_destroy_srq(in[0].srq) == 0);
	EQUAL(reach(&r, qp, IBV_WR_RDMA_WRITE, in[0].number, &in[0], 8), IBV_WC_REM_INV_REQ_ERR);
	must_have_event(target, IBV_EVENT_QP_REQ_ERR);
}

// A child makes the receive QP, and is killed while its SRQ takes messages.
CASE(xrc_receive_qp_outlives_its_maker)
{
	struct rig r = new_rig();
	int fd = memfd_create("xrc", 0), pipes[2];
	struct ibv_xrcd *xrcd;
	if (!has_xrc(&r.d, fd, &xrcd))
		return;
	struct {
		uint32_t qp, srq;
	} theirs;
	MUST(pipe(pipes) == 0);
	pid_t child = fork();
	if (child == 0) {
		struct device d = open_device();
		struct ibv_xrcd *own = domain_of(&d, fd, 0);
		theirs.qp = receive_qp(own)->qp_num;
		theirs.srq = new_inbox(&d, own).number;
		MUST(write(pipes[1], &theirs, sizeof(theirs)) == sizeof(theirs) && next_completion(d.cq).byte_len == PAGE);
		raise(SIGKILL);
	}
	MUST(read(pipes[0], &theirs, sizeof(theirs)) == sizeof(theirs));
	struct ibv_qp *target = opened_qp(xrcd, theirs.qp), *qp = sender_to(&r, target);
	struct inbox in = new_inbox(&r.d, xrcd);
	int status;
	EQUAL(reach(&r, qp, IBV_WR_SEND, theirs.srq, &in, PAGE), IBV_WC_SUCCESS);
	MUST(waitpid(child, &status, 0) == child && WIFSIGNALED(status));
	MUST(reach(&r, qp, IBV_WR_SEND, in.number, &in, PAGE) == IBV_WC_SUCCESS && next_completion(r.d.cq).byte_len == PAGE);
	EQUAL(reach(&r, qp, IBV_WR_SEND, theirs.srq, &in, PAGE), IBV_WC_REM_INV_REQ_ERR);
}
