// ibv_post_send, and ibv_bind_mw, which posts a request too.

#include "queues/post_send.h"

#include "check/work.h"
#include "device/uverbs.h"
#include "queues/sq.h"

static void set_data(struct sender s, const struct ibv_send_wr *wr)
{
	if (!(wr->send_flags & IBV_SEND_INLINE)) {
		sender_set_list(s, wr->sg_list, wr->num_sge);
		return;
	}
	if ((uint32_t)wr->num_sge > s.qp->send.max_sge)
		sender_fail(s, -EINVAL);
	for (int i = 0; i < wr->num_sge && !s.qp->error; i++)
		sender_append_inline(s, (const void *)wr->sg_list[i].addr, wr->sg_list[i].length);
}

static void add(struct sender s, enum ibv_qp_type type, const struct ibv_send_wr *wr)
{
	struct rxe_send_wqe *entry = sender_add(s, wr->wr_id, wr->opcode, wr->send_flags);
	if (!entry)
		return;
	entry->wr.ex.imm_data = wr->imm_data; // or the key to invalidate
	set_data(s, wr);
	if (type == IBV_QPT_XRC_SEND)
		sender_set_srq(s, wr->qp_type.xrc.remote_srqn);
	switch ((uint32_t)wr->opcode) {
	case IBV_WR_SEND:
	case IBV_WR_SEND_WITH_IMM:
		if (type == IBV_QPT_UD)
			sender_set_destination(s, wr->wr.ud.ah, wr->wr.ud.remote_qpn, wr->wr.ud.remote_qkey);
		break;
	case IBV_WR_RDMA_WRITE:
	case IBV_WR_RDMA_WRITE_WITH_IMM:
	case IBV_WR_RDMA_READ:
		sender_set_remote(s, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr);
		break;
	case IBV_WR_ATOMIC_CMP_AND_SWP:
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		if (entry->dma.length < ATOMIC_BYTES)
			sender_fail(s, -EINVAL);
		sender_set_atomic(s, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr, wr->wr.atomic.compare_add, wr->wr.atomic.swap);
		break;
	case IBV_WR_BIND_MW:
		if (type == IBV_QPT_UD || wr->num_sge != 0)
			sender_fail(s, -EINVAL);
		sender_set_bind(s, wr->bind_mw.mw, wr->bind_mw.rkey, &wr->bind_mw.bind_info);
		break;
	case WR_FLUSH:
	case WR_ATOMIC_WRITE:
		sender_fail(s, -EINVAL); // only ibv_wr_* has room for their arguments
		break;
	default:
		break;
	}
}

// Posts from *wr on, and leaves it at the first request that is refused.
static int post(struct sender s, enum ibv_qp_type type, struct ibv_send_wr **wr)
{
	sender_start(s);
	uint32_t end = s.qp->cursor;
	for (; *wr; *wr = (*wr)->next) {
		add(s, type, *wr);
		if (s.qp->error)
			break;
		end = s.qp->cursor;
	}
	int result = s.qp->error;
	sender_finish(s, end);
	return result;
}

int post_send(struct ibv_qp *ibqp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr)
{
	struct sender s;
	int result = sender_find(&s, ibqp);
	if (result == 0)
		result = post(s, ibqp->qp_type, &wr);
	if (result < 0)
		check_refused_send(ibqp, s.context, wr, result);
	if (bad_wr)
		*bad_wr = wr;
	return verbs_result(result);
}

// Binds a window of type 1, whose next key is the library's to choose.
int bind_mw(struct ibv_qp *ibqp, struct ibv_mw *mw, struct ibv_mw_bind *bind)
{
	if (bind->bind_info.mw_access_flags & IBV_ACCESS_ZERO_BASED)
		return verbs_result(-EINVAL);
	struct ibv_send_wr wr = {
		.wr_id = bind->wr_id,
		.opcode = IBV_WR_BIND_MW,
		.send_flags = bind->send_flags,
		.bind_mw = {mw, ibv_inc_rkey(mw->rkey), bind->bind_info},
	};
	int error = post_send(ibqp, &wr, NULL);
	if (error == 0)
		mw->rkey = wr.bind_mw.rkey;
	return error;
}
