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
// And where a yield would give a whole time slice to some busy process, it sleeps instead.

#include "wait/wait.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/param.h>
#include <sys/syscall.h>

#include "queues/parcels.h"
#include "util/process.h"

enum {
	ROUND_BITS = 40,
	// Only a worker that is stopped or blocked has a turn this long. A shorter timer would cost more to set.
	TURN_PATIENCE_NS = 10 * 1000 * 1000,
	NAP_NS = 100 * 1000,
	SHORTEST_NAP_NS = 1000, // the kernel adds its timer slack
	BYTES_PER_NAP = 1 << 20, // more than a worker sends in that time
	BURST_POSTS = 4,
	BRIEF_WAIT_NS = 100 * 1000,
	// A yield that lasts this long has given a time slice to a busy process.
	CROWDED_NS = 1000 * 1000,
	// If another follows within TRIAL_NS, threads sleep where they would yield, for CROWDED_PAUSES times as long as it took.
	TRIAL_NS = 20 * 1000 * 1000,
	CROWDED_PAUSES = 50,
};

// The thread's own number is above ROUND_BITS, so that no two threads have a round in common.
static PER_THREAD uint64_t this_round;

static PER_THREAD uint64_t naps, posts_since_poll;

static _Atomic uint64_t crowded_until, trial_until;

void yield_core(void)
{
	uint64_t before = now_ns();
	sched_yield();
	uint64_t now = now_ns();
	if (now - before <= CROWDED_NS)
		return;
	if (before < trial_until)
		crowded_until = now + MIN(now - before, TRIAL_NS) * CROWDED_PAUSES;
	trial_until = MAX(now, crowded_until) + TRIAL_NS;
}

bool yield_may_look(uint64_t since)
{
	uint64_t now = now_ns();
	return now >= crowded_until && now - since < BRIEF_WAIT_NS;
}

bool yield_note_sends(uint64_t bytes)
{
	yield_note_progress();
	naps = bytes / BYTES_PER_NAP;
	return ++posts_since_poll >= BURST_POSTS;
}

void yield_note_poll(void)
{
	posts_since_poll = 0;
}

// The worker sets asleep before it ends the turns, so either it sees the wait or the thread sees it asleep.
static void await_turn_end(struct bell *bell)
{
	uint32_t awaited = atomic_fetch_or(&bell->turn, TURN_AWAITED) | TURN_AWAITED;
	if (bell->asleep)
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

// Returns the bell of a worker that spins on that core, or if need be on any, or NULL.
static struct bell *spinning_worker(const struct bells *bells, uint32_t core, bool anywhere)
{
	struct bell *found = NULL;
	for (struct bell *bell = bells->shared->workers; bell < bells->shared->workers + bells->workers; bell++)
		if (spins(bell) && (bell->core == core || (anywhere && !found && bell->core != 0)))
			found = bell;
	return found;
}

// The C library's nanosleep would make a poll a cancellation point.
static void nap(long nanoseconds)
{
	REAL(syscall)(SYS_nanosleep, &(struct timespec){.tv_nsec = nanoseconds}, NULL);
}

void yield_to_worker(const struct bells *bells)
{
	if (naps > 0) {
		naps--;
		nap(NAP_NS);
		return;
	}
	bool crowded = now_ns() < crowded_until;
	uint32_t core = sched_getcpu() + 1;
	struct bell *bell = spinning_worker(bells, core, crowded);
	if (bell && bell->core == core)
		bell->turn |= TURN_GIVEN | (parcels_welcome(bells) ? TURN_UNPACKS : 0);
	if (bell && crowded)
		bell->turn |= TURN_CROWDED;
	if (!crowded)
		yield_core();
	if (bell && (crowded || bell->turn != 0))
		await_turn_end(bell);
	else if (crowded)
		nap(SHORTEST_NAP_NS);
	parcels_unpack(bells, false);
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
	if (this_round >> ROUND_BITS == 0)
		this_round = (atomic_fetch_add(&threads, 1) + 1) << ROUND_BITS;

	bool again = atomic_load_explicit(empty_round, memory_order_relaxed) == this_round;
	if (again)
		this_round++;
	atomic_store_explicit(empty_round, this_round, memory_order_relaxed);
	if (!again)
		return false;
	bells_end_burst(bells);
	if (naps > 0 || any_worker(bells, yields))
		yield_to_worker(bells);
	return true;
}

bool yield_before_sleep(const struct bells *bells, uint64_t *since)
{
	bool first = *since == 0;
	if (first)
		*since = now_ns();
	bells_end_burst(bells);
	bool looks = any_worker(bells, spins) && yield_may_look(*since);
	if (looks && !first)
		yield_to_worker(bells);
	return looks;
}
