#pragma once

#include <rdma/ib_user_verbs.h>
#include <stdbool.h>

#include "util/table.h"

// The regions of a context from which the library may copy a payload. Changes are made under
// the connection's lock.
struct regions {
	struct table by_handle; // to slots
	struct region_slots *_Atomic slots;
};

void regions_add(struct regions *regions, const struct ib_uverbs_reg_mr *cmd, const struct ib_uverbs_reg_mr_resp *resp);
void regions_remove(struct regions *regions, uint32_t handle);
// Returns where a range of a region lies in memory, or NULL unless it is known to be readable.
const void *regions_locate(const struct regions *regions, uint32_t key, uint64_t iova, uint32_t length);
// A range of the process's memory may become unwritable, or unreadable too. This takes no lock, and covers every context.
void regions_restrict(uintptr_t start, size_t len, bool readable);
void regions_release(struct regions *regions);
