// How a thread waits in its polls and in epoll_wait, and the traffic by which the tests see the counters move.

#include "check.h"

#include <pthread.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <time.h>

static _Atomic int yields, signal_in_yield;
static bool clock_stands;

// The library calls these in the place of libc's.
int sched_yield(void)
{
	yields++;
	if (signal_in_yield)
		raise(signal_in_yield);
	return syscall(SYS_sched_yield);
}

int clock_gettime(clockid_t clock, struct timespec *time)
{
	*time = (struct timespec){1, 0};
	return clock_stands ? 0 : syscall(SYS_clock_gettime, clock, time);
}

static int yields_in_polls(struct ibv_cq **cqs, int count, int passes)
{
	struct ibv_wc wc;
	yields = 0;
	for (int i = 0; i < count * passes; i++)
		MUST(ibv_poll_cq(cqs[i % count], 1, &wc) == 0);
	return yields;
}

// With no traffic and no time, nothing says that the machine is busy.
static void yields_once_for_each_pass(void)
{
	struct device d = open_device();
	struct ibv_cq *cqs[] = {d.cq, ibv_create_cq(d.context, 1, NULL, NULL, 0), ibv_create_cq(d.context, 1, NULL, NULL, 0)};
	struct pair p = new_pair(&d, d.cq);
	clock_stands = true;
	MUST(yields_in_polls(cqs, 1, 10) == 9);
	post_receive(p.a, 0);
	MUST(yields_in_polls(cqs, 3, 10) == 9);
	for (int i = 0; i < 10; i++)
		MUST(ibv_req_notify_cq(d.cq, 0) == 0 && yields_in_polls(cqs, 3, 1) == 0);
	clock_stands = false;
}

static struct ibv_wc spin(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	while (ibv_poll_cq(cq, 1, &wc) == 0)
		continue;
	MUST(wc.status == IBV_WC_SUCCESS);
	return wc;
}

static void short_sends(void)
{
	struct device d = open_device();
	struct pair p = new_pair(&d, d.cq);
	int *words = (int *)new_pages(PAGE);
	struct ibv_mr *mr = ibv_reg_mr(d.pd, words, PAGE, ALL_ACCESS);
	struct ibv_sge from = {(uintptr_t)&words[0], sizeof(int), mr->lkey}, to = {(uintptr_t)&words[1], sizeof(int), mr->lkey};
	for (words[0] = 1; words[0] <= 500; words[0]++) {
		struct ibv_send_wr *bad, wr = {.sg_list = &from, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
		MUST(ibv_post_recv(p.b, &(struct ibv_recv_wr){.sg_list = &to, .num_sge = 1}, &(struct ibv_recv_wr *){0}) == 0);
		MUST(ibv_post_send(p.a, &wr, &bad) == 0);
		MUST(spin(d.cq).opcode + spin(d.cq).opcode == IBV_WC_SEND + IBV_WC_RECV && words[1] == words[0]);
	}
}

// Unsignalled WRITEs, each awaited in memory, and then a long one.
static void writes(void)
{
	enum { BYTES = 16 * PAGE };
	struct device d = open_device();
	struct pair p = new_pair(&d, d.cq);
	char *from = new_pages(2UL * BYTES), *to = from + BYTES;
	struct ibv_mr *mr = ibv_reg_mr(d.pd, from, 2UL * BYTES, ALL_ACCESS);
	struct ibv_sge sge = {(uintptr_t)from, 1, mr->lkey};
	struct ibv_send_wr *bad, wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE, .wr.rdma = {(uintptr_t)to, mr->rkey}};
	for (*from = 1; *from < 100; ++*from) {
		MUST(ibv_post_send(p.a, &wr, &bad) == 0);
		while (*(volatile char *)to != *from)
			MUST(ibv_poll_cq(d.cq, 1, &(struct ibv_wc){0}) == 0);
	}
	for (int i = 0; i < BYTES; i++)
		from[i] = (char)(i % 101);
	MUST(transfer(p.a, IBV_WR_RDMA_WRITE, from, mr->lkey, to, mr->rkey, BYTES) == IBV_WC_SUCCESS && memcmp(from, to, BYTES) == 0);
}

