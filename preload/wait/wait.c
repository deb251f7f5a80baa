// A thread's part in the rule for waiting, which dataplane/internal/idle/idle.go states.
//
// A thread's polls fall into rounds. Progress ends a round, and so does finding the same CQ empty
// twice, which is when the thread waits. So a loop over several CQs waits once for each pass,
// and a program that polls until the CQ is empty and then asks for an event never does.

#include "wait/wait.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/param.h>
#include <sys/syscall.h>

#include "util/process.h"

enum {
	ROUND_BITS = 40,
	// A poll must not block, since the thread may be looking for other things too.
	LONGEST_SLEEP_NS = 100 * 1000,
	// Where a worker is to end the sleep, this only guards against one that is stopped. A shorter timer would cost more to set.
	WORKER_PATIENCE_NS = 10 * 1000 * 1000,
};

// The thread's own number is above ROUND_BITS, so that no two threads have a round in common.
static PER_THREAD uint64_t this_round;
// After a sleep that brought no news, the thread stays awake for as long again. So on a busy machine its other work keeps half of its time.
static PER_THREAD uint64_t awake_until;

void wait_note_progress(void)
{
	this_round++;
	awake_until = 0;
}

// A long yield that no worker has judged yet counts against yielding, since an idle worker never will.
static bool yielding_works(const struct bells *bells)
{
	for (const struct bell *bell = bells->shared->workers; bell < bells->shared->workers + bells->workers; bell++)
		if (bell->no_yield || bell->lost_ns)
			return false;
	return true;
}

// Returns the bell of a worker that is awake, on that core if there is one, or NULL.
static struct bell *awake_worker(const struct bells *bells, uint32_t core)
{
	struct bell *found = NULL;
	for (struct bell *bell = bells->shared->workers; bell < bells->shared->workers + bells->workers; bell++)
		if (!bell->asleep && (!found || bell->core == core))
			found = bell;
	return found;
}

bool wait_may_spin(const struct bells *bells)
{
	return yielding_works(bells) && awake_worker(bells, 0);
}

// Returns the bell of a worker on this core that the yield has not run, or NULL.
static struct bell *yield(const struct bells *bells)
{
	uint32_t core = sched_getcpu() + 1;
	struct bell *bell = awake_worker(bells, core);
	bool shares_core = bell && bell->core == core;
	if (shares_core)
		atomic_compare_exchange_strong(&bell->yielded, &(uint32_t){0}, THREAD_YIELDS);
	uint64_t before = now_ns();
	sched_yield();
	uint64_t took = now_ns() - before;
	if (took > LONG_YIELD_NS)
		(bell ? bell : &bells->shared->workers[bells->last_rung])->lost_ns = MIN(took, UINT32_MAX);
	return shares_core && bell->yielded && !bell->asleep ? bell : NULL;
}

bool wait_yield(const struct bells *bells)
{
	return yielding_works(bells) && !yield(bells);
}

// Sleeps until there is news. A worker that is given wakes the thread in time, and else a timer does. The worker moves the
// futex before it looks for sleepers, and says that it sleeps before it looks at its bell, so one side always sees the other.
static void sleep_until_news(struct waiters *waiters, uint32_t seen, struct bell *worker)
{
	uint64_t before = now_ns();
	if (before < awake_until || waiters->news != seen)
		return;
	int saved = errno;
	if (worker)
		worker->yielded = THREAD_SLEEPS;
	waiters->sleeping = 1;
	long limit = worker ? WORKER_PATIENCE_NS : LONGEST_SLEEP_NS;
	if (!worker || !worker->asleep)
		REAL(syscall)(SYS_futex, &waiters->news, FUTEX_WAIT, seen, &(struct timespec){.tv_nsec = limit});
	errno = saved;
	if (waiters->news == seen) {
		uint64_t now = now_ns();
		awake_until = now + MIN(now - before, 2 * (uint64_t)limit);
	}
}

bool wait_on_empty(const struct bells *bells, struct empty_mark *mark)
{
	static _Atomic uint64_t threads;
	if (this_round >> ROUND_BITS == 0)
		this_round = (atomic_fetch_add(&threads, 1) + 1) << ROUND_BITS;

	struct waiters *waiters = &bells->shared->workers[0].waiters;
	bool again = atomic_load_explicit(&mark->round, memory_order_relaxed) == this_round;
	if (again) {
		this_round++;
		bool yields = yielding_works(bells);
		struct bell *not_run = yields ? yield(bells) : NULL;
		if (!yields || not_run)
			sleep_until_news(waiters, mark->news, not_run);
	}
	atomic_store_explicit(&mark->round, this_round, memory_order_relaxed);
	atomic_store_explicit(&mark->news, waiters->news, memory_order_relaxed);
	return again;
}
