// A thread that spins on its CQs takes turns with a worker that shares its core.
//
// A thread's polls fall into rounds. Progress ends a round, and so does finding the same CQ empty
// twice, which is when the thread yields. So a loop over several CQs yields once for each pass,
// and a program that polls until the CQ is empty and then waits for an event never does.
//
// A thread that yields still takes its fair share of the core, which is half if the worker is in
// another scheduling group. So it naps instead while its last post has left the worker plenty to do.

#include "yield.h"

#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "process.h"

enum {
	ROUND_BITS = 40,
	NAP_NANOSECONDS = 100000,
	BYTES_PER_NAP = 1 << 20, // more than a worker sends in that time
};

// The thread's own number is above ROUND_BITS, so that no two threads have a round in common.
static PER_THREAD uint64_t this_round;

static PER_THREAD uint64_t naps;

void yield_note_backlog(uint64_t bytes)
{
	naps = bytes / BYTES_PER_NAP;
}

static void give_way(void)
{
	if (naps == 0) {
		sched_yield();
		return;
	}
	naps--;
	// The C library's nanosleep would make a poll a cancellation point.
	syscall(SYS_nanosleep, &(struct timespec){.tv_nsec = NAP_NANOSECONDS}, NULL);
}

void yield_note_progress(void)
{
	this_round++;
}

static bool a_worker_yields(const struct bells *bells)
{
	for (unsigned i = 0; i < bells->workers; i++)
		if (atomic_load_explicit(&bells->shared->workers[i].yields, memory_order_relaxed))
			return true;
	return false;
}

bool yield_on_empty(const struct bells *bells, _Atomic uint64_t *empty_round)
{
	static _Atomic uint64_t threads;
	if (naps == 0 && !a_worker_yields(bells))
		return false;
	if (this_round >> ROUND_BITS == 0)
		this_round = (atomic_fetch_add(&threads, 1) + 1) << ROUND_BITS;

	bool again = atomic_load_explicit(empty_round, memory_order_relaxed) == this_round;
	if (again)
		this_round++;
	atomic_store_explicit(empty_round, this_round, memory_order_relaxed);
	if (again)
		give_way();
	return again;
}
