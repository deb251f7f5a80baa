#pragma once

#include <rdma/ib_user_verbs.h>

#include "table.h"

enum { REGION_SLOTS = 4096 };

struct readable_region {
	_Atomic uint32_t key; // 0 while the slot is free; set after the other fields
	uint64_t iova, length, addr;
};

// The regions of a context from which the library may copy a payload. Changes are made under
// the connection's lock.
struct regions {
	struct table by_handle; // to slots
	struct readable_region slots[REGION_SLOTS];
};

void regions_add(struct regions *regions, const struct ib_uverbs_reg_mr *cmd, const struct ib_uverbs_reg_mr_resp *resp);
void regions_remove(struct regions *regions, uint32_t handle);
// Returns where a range of a region lies in memory, or NULL unless it is known to be readable.
const void *regions_locate(const struct regions *regions, uint32_t key, uint64_t iova, uint32_t length);
void regions_release(struct regions *regions);
