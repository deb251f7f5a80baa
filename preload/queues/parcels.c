// Parcels: short messages that a thread places itself, when it has given a worker its core to wait for them.

#include "queues/parcels.h"

#include <string.h>

#include "util/process.h"

// Its bytes follow, padded to a multiple of 8.
struct parcel_store {
	uint64_t addr, length;
};

static _Atomic bool refused;

void parcels_refuse(void)
{
	refused = true;
}

// After a fork the rings have two processes, and the addresses are those of one.
bool parcels_welcome(const struct bells *bells)
{
	return !refused && bells->forks_before == fork_count;
}

// Each store shows after the one before it. A sanitizer must not see them, any more than it sees the daemon's.
static void unpack(struct parcel *parcel)
{
	for (const char *at = parcel->stores; at < parcel->stores + parcel->length;) {
		const struct parcel_store *store = (const void *)at;
		REAL(__mempcpy)((void *)store->addr, store + 1, store->length);
		atomic_exchange(&parcel->state, PARCEL_TAKEN); // as a fence
		at += sizeof(*store) + (store->length + 7) / 8 * 8;
	}
	parcel->state = PARCEL_EMPTY;
}

bool parcels_unpack(const struct bells *bells, bool daemon_gone)
{
	bool all = true;
	for (unsigned i = 0; i < bells->workers; i++) {
		struct parcel *parcel = &bells->shared->workers[i].parcel;
		uint32_t state = parcel->state;
		bool waits = state == PARCEL_LEFT || (state == PARCEL_RECLAIMED && daemon_gone);
		if (waits && parcels_welcome(bells) && atomic_compare_exchange_strong(&parcel->state, &state, PARCEL_TAKEN))
			unpack(parcel);
		else if (state != PARCEL_EMPTY)
			all = false;
	}
	return all;
}
