#pragma once

#include <infiniband/verbs.h>

// These stand in libibverbs's table, and return what its functions of the same names do.
int post_recv(struct ibv_qp *ibqp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr);
int post_srq_recv(struct ibv_srq *ibsrq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr);
