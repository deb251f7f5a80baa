#pragma once

#include <rdma/rdma_user_ioctl_cmds.h>

#include "daemon/connection.h"

// Serves the ioctl of ibv_advise_mr.
int prefetch_ioctl(struct connection *c, const struct ib_uverbs_ioctl_hdr *header);
