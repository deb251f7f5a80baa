// Which L_Keys name memory that the library can read without a fault.
//
// Every short send looks here, so lookups take no lock and the table never grows. A region that
// finds no free slot is left out, and the daemon reads its payloads as it does long ones.

#include "regions.h"

#include <rdma/ib_user_ioctl_verbs.h>

enum { PROBES = 8 };

static size_t slot_index(uint32_t key, unsigned probe)
{
	const uint32_t golden_ratio = 0x9e3779b1; // spreads keys, whichever of their bits differ
	return (((key * golden_ratio) >> 16) + probe) % REGION_SLOTS;
}

void regions_add(struct regions *regions, const struct ib_uverbs_reg_mr *cmd, const struct ib_uverbs_reg_mr_resp *resp)
{
	// An on-demand region may have holes. In a zero-based one, addresses do not follow from the IOVA.
	if (cmd->access_flags & (IB_UVERBS_ACCESS_ON_DEMAND | IB_UVERBS_ACCESS_ZERO_BASED))
		return;
	for (unsigned probe = 0; probe < PROBES; probe++) {
		struct readable_region *r = &regions->slots[slot_index(resp->lkey, probe)];
		if (r->key != 0)
			continue;
		r->iova = cmd->hca_va;
		r->length = cmd->length;
		r->addr = cmd->start;
		if (table_set(&regions->by_handle, resp->mr_handle, r))
			r->key = resp->lkey;
		return;
	}
}

void regions_remove(struct regions *regions, uint32_t handle)
{
	struct readable_region *r = table_take(&regions->by_handle, handle);
	if (r)
		r->key = 0;
}

const void *regions_locate(const struct regions *regions, uint32_t key, uint64_t iova, uint32_t length)
{
	for (unsigned probe = 0; key != 0 && probe < PROBES; probe++) {
		const struct readable_region *r = &regions->slots[slot_index(key, probe)];
		if (r->key != key)
			continue;
		uint64_t offset = iova - r->iova;
		bool inside = iova >= r->iova && offset <= r->length && length <= r->length - offset;
		return inside ? (const void *)(r->addr + offset) : NULL;
	}
	return NULL;
}

void regions_release(struct regions *regions)
{
	table_release(&regions->by_handle);
}
