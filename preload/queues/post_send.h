#pragma once

#include <infiniband/verbs.h>

// These stand in libibverbs's table, and return what its functions of the same names do.
int post_send(struct ibv_qp *ibqp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr);
int bind_mw(struct ibv_qp *ibqp, struct ibv_mw *mw, struct ibv_mw_bind *bind);
