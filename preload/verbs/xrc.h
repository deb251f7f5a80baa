#pragma once

#include "device/context.h"

struct ibv_xrcd *open_xrcd(struct ibv_context *ibcontext, struct ibv_xrcd_init_attr *attr);
int close_xrcd(struct ibv_xrcd *xrcd);
int get_srq_num(struct ibv_srq *srq, uint32_t *number);
struct ibv_qp *open_qp(struct ibv_context *ibcontext, struct ibv_qp_open_attr *attr);
struct ibv_qp *create_xrc_qp(const struct context *context, struct ibv_qp_init_attr_ex *attr);
