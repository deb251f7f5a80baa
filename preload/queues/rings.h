#pragma once

#include <rdma/rdma_user_rxe.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "daemon/protocol.h"
#include "device/files.h"

// A queue in the ring file, with one producer and one consumer. One slot always stays empty.
struct ring {
	struct rxe_queue_buf *shared; // NULL if there is no ring
	uint32_t shift, mask;
};

// The parts of a ring file that the library has mapped. They stay until ring_file_release.
struct ring_file {
	const private_fd *fd;
	struct window *windows;
};

// Finds the ring at a place, whose slots must hold entry_bytes. On failure it leaves no ring.
int ring_open(struct ring *ring, struct ring_file *file, struct mminfo place, size_t entry_bytes);
// Tells the user if the process's limits leave no room to map a ring with entries of so many bytes.
void ring_explain_limits(size_t bytes);
void ring_file_release(struct ring_file *file);

// The kernel's header has padding where roced's has more fields.
static inline struct ring_header *ring_header(const struct ring *ring)
{
	return (struct ring_header *)ring->shared;
}

// The loads are sequentially consistent, so that a poll cannot pass the arming before it.
static inline uint32_t ring_producer(const struct ring *ring)
{
	return __atomic_load_n(&ring->shared->producer_index, __ATOMIC_SEQ_CST) & ring->mask;
}

static inline uint32_t ring_consumer(const struct ring *ring)
{
	return __atomic_load_n(&ring->shared->consumer_index, __ATOMIC_SEQ_CST) & ring->mask;
}

static inline void ring_set_producer(const struct ring *ring, uint32_t index)
{
	__atomic_store_n(&ring->shared->producer_index, index, __ATOMIC_RELEASE);
}

static inline void ring_set_consumer(const struct ring *ring, uint32_t index)
{
	__atomic_store_n(&ring->shared->consumer_index, index, __ATOMIC_RELEASE);
}

static inline uint32_t ring_next(const struct ring *ring, uint32_t index)
{
	return (index + 1) & ring->mask;
}

// Reports whether the producer, having come as far as index, must stop.
static inline bool ring_full_at(const struct ring *ring, uint32_t index)
{
	return ring_next(ring, index) == ring_consumer(ring);
}

static inline size_t ring_slot_bytes(const struct ring *ring)
{
	return (size_t)1 << ring->shift;
}

static inline size_t ring_bytes(const struct ring *ring)
{
	return ring->shared ? ((size_t)ring->mask + 1) << ring->shift : 0;
}

static inline void *ring_slot(const struct ring *ring, uint32_t index)
{
	return ring->shared->data + ((size_t)index << ring->shift);
}
