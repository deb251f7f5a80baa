#pragma once

#include <pthread.h>
#include <rdma/rdma_user_rxe.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "check/protocol.h"

// The posted requests of one queue.
struct track {
	struct posted_ring ring;
	pthread_mutex_t lock;
	const void *context;
	uint32_t number; // a QP's, or TRACK_OF_SRQ and a handle, or TRACK_OF_XRC_SRQ and an SRQ's number
	uint32_t max_sge;
	struct track *next;

	// The rest is for a send queue.
	struct track *receives; // its QP's, or the SRQ's
	bool owns_receives, signal_all, datagrams, failed;
	uint32_t signalled;
	uint32_t reads, unfenced_reads, most_reads;
	uint32_t unverified; // the first request whose hash may still be wanted
	uint32_t unhashed;   // so many of the next requests get no hash
	uint64_t target;     // the remote address of the last request, if that is a plain WRITE; else 0
	uint64_t received;   // bytes, by the completions and the READs
};

#define TRACK_OF_SRQ (UINT32_C(1) << 31)
#define TRACK_OF_XRC_SRQ (UINT32_C(3) << 30)

// Returns NULL if there is no memory.
struct track *track_new(const void *context, uint32_t number, uint32_t max_sge);
// Lets tracks_lock find a track.
void track_list(struct track *track);
// Frees a listed track, with that of its QP's own receives.
void track_free(struct track *track);
void tracks_free_all(const void *context);
// Returns a track, or NULL. Either way tracks_unlock must follow, and no track is freed until then.
struct track *tracks_lock(const void *context, uint32_t number);
void tracks_unlock(void);

// Adds an entry with a copy of the SGEs, or returns NULL if there is no memory. The track must be locked.
struct posted *track_add(struct track *track, uint64_t id, const struct rxe_sge *list, uint32_t count);
void track_clear(struct track *track);

static inline struct posted *track_at(const struct track *track, uint32_t index)
{
	return (void *)(track->ring.entries + (size_t)(index & (track->ring.room - 1)) * track->ring.entry_bytes);
}