// A CQ with a channel of its own, in an epoll set.
struct source {
	struct ibv_cq *cq;
	struct ibv_qp *qp;
};

static struct source new_source(struct device *d, int epoll, int number)
{
	struct ibv_cq *cq = ibv_create_cq(d->context, 8, NULL, ibv_create_comp_channel(d->context), 0);
	MUST(cq && epoll_ctl(epoll, EPOLL_CTL_ADD, cq->channel->fd, &(struct epoll_event){EPOLLIN, {.u64 = number}}) == 0);
	return (struct source){cq, new_pair(d, cq).a};
}

static void raise_event(struct source s)
{
	MUST(ibv_req_notify_cq(s.cq, 0) == 0 && post_empty(s.qp, IBV_WR_RDMA_WRITE, 0) == 0);
}

static void take_event(struct source s)
{
	struct ibv_cq *cq;
	void *context;
	MUST(ibv_get_cq_event(s.cq->channel, &cq, &context) == 0 && cq == s.cq);
	ibv_ack_cq_events(cq, 1);
	spin(cq);
}

static void expect_only(int epoll, uint64_t number)
{
	struct epoll_event events[16];
	MUST(epoll_wait(epoll, events, COUNT(events), -1) == 1 && events[0].data.u64 == number);
}

// One channel is busy, and the others fall idle and come back.
static void epoll_names_each_event_once(void)
{
	struct device d = open_device();
	int epoll = epoll_create1(0);
	struct source sources[8];
	for (size_t i = 0; i < COUNT(sources); i++)
		sources[i] = new_source(&d, epoll, i);
	for (int round = 0; round < 3000; round++) {
		int i = random() % 50 ? 0 : random() % COUNT(sources);
		raise_event(sources[i]);
		expect_only(epoll, i);
		take_event(sources[i]);
	}
}

// A channel is out of the set from before its event until after it, or for a moment before it.
static void epoll_set_changes(void)
{
	struct device d = open_device();
	int epoll = epoll_create1(0);
	struct source s = new_source(&d, epoll, 0);
	for (int round = 1; round <= 600; round++) {
		bool event_meanwhile = round % 200 == 0;
		struct epoll_event interest = {EPOLLIN, {.u64 = round}};
		MUST(ibv_req_notify_cq(s.cq, 0) == 0 && epoll_ctl(epoll, EPOLL_CTL_DEL, s.cq->channel->fd, NULL) == 0);
		if (event_meanwhile)
			MUST(post_empty(s.qp, IBV_WR_RDMA_WRITE, 0) == 0 && epoll_wait(epoll, &(struct epoll_event){0}, 1, 5) == 0);
		MUST(epoll_ctl(epoll, EPOLL_CTL_ADD, s.cq->channel->fd, &interest) == 0);
		MUST(event_meanwhile || post_empty(s.qp, IBV_WR_RDMA_WRITE, 0) == 0);
		expect_only(epoll, round);
		take_event(s);
	}
}

static void epoll_without_timeout_yields(void)
{
	struct device d = open_device();
	int epoll = epoll_create1(0);
	struct source s = new_source(&d, epoll, 0);
	MUST(epoll_wait(epoll, &(struct epoll_event){0}, 1, 1) == 0 && ibv_req_notify_cq(s.cq, 0) == 0);
	clock_stands = true;
	yields = 0;
	for (int i = 0; i < 10; i++)
		MUST(epoll_wait(epoll, &(struct epoll_event){0}, 1, 0) == 0);
	clock_stands = false;
	MUST(yields == 9);
}

static void epoll_misses_no_other_descriptor(void)
{
	struct device d = open_device();
	int epoll = epoll_create1(0), other = eventfd(0, 0);
	struct source s = new_source(&d, epoll, 0);
	MUST(epoll_ctl(epoll, EPOLL_CTL_ADD, other, &(struct epoll_event){EPOLLIN, {.u64 = 1}}) == 0);
	for (int round = 1; round <= 300; round++) {
		struct epoll_event events[2];
		bool both = round % 30 == 0;
		raise_event(s);
		expect_only(epoll, 0);
		MUST(!both || eventfd_write(other, 1) == 0);
		int count = epoll_wait(epoll, events, COUNT(events), -1);
		MUST(count == 1 + both);
		MUST(!both || eventfd_read(other, &(eventfd_t){0}) == 0);
		take_event(s);
	}
}

