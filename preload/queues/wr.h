#pragma once

#include <infiniband/verbs.h>

// Gives an extended QP the library's ibv_wr_* functions. The provider has accepted send_ops_flags.
void builders_take_over(struct ibv_qp_ex *qp, uint64_t send_ops_flags);
