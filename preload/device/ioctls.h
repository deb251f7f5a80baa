#pragma once

#include <rdma/rdma_user_ioctl_cmds.h>

#include "daemon/connection.h"

// Serves an ioctl, or returns -EPROTONOSUPPORT, which makes libibverbs write a command instead.
int ioctl_serve(struct connection *c, struct ib_uverbs_ioctl_hdr *request);
