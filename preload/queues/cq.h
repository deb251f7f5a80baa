#pragma once

#include <infiniband/verbs.h>

// These stand in libibverbs's tables, and return what its functions of the same names do.
int poll_cq(struct ibv_cq *ibcq, int wanted, struct ibv_wc *wc);
int req_notify_cq(struct ibv_cq *ibcq, int solicited_only);
int query_rt_values(struct ibv_context *ibcontext, struct ibv_values_ex *values);

// Gives an extended CQ the library's ibv_start_poll and the rest.
void completions_take_over(struct ibv_cq_ex *cq);
