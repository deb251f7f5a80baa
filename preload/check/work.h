// What the fast path tells the checks. A queue has a track only under rocectl run --check or valgrind.
#pragma once

#include "device/context.h"

// Set once any queue has a track.
extern _Atomic bool check_tracking;

// The slots from first up to end are written and about to be published. Reports whether their memory is safe to read.
bool check_sends(const struct context *context, const struct qp *qp, uint32_t first, uint32_t end);
// Has the checker look again at where datagrams go.
void check_forget_destinations(void);
void check_receives(const struct context *context, const struct queue *queue, uint32_t first, uint32_t end);
// The program is about to get completions, if count is positive. The CQ is locked.
void check_completions(const struct context *context, const struct ib_uverbs_wc *wcs, int count);
// A post has failed. wr is NULL if the program used ibv_wr_*.
void check_refused_send(const struct ibv_qp *qp, const struct context *context, const struct ibv_send_wr *wr, int result);
void check_refused_receive(const struct context *context, bool srq, uint32_t handle, const struct ibv_recv_wr *wr, int result);
