#pragma once

#include "device/context.h"

// The opcodes that older headers lack.
enum { WR_FLUSH = 14, WR_ATOMIC_WRITE = 15 };

enum { ATOMIC_BYTES = 8 };

// A thread's hold on a send queue, in which it writes requests that no worker sees yet.
//
// The functions that write a request report no error. The first fault stays in qp->error, and
// from then on they do nothing.
struct sender {
	struct context *context;
	struct qp *qp;
};

// Fails if the library has no record of the QP.
int sender_find(struct sender *s, const struct ibv_qp *ibqp);
// Locks the queue. It is a fault if the QP cannot send.
void sender_start(struct sender s);
// Unlocks the queue, after publishing the requests before the slot end.
void sender_finish(struct sender s, uint32_t end);
// Unlocks the queue, and drops what was written.
void sender_abort(struct sender s);
void sender_fail(struct sender s, int error);

// Begins a request with no data, and returns it for its arguments, or NULL after a fault.
struct rxe_send_wqe *sender_add(struct sender s, uint64_t id, uint32_t opcode, unsigned flags);

// These complete the request that was added last.
void sender_set_remote(struct sender s, uint32_t rkey, uint64_t addr);
void sender_set_atomic(struct sender s, uint32_t rkey, uint64_t addr, uint64_t compare_add, uint64_t swap);
void sender_set_bind(struct sender s, const struct ibv_mw *mw, uint32_t rkey, const struct ibv_mw_bind_info *info);
void sender_set_destination(struct sender s, const struct ibv_ah *ah, uint32_t qpn, uint32_t qkey);
void sender_set_srq(struct sender s, uint32_t number);
void sender_set_list(struct sender s, const struct ibv_sge *list, size_t count);
void sender_append_inline(struct sender s, const void *data, size_t len);
