// Which L_Keys name memory that the library can read without a fault.
//
// Every short send looks here, so lookups take no lock and the table never grows. A region that
// finds no free slot is left out, and the daemon reads its payloads as it does long ones.

#include "memory/regions.h"

#include <rdma/ib_user_ioctl_verbs.h>
#include <stdlib.h>
#include <unistd.h>

enum { REGION_SLOTS = 4096, PROBES = 8 };

struct readable_region {
	_Atomic uint32_t key;	       // 0 while the slot is free; set after the other fields
	_Atomic uint64_t length, addr; // a forgotten region has no length
	uint64_t iova;
};

// Any thread may walk these at any moment, so they are never freed, only used again.
struct region_slots {
	struct region_slots *other;
	_Atomic bool taken;
	_Atomic uint64_t used[REGION_SLOTS / 64];
	struct readable_region at[REGION_SLOTS];
};

static struct region_slots *_Atomic all_slots;

static struct region_slots *take_slots(void)
{
	for (struct region_slots *s = all_slots; s; s = s->other)
		if (!atomic_exchange(&s->taken, true))
			return s;
	struct region_slots *s = calloc(1, sizeof(*s));
	if (!s)
		return NULL;
	s->taken = true;
	while (!atomic_compare_exchange_weak(&all_slots, &s->other, s))
		continue;
	return s;
}

static void set_key(struct region_slots *s, struct readable_region *r, uint32_t key)
{
	size_t index = r - s->at;
	r->key = key;
	if (key != 0)
		s->used[index / 64] |= UINT64_C(1) << (index % 64);
	else
		s->used[index / 64] &= ~(UINT64_C(1) << (index % 64));
}

static size_t slot_index(uint32_t key, unsigned probe)
{
	const uint32_t golden_ratio = 0x9e3779b1; // spreads keys, whichever of their bits differ
	return (((key * golden_ratio) >> 16) + probe) % REGION_SLOTS;
}

void regions_add(struct regions *regions, const struct ib_uverbs_reg_mr *cmd, const struct ib_uverbs_reg_mr_resp *resp)
{
	// An on-demand region may have holes. In a zero-based one, addresses do not follow from the IOVA.
	if (cmd->access_flags & IB_UVERBS_ACCESS_ON_DEMAND)
		return;
	if (!regions->slots)
		regions->slots = take_slots();
	for (unsigned probe = 0; !(cmd->access_flags & IB_UVERBS_ACCESS_ZERO_BASED) && regions->slots && probe < PROBES; probe++) {
		struct readable_region *r = &regions->slots->at[slot_index(resp->lkey, probe)];
		if (r->key != 0)
			continue;
		r->iova = cmd->hca_va;
		r->length = cmd->length;
		r->addr = cmd->start;
		if (!table_set(&regions->by_handle, resp->mr_handle, r))
			break;
		set_key(regions->slots, r, resp->lkey);
		return;
	}
}

void regions_remove(struct regions *regions, uint32_t handle)
{
	struct readable_region *r = table_take(&regions->by_handle, handle);
	if (r)
		set_key(regions->slots, r, 0);
}

const void *regions_locate(const struct regions *regions, uint32_t key, uint64_t iova, uint32_t length)
{
	const struct region_slots *slots = regions->slots;
	for (unsigned probe = 0; slots && key != 0 && probe < PROBES; probe++) {
		const struct readable_region *r = &slots->at[slot_index(key, probe)];
		if (r->key != key)
			continue;
		uint64_t offset = iova - r->iova;
		uint64_t readable = r->length;
		bool inside = iova >= r->iova && offset <= readable && length <= readable - offset;
		return inside ? (const void *)(r->addr + offset) : NULL;
	}
	return NULL;
}

void regions_restrict(uintptr_t start, size_t len, bool readable)
{
	size_t last = (len - 1) | (getpagesize() - 1U); // whole pages go
	for (struct region_slots *s = all_slots; s; s = s->other) {
		for (size_t word = 0; s->taken && word < REGION_SLOTS / 64; word++) {
			for (uint64_t bits = s->used[word]; bits != 0; bits &= bits - 1) {
				struct readable_region *r = &s->at[word * 64 + __builtin_ctzll(bits)];
				if (r->addr >= start ? r->addr - start > last : start - r->addr >= r->length)
					continue;
				if (!readable)
					r->length = 0;
			}
		}
	}
}

void regions_release(struct regions *regions)
{
	struct region_slots *s = regions->slots;
	table_release(&regions->by_handle);
	if (!s)
		return;
	for (size_t i = 0; i < REGION_SLOTS; i++)
		if (s->at[i].key != 0)
			set_key(s, &s->at[i], 0);
	s->taken = false;
}
