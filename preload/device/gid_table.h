#pragma once

#include <rdma/rdma_user_ioctl_cmds.h>

#include "daemon/connection.h"

// These serve the ioctls of ibv_query_gid and ibv_query_gid_table.
int gids_query_entry(struct connection *c, struct ib_uverbs_ioctl_hdr *request);
int gids_query_table(struct connection *c, struct ib_uverbs_ioctl_hdr *request);
