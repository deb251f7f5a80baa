#pragma once

#include <infiniband/verbs.h>

// These stand in libibverbs's table, and return what its functions of the same names do.
struct ibv_td *alloc_td(struct ibv_context *ibcontext, struct ibv_td_init_attr *attr);
int dealloc_td(struct ibv_td *td);
struct ibv_pd *alloc_parent_domain(struct ibv_context *ibcontext, struct ibv_parent_domain_init_attr *attr);