static long close_by_libc(int fd)
{
	return syscall(SYS_close, fd);
}

static long close_unseen(int fd)
{
	return ((__typeof__(&syscall))dlsym(dlopen("libc.so.6", RTLD_NOW), "syscall"))(SYS_close, fd);
}

// Leaves an event pending on a channel whose epoll set is closed, and returns that set's number.
static int closed_epoll(struct device *d, long (*closer)(int))
{
	int epoll = epoll_create1(0);
	struct source s = new_source(d, epoll, 0);
	MUST(epoll_wait(epoll, &(struct epoll_event){0}, 1, 1) == 0);
	raise_event(s);
	expect_only(epoll, 0);
	MUST(closer(epoll) == 0);
	return epoll;
}

static void epoll_number_is_used_again(void)
{
	struct device d = open_device();
	long (*closers[])(int) = {close_by_libc, close_unseen};
	for (size_t i = 0; i < COUNT(closers); i++) {
		int fd = closed_epoll(&d, closers[i]);
		MUST(eventfd(0, 0) == fd && write(fd, &(uint64_t){1}, 8) == 8 && read(fd, &(uint64_t){0}, 8) == 8);
		fd = closed_epoll(&d, closers[i]);
		MUST(epoll_create1(0) == fd && epoll_wait(fd, &(struct epoll_event){0}, 1, 0) == 0);
	}
}

static void ignore(int)
{
}

static void signal_interrupts_epoll(void)
{
	struct device d = open_device();
	int epoll = epoll_create1(0);
	struct source s = new_source(&d, epoll, 0);
	struct ibv_qp *other = new_pair(&d, d.cq).a;
	signal(SIGUSR1, ignore);
	signal_in_yield = SIGUSR1;
	for (yields = 0; yields == 0;) {
		MUST(ibv_req_notify_cq(s.cq, 0) == 0 && post_empty(other, IBV_WR_RDMA_WRITE, 0) == 0); // which wakes the worker
		int count = epoll_wait(epoll, &(struct epoll_event){0}, 1, 5);
		MUST(yields > 0 ? count == -1 && errno == EINTR : count == 0);
		signal_in_yield = 0;
		int seen = yields;
		spin(d.cq);
		yields = seen;
		signal_in_yield = seen ? 0 : SIGUSR1;
	}
}

static _Atomic pid_t sleeper;

static void *sleep_on(void *epoll)
{
	sleeper = gettid();
	expect_only(*(int *)epoll, 0);
	return NULL;
}

static bool in_epoll(pid_t thread)
{
	char path[64];
	int number = -1;
	snprintf(path, sizeof(path), "/proc/self/task/%d/syscall", thread);
	FILE *file = fopen(path, "r");
	MUST(file);
	bool blocked = fscanf(file, "%d", &number) == 1;
	fclose(file);
	return blocked && number == SYS_epoll_pwait;
}

static void arming_beside_a_sleeper(void)
{
	struct device d = open_device();
	int epoll = epoll_create1(0);
	struct source s = new_source(&d, epoll, 0);
	pthread_t thread;
	MUST(pthread_create(&thread, NULL, sleep_on, &epoll) == 0);
	while (sleeper == 0 || !in_epoll(sleeper))
		usleep(100);
	raise_event(s);
	MUST(pthread_join(thread, NULL) == 0);
}

int main(int, char **argv)
{
	static const struct check checks[] = {
		{"yields-once-for-each-pass", yields_once_for_each_pass},
		{"short-sends", short_sends},
		{"writes", writes},
		{"epoll-names-each-event-once", epoll_names_each_event_once},
		{"epoll-set-changes", epoll_set_changes},
		{"epoll-without-timeout-yields", epoll_without_timeout_yields},
		{"epoll-misses-no-other-descriptor", epoll_misses_no_other_descriptor},
		{"epoll-number-is-used-again", epoll_number_is_used_again},
		{"signal-interrupts-epoll", signal_interrupts_epoll},
		{"arming-beside-a-sleeper", arming_beside_a_sleeper},
	};
	return run_checks(argv + 1, checks, COUNT(checks));
}
