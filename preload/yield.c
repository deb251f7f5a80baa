// A thread that spins on its CQs takes turns with a worker that shares its core.
//
// A thread's polls fall into rounds. Progress ends a round, and so does finding the same CQ empty
// twice, which is when the thread gives way. So a loop over several CQs does that once for each pass,
// and a program that polls until the CQ is empty and then waits for an event never does.
//
// A yield passes the core only within a scheduling group. Between groups, as with a systemd service, a
// container or an MPI rank, the kernel lets the thread spin for as long as the worker has worked.
// So a thread whose yield has not given the worker a turn sleeps until the worker has had one.
// On any core, it naps while its last post has left the worker plenty to do.

#include "yield.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>

#include "process.h"

enum {
	ROUND_BITS = 40,
	// Only a worker that is stopped or blocked has a turn this long. A shorter timer would cost more to set.
	TURN_PATIENCE_NS = 10 * 1000 * 1000,
	NAP_NS = 100 * 1000,
	BYTES_PER_NAP = 1 << 20, // more than a worker sends in that time
	BRIEF_WAIT_NS = 100 * 1000,
};

// The thread's own number is above ROUND_BITS, so that no two threads have a round in common.
static PER_THREAD uint64_t this_round;

static PER_THREAD uint64_t naps;

void yield_note_backlog(uint64_t bytes)
{
	naps = bytes / BYTES_PER_NAP;
}

// The worker sets asleep before it ends the turns, so either it sees the wait or the thread sees it asleep.
static void await_turn_end(struct bell *bell)
{
	const uint32_t awaited = TURN_GIVEN | TURN_AWAITED;
	uint32_t turn = TURN_GIVEN;
	if ((!atomic_compare_exchange_strong(&bell->turn, &turn, awaited) && turn != awaited) || bell->asleep)
		return;
	int saved = errno;
	if (REAL(syscall)(SYS_futex, &bell->turn, FUTEX_WAIT, awaited, &(struct timespec){.tv_nsec = TURN_PATIENCE_NS}) < 0 && errno == ETIMEDOUT)
		bell->core = 0;
	errno = saved;
}

static bool spins(const struct bell *bell)
{
	return bell->yields && !bell->asleep;
}

// Returns the bell of a worker that waits for the thread's core, or NULL.
static struct bell *worker_beside(const struct bells *bells)
{
	uint32_t core = sched_getcpu() + 1;
	for (unsigned i = 0; i < bells->workers; i++)
		if (bells->shared->workers[i].core == core && spins(&bells->shared->workers[i]))
			return &bells->shared->workers[i];
	return NULL;
}

static void give_way(const struct bells *bells)
{
	if (naps > 0) {
		naps--;
		// The C library's nanosleep would make a poll a cancellation point.
		REAL(syscall)(SYS_nanosleep, &(struct timespec){.tv_nsec = NAP_NS}, NULL);
		return;
	}
	struct bell *bell = worker_beside(bells);
	if (bell)
		bell->turn |= TURN_GIVEN;
	sched_yield();
	if (bell)
		await_turn_end(bell);
}

void yield_note_progress(void)
{
	this_round++;
}

static bool yields(const struct bell *bell)
{
	return atomic_load_explicit(&bell->yields, memory_order_relaxed);
}

static bool any_worker(const struct bells *bells, bool (*does)(const struct bell *))
{
	for (unsigned i = 0; i < bells->workers; i++)
		if (does(&bells->shared->workers[i]))
			return true;
	return false;
}

bool yield_on_empty(const struct bells *bells, _Atomic uint64_t *empty_round)
{
	static _Atomic uint64_t threads;
	if (naps == 0 && !any_worker(bells, yields))
		return false;
	if (this_round >> ROUND_BITS == 0)
		this_round = (atomic_fetch_add(&threads, 1) + 1) << ROUND_BITS;

	bool again = atomic_load_explicit(empty_round, memory_order_relaxed) == this_round;
	if (again)
		this_round++;
	atomic_store_explicit(empty_round, this_round, memory_order_relaxed);
	if (again)
		give_way(bells);
	return again;
}

bool yield_before_sleep(const struct bells *bells, uint64_t *since)
{
	if (!any_worker(bells, spins))
		return false;
	uint64_t now = now_ns();
	if (*since == 0)
		*since = now;
	else if (now - *since < BRIEF_WAIT_NS)
		give_way(bells);
	return now - *since < BRIEF_WAIT_NS;
}
