// The ibv_wr_* functions. The requests from ibv_wr_start to ibv_wr_complete are posted all or none.

#include "queues/wr.h"

#include <string.h>

#include "check/work.h"
#include "device/uverbs.h"
#include "queues/sq.h"

// What later releases of libibverbs have at the end of struct ibv_qp_ex. A field exists if
// the provider accepts its flag.
struct later_builders {
	void (*atomic_write)(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, const void *value);
	void (*flush)(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, size_t len, uint8_t placement, uint8_t level);
};

enum { WITH_FLUSH = 1 << 11, WITH_ATOMIC_WRITE = 1 << 12 };

// Where the QP cannot be used, the builders do nothing, and ibv_wr_complete gives the cause.
static bool find(struct sender *s, const struct ibv_qp_ex *qp)
{
	return sender_find(s, &qp->qp_base) == 0;
}

static struct rxe_send_wqe *add(struct sender *s, const struct ibv_qp_ex *qp, uint32_t opcode)
{
	return find(s, qp) ? sender_add(*s, qp->wr_id, opcode, qp->wr_flags) : NULL;
}

// word is the immediate data, or the key to invalidate.
static void add_with_word(const struct ibv_qp_ex *qp, uint32_t opcode, uint32_t word)
{
	struct sender s;
	struct rxe_send_wqe *entry = add(&s, qp, opcode);
	if (entry)
		entry->wr.ex.imm_data = word;
}

static struct rxe_send_wqe *add_remote(const struct ibv_qp_ex *qp, uint32_t opcode, uint32_t rkey, uint64_t addr)
{
	struct sender s;
	struct rxe_send_wqe *entry = add(&s, qp, opcode);
	if (entry)
		sender_set_remote(s, rkey, addr);
	return entry;
}

static void wr_start(struct ibv_qp_ex *qp)
{
	struct sender s;
	if (find(&s, qp))
		sender_start(s);
}

static int wr_complete(struct ibv_qp_ex *qp)
{
	struct sender s;
	int result = sender_find(&s, &qp->qp_base);
	if (result < 0)
		return verbs_result(result);
	result = s.qp->error;
	if (result == 0) {
		sender_finish(s, s.qp->cursor);
		return 0;
	}
	sender_abort(s);
	check_refused_send(&qp->qp_base, s.context, NULL, result);
	return verbs_result(result);
}

static void wr_abort(struct ibv_qp_ex *qp)
{
	struct sender s;
	if (find(&s, qp))
		sender_abort(s);
}

static void wr_send(struct ibv_qp_ex *qp)
{
	add_with_word(qp, IBV_WR_SEND, 0);
}

static void wr_send_imm(struct ibv_qp_ex *qp, __be32 imm)
{
	add_with_word(qp, IBV_WR_SEND_WITH_IMM, imm);
}

static void wr_send_inv(struct ibv_qp_ex *qp, uint32_t rkey)
{
	add_with_word(qp, IBV_WR_SEND_WITH_INV, rkey);
}

static void wr_local_inv(struct ibv_qp_ex *qp, uint32_t rkey)
{
	add_with_word(qp, IBV_WR_LOCAL_INV, rkey);
}

static void wr_rdma_read(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr)
{
	add_remote(qp, IBV_WR_RDMA_READ, rkey, addr);
}

static void wr_rdma_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr)
{
	add_remote(qp, IBV_WR_RDMA_WRITE, rkey, addr);
}

static void wr_rdma_write_imm(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, __be32 imm)
{
	struct rxe_send_wqe *entry = add_remote(qp, IBV_WR_RDMA_WRITE_WITH_IMM, rkey, addr);
	if (entry)
		entry->wr.ex.imm_data = imm;
}

static void wr_atomic_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, const void *value)
{
	struct rxe_send_wqe *entry = add_remote(qp, WR_ATOMIC_WRITE, rkey, addr);
	if (!entry)
		return;
	memcpy(entry->dma.inline_data, value, ATOMIC_BYTES);
	entry->dma.length = ATOMIC_BYTES;
}

