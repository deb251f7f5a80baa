#pragma once

#include <infiniband/verbs.h>

// These stand in libibverbs's tables, and return what its functions of the same names do.
struct ibv_dm *alloc_dm(struct ibv_context *ibcontext, struct ibv_alloc_dm_attr *attr);
int free_dm(struct ibv_dm *ibdm);
struct ibv_mr *reg_dm_mr(struct ibv_pd *pd, struct ibv_dm *ibdm, uint64_t offset, size_t length, unsigned access);
struct ibv_mr *reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access);
