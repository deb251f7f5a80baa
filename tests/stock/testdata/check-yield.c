// When a thread that spins on its CQs gives way to a worker.

#include "check.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/syscall.h>

static _Atomic int yields;

// While fake_ms is not 0 it is the time, and a yield takes yield_ms.
static _Atomic long fake_ms, yield_ms;

// The library calls these in the place of libc's.
int sched_yield(void)
{
	yields++;
	fake_ms += yield_ms;
	return 0;
}

int clock_gettime(clockid_t clock, struct timespec *time)
{
	*time = (struct timespec){fake_ms / 1000, fake_ms % 1000 * 1000000};
	return fake_ms ? 0 : syscall(SYS_clock_gettime, clock, time);
}

static int yields_in_polls(struct ibv_cq **cqs, int count, int passes)
{
	struct ibv_wc wc;
	yields = 0;
	for (int i = 0; i < count * passes; i++)
		MUST(ibv_poll_cq(cqs[i % count], 1, &wc) == 0);
	return yields;
}

// The 32-bit words of the doorbell area.
enum { ASLEEP_WORD, YIELDS_WORD, CORE_WORD, TURN_WORD, DOZING_WORD, BURST_WORD, WORKER_WORDS = 0x2000 / 4, WORKERS = 32 };
enum { PARCEL_WORD = 0x400 / 4, TURN_AWAITED_BY_UNPACKER = 7, TURN_CROWDED = 8 };

static void *end_turn(void *turn_word)
{
	_Atomic uint32_t *turn = turn_word;
	while (*turn != TURN_AWAITED_BY_UNPACKER)
		usleep(100);
	*turn = 0;
	syscall(SYS_futex, turn, FUTEX_WAKE, 1);
	return NULL;
}

// Here a yield never gives the worker a turn, as between scheduling groups.
static void handing_over(struct ibv_cq *cq, _Atomic uint32_t *bell)
{
	int core = sched_getcpu();
	cpu_set_t only = {0};
	CPU_SET(core, &only);
	MUST(sched_setaffinity(0, sizeof only, &only) == 0);
	bell[ASLEEP_WORD] = 0;
	bell[CORE_WORD] = core + 2;
	MUST(yields_in_polls(&cq, 1, 10) >= 9 && bell[TURN_WORD] == 0);
	bell[ASLEEP_WORD] = 1;
	bell[CORE_WORD] = core + 1;
	MUST(yields_in_polls(&cq, 1, 10) == 10 && bell[TURN_WORD] == 0);

	// The thread stops waiting for a worker that never gives way.
	bell[ASLEEP_WORD] = 0;
	MUST(yields_in_polls(&cq, 1, 10) == 10 && bell[TURN_WORD] == TURN_AWAITED_BY_UNPACKER && bell[CORE_WORD] == 0);

	bool woken = false;
	for (int tries = 0; tries < 100 && !woken; tries++) {
		pthread_t worker;
		bell[TURN_WORD] = 0;
		bell[CORE_WORD] = core + 1;
		MUST(pthread_create(&worker, NULL, end_turn, (void *)&bell[TURN_WORD]) == 0);
		MUST(yields_in_polls(&cq, 1, 1) == 1 && pthread_join(worker, NULL) == 0);
		woken = bell[CORE_WORD] != 0;
	}
	MUST(woken);
	bell[CORE_WORD] = 0;
}

// Reports whether a thread that gives a turn makes a store that was left to it.
static bool unpacks(struct ibv_cq *cq, _Atomic uint32_t *bell, char *to)
{
	const struct {
		uint32_t state, length;
		uint64_t addr, bytes;
		char data[8];
	} parcel = {1, 24, (uintptr_t)to, 5, "12345678"};
	memcpy((void *)&bell[PARCEL_WORD], &parcel, sizeof parcel);
	bell[TURN_WORD] = 0;
	bell[CORE_WORD] = sched_getcpu() + 1;
	MUST(yields_in_polls(&cq, 1, 1) == 1);
	bool asked = bell[TURN_WORD] == TURN_AWAITED_BY_UNPACKER;
	MUST(asked == (atomic_exchange(&bell[PARCEL_WORD], 0) == 0));
	return asked;
}