static void wr_atomic_cmp_swp(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, uint64_t compare, uint64_t swap)
{
	struct sender s;
	if (add(&s, qp, IBV_WR_ATOMIC_CMP_AND_SWP))
		sender_set_atomic(s, rkey, addr, compare, swap);
}

static void wr_atomic_fetch_add(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, uint64_t addend)
{
	struct sender s;
	if (add(&s, qp, IBV_WR_ATOMIC_FETCH_AND_ADD))
		sender_set_atomic(s, rkey, addr, addend, 0);
}

static void wr_bind_mw(struct ibv_qp_ex *qp, struct ibv_mw *mw, uint32_t rkey, const struct ibv_mw_bind_info *info)
{
	struct sender s;
	if (add(&s, qp, IBV_WR_BIND_MW))
		sender_set_bind(s, mw, rkey, info);
}

static void wr_flush(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, size_t len, uint8_t placement, uint8_t level)
{
	struct sender s;
	struct rxe_send_wqe *entry = add(&s, qp, WR_FLUSH);
	if (!entry)
		return;
	if (len > UINT32_MAX)
		sender_fail(s, -EINVAL);
	struct flush_args arguments = {.addr = addr, .length = len, .rkey = rkey, .placement = placement, .level = level};
	memcpy(&entry->wr.wr, &arguments, sizeof(arguments));
	entry->dma.length = len;
}

static void wr_set_ud_addr(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint32_t qpn, uint32_t qkey)
{
	struct sender s;
	if (find(&s, qp))
		sender_set_destination(s, ah, qpn, qkey);
}

static void wr_set_xrc_srqn(struct ibv_qp_ex *qp, uint32_t number)
{
	struct sender s;
	if (find(&s, qp))
		sender_set_srq(s, number);
}

static void wr_set_sge_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_sge *list)
{
	struct sender s;
	if (find(&s, qp))
		sender_set_list(s, list, count);
}

static void wr_set_sge(struct ibv_qp_ex *qp, uint32_t lkey, uint64_t addr, uint32_t length)
{
	wr_set_sge_list(qp, length > 0 ? 1 : 0, &(struct ibv_sge){addr, length, lkey});
}

static void wr_set_inline_data_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_data_buf *list)
{
	struct sender s;
	if (!find(&s, qp))
		return;
	for (size_t i = 0; i < count; i++)
		sender_append_inline(s, list[i].addr, list[i].length);
}

static void wr_set_inline_data(struct ibv_qp_ex *qp, void *addr, size_t length)
{
	wr_set_inline_data_list(qp, 1, &(struct ibv_data_buf){addr, length});
}

void builders_take_over(struct ibv_qp_ex *qp, uint64_t send_ops_flags)
{
	qp->wr_start = wr_start;
	qp->wr_complete = wr_complete;
	qp->wr_abort = wr_abort;
	qp->wr_send = wr_send;
	qp->wr_send_imm = wr_send_imm;
	qp->wr_send_inv = wr_send_inv;
	qp->wr_local_inv = wr_local_inv;
	qp->wr_rdma_read = wr_rdma_read;
	qp->wr_rdma_write = wr_rdma_write;
	qp->wr_rdma_write_imm = wr_rdma_write_imm;
	qp->wr_atomic_cmp_swp = wr_atomic_cmp_swp;
	qp->wr_atomic_fetch_add = wr_atomic_fetch_add;
	qp->wr_bind_mw = wr_bind_mw;
	qp->wr_set_ud_addr = wr_set_ud_addr;
	qp->wr_set_xrc_srqn = wr_set_xrc_srqn;
	qp->wr_set_sge = wr_set_sge;
	qp->wr_set_sge_list = wr_set_sge_list;
	qp->wr_set_inline_data = wr_set_inline_data;
	qp->wr_set_inline_data_list = wr_set_inline_data_list;

	struct later_builders *later = (void *)((char *)qp + offsetof(struct ibv_qp_ex, wr_abort) + sizeof(qp->wr_abort));
	if (send_ops_flags & WITH_ATOMIC_WRITE)
		later->atomic_write = wr_atomic_write;
	if (send_ops_flags & WITH_FLUSH)
		later->flush = wr_flush;
}
