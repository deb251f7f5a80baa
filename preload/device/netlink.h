#pragma once

// Returns a socket that stands for one of NETLINK_RDMA.
int netlink_open(int type);