static void parcels(struct ibv_cq *cq, _Atomic uint32_t *bell, char *registered)
{
	MUST(unpacks(cq, bell, registered + 1) && memcmp(registered, "\00012345\0", 7) == 0);
	MUST(munmap(new_pages(PAGE), PAGE) == 0 && unpacks(cq, bell, registered));
	MUST(mprotect(registered, PAGE, PROT_READ) == 0 && !unpacks(cq, bell, registered));
}

// A worker that preempts hears of a burst at its fourth post, and is woken when the thread begins to wait.
static void bursts(struct ibv_cq *cq, struct ibv_qp *qp, _Atomic uint32_t *bell)
{
	bell[YIELDS_WORD] = bell[BURST_WORD] = 0;
	for (int posts = 3; posts <= 4; posts++) {
		for (int i = 0; i < posts; i++) {
			bell[ASLEEP_WORD] = 1;
			MUST(bell[BURST_WORD] == 0 && post_empty(qp, IBV_WR_RDMA_WRITE, 0) == 0);
		}
		bell[DOZING_WORD] = 1;
		MUST(yields_in_polls(&cq, 1, 1) == 0 && bell[DOZING_WORD] == 1);
		MUST(yields_in_polls(&cq, 1, 1) == 0 && bell[DOZING_WORD] == 0);
	}
	MUST(bell[BURST_WORD] == 1);
	bell[YIELDS_WORD] = 1;
}

// With the daemon stopped, the check can play the first worker's part.
static void yielding(void)
{
	struct device d = open_device();
	struct ibv_cq *cqs[] = {d.cq, ibv_create_cq(d.context, 1, NULL, NULL, 0), ibv_create_cq(d.context, 1, NULL, NULL, 0)};
	struct pair p = new_pair(&d, d.cq);
	_Atomic uint32_t *bells = mmap(NULL, WORKERS * WORKER_WORDS * 4, PROT_READ | PROT_WRITE, MAP_SHARED, d.context->cmd_fd, 0);
	char *registered = new_pages(PAGE);
	MUST(bells != MAP_FAILED && ibv_reg_mr(d.pd, registered, PAGE, ALL_ACCESS));
	await_stopped_daemon();
	struct timespec start;
	clock_gettime(CLOCK_MONOTONIC, &start);
	fake_ms = (start.tv_sec + 1) * 1000;

	for (int i = 0; i < WORKERS; i++)
		bells[i * WORKER_WORDS + YIELDS_WORD] = bells[i * WORKER_WORDS + CORE_WORD] = 0;
	MUST(yields_in_polls(cqs, 1, 10) == 0);
	bells[YIELDS_WORD] = 1;
	MUST(yields_in_polls(cqs, 1, 10) == 10);
	post_receive(p.a, 0);
	MUST(yields_in_polls(cqs, 3, 10) == 9);
	for (int i = 0; i < 10; i++) {
		MUST(ibv_req_notify_cq(d.cq, 0) == 0 && yields_in_polls(cqs, 3, 1) == 0);
		MUST(post_empty(p.a, IBV_WR_RDMA_WRITE, 0) == 0 && yields_in_polls(cqs, 3, 1) == 0);
	}

	bursts(d.cq, p.a, bells);
	handing_over(d.cq, bells);
	parcels(d.cq, bells, registered);

	// After two yields that have lost the core for 2 ms each, there is none for 100 ms.
	yield_ms = 2;
	MUST(yields_in_polls(cqs, 1, 10) == 2);
	yield_ms = 0;
	fake_ms += 99;
	bells[CORE_WORD] = 1;
	MUST(yields_in_polls(cqs, 1, 10) == 0 && (bells[TURN_WORD] & TURN_CROWDED));
	fake_ms++;
	MUST(yields_in_polls(cqs, 1, 10) == 10);

	// A post that leaves 3 MiB in the queue turns the next three yields into naps.
	struct ibv_sge sge = {.length = 3 << 20};
	struct ibv_send_wr wr = {.opcode = IBV_WR_RDMA_WRITE, .sg_list = &sge, .num_sge = 1}, *bad;
	MUST(ibv_post_send(p.b, &wr, &bad) == 0 && yields_in_polls(cqs, 1, 10) == 6);
}

int main(int, char **argv)
{
	static const struct check checks[] = {{"yielding", yielding}};
	return run_checks(argv + 1, checks, COUNT(checks));
}
