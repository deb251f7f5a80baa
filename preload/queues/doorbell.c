// The doorbell area: telling a worker of new sends, and arming CQs.

#include "queues/doorbell.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "util/process.h"

int bells_open(struct bells *bells, int ring_file, const int *eventfds, unsigned workers)
{
	int result = 0;
	bells->refs = 1;
	bells->workers = workers;
	for (unsigned i = 0; i < workers; i++) {
		int made = fd_make_private(&bells->wake[i], eventfds[i], FD_KEPT_BY_CHILD);
		result = made < 0 ? made : result;
	}
	void *shared = mmap(NULL, sizeof(*bells->shared), PROT_READ | PROT_WRITE, MAP_SHARED, ring_file, 0);
	if (shared == MAP_FAILED)
		return -errno;
	bells->shared = shared;
	return result;
}

void bells_close(struct bells *bells)
{
	for (unsigned i = 0; i < bells->workers; i++)
		fd_close_private(&bells->wake[i]);
}

void bells_put(struct bells *bells)
{
	if (atomic_fetch_sub(&bells->refs, 1) > 1)
		return;
	if (bells->shared)
		munmap(bells->shared, sizeof(*bells->shared));
	free(bells);
}

// All of this is sequentially consistent. The worker sets asleep and then reads the summary, so
// either it sees the summary or we see it asleep. It clears the summary before it reads the
// QPs' bits, so a summary bit that is still set covers the bit that we set before looking.
void bells_ring(struct bells *bells, uint32_t qp_handle)
{
	uint32_t worker = qp_handle / QP_SLOTS % MAX_WORKERS;
	uint32_t slot = qp_handle % QP_SLOTS;
	struct bell *bell = &bells->shared->workers[worker];
	uint64_t summary_bit = UINT64_C(1) << (slot / SLOTS_PER_SUMMARY_BIT);
	atomic_store_explicit(&bells->last_rung, worker, memory_order_relaxed);
	bell->rung[slot / 64] |= UINT64_C(1) << (slot % 64);
	if (!(bell->summary & summary_bit))
		bell->summary |= summary_bit;
	// A raw call, as write is a cancellation point and this wake-up must not be lost.
	if (bell->asleep && atomic_exchange(&bell->asleep, 0))
		REAL(syscall)(SYS_write, bells->wake[worker], &(uint64_t){1}, sizeof(uint64_t));
}

void bells_arm(struct bells *bells, uint32_t cq_handle, bool solicited_only, uint32_t quiet)
{
	bells->shared->arms[cq_handle % MAX_CQS] |= (solicited_only ? ARM_SOLICITED : ARM_ANY) | quiet;
}
