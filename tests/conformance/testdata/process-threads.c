// Threads, signals, limits and descriptors.

#include "process.h"

#include <sched.h>
#include <setjmp.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <sys/uio.h>

static void start(pthread_t *thread, void *(*run)(void *), void *argument)
{
	EQUAL(pthread_create(thread, NULL, run, argument), 0);
}

static void *join(pthread_t thread)
{
	void *result;
	EQUAL(pthread_join(thread, &result), 0);
	return result;
}

static void *outlive(void *first)
{
	join((pthread_t)first);
	copy_on_new_device();
	return NULL;
}

static void end_first_thread(void)
{
	pthread_t other;
	open_device();
	start(&other, outlive, (void *)pthread_self());
	pthread_exit(NULL);
}

CASE(process_ends_with_its_last_thread)
{
	IN_CHILD(end_first_thread());
}

static void *open_there(void *device)
{
	*(struct device *)device = open_device();
	return NULL;
}

CASE(device_outlives_the_thread_that_opened_it)
{
	struct device d;
	pthread_t opener;
	start(&opener, open_there, &d);
	join(opener);
	copy_on_new_qps(&d);
}

CASE(open_device_leaves_a_process_single_threaded)
{
	open_device();
	EQUAL(ERRNO_OF(unshare(CLONE_THREAD)), 0);
}

static _Atomic int slow_verbs;

static struct ibv_ah_attr absent_peer(void)
{
	struct ibv_ah_attr attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = GID_INDEX, .hop_limit = 1}};
	MUST(inet_pton(AF_INET6, "::ffff:" ABSENT_IPV4, &attr.grh.dgid) == 1);
	return attr;
}

static void *address_absent_peer(void *pd)
{
	struct ibv_ah_attr attr = absent_peer();
	slow_verbs++;
	MUST(!ibv_create_ah(pd, &attr) && errno == ETIMEDOUT);
	slow_verbs--;
	return NULL;
}

static void *connect_absent_peer(void *qp)
{
	struct ibv_qp_attr a = {.qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024, .dest_qp_num = 2, .ah_attr = absent_peer()};
	EQUAL(ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS), 0);
	a.qp_state = IBV_QPS_RTR;
	slow_verbs++;
	EQUAL(ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					    IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER), ETIMEDOUT);
	slow_verbs--;
	return NULL;
}

// If the verbs took turns, the two slow ones would hardly overlap, and at most a few others would run meanwhile.
CASE(slow_verb_holds_up_no_other_thread)
{
	struct device d = open_device();
	struct ibv_qp *qp = new_qp(&d, d.cq, NULL);
	pthread_t slow[2];
	start(&slow[0], address_absent_peer, d.pd);
	start(&slow[1], connect_absent_peer, qp);
	while (slow_verbs < 2)
		usleep(100);
	for (int i = 0; i < 20; i++) {
		usleep(1000);
		EQUAL(ibv_dealloc_pd(ibv_alloc_pd(d.context)), 0);
	}
	EQUAL(slow_verbs, 2);
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	MUST(ibv_query_qp(qp, &attr, IBV_QP_STATE, &init) == 0 && attr.qp_state == IBV_QPS_INIT);
	join(slow[0]);
	join(slow[1]);
	EQUAL(ibv_destroy_qp(qp), 0);
	close_device(&d);
}

static struct device waited_on;
static struct rdma_event_channel *waited_channel;

static int wait_for(int kind)
{
	struct ibv_cq *cq;
	void *context;
	struct ibv_async_event async;
	struct rdma_cm_event *event;
	if (!waited_channel) {
		waited_on = open_device();
		MUST(waited_channel = rdma_create_event_channel());
	}
	switch (kind) {
	case 0:
		return ERRNO_OF(ibv_get_cq_event(waited_on.channel, &cq, &context));
	case 1:
		return ERRNO_OF(ibv_get_async_event(waited_on.context, &async));
	case 2:
		return ERRNO_OF(rdma_get_cm_event(waited_channel, &event));
	default:
		return 0;
	}
}

enum { WAITS = 3 };

static sigjmp_buf landing;
static volatile sig_atomic_t jumps;

static void on_timer(__attribute__((unused)) int number)
{
	if (jumps && --jumps == 0)
		siglongjmp(landing, 1);
}

static void interrupt_often(int flags)
{
	timer_t timer;
	const struct timespec often = {.tv_nsec = 5 * 1000 * 1000};
	MUST(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_timer, .sa_flags = flags}, NULL) == 0);
	MUST(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1}, &timer) == 0);
	MUST(timer_settime(timer, 0, &(struct itimerspec){often, often}, NULL) == 0);
}

CASE(signal_interrupts_a_wait_and_no_other_verb)
{
	wait_for(WAITS);
	interrupt_often(0);
	for (int kind = 0; kind < WAITS; kind++)
		EQUAL(wait_for(kind), EINTR);
	for (int i = 0; i < 20; i++)
		copy_on_new_qps(&waited_on);
}

// With SA_RESTART, only the handler's jump ends the wait.
static void jump_out_of_waits(void)
{
	wait_for(WAITS);
	interrupt_often(SA_RESTART);
	for (volatile int kind = 0; kind < 2; kind++) {
		if (sigsetjmp(landing, 1) != 0)
			continue;
		jumps = 3;
		EQUAL(wait_for(kind), -1);
	}
	copy_on_new_qps(&waited_on);
	pthread_exit(NULL);
}

CASE(handler_jumps_out_of_a_wait)
{
	IN_CHILD(jump_out_of_waits());
}

static void *wait_there(void *kind)
{
	return (void *)(intptr_t)wait_for((int)(intptr_t)kind);
}

CASE(waiting_thread_is_cancelled)
{
	wait_for(WAITS);
	for (intptr_t kind = 0; kind < 2 * WAITS; kind++) {
		pthread_t waiter;
		start(&waiter, wait_there, (void *)(kind % WAITS));
		usleep(kind < WAITS ? 0 : 10000); // before it waits, or most likely while it does
		MUST(pthread_cancel(waiter) == 0 && join(waiter) == PTHREAD_CANCELED);
	}
	struct rdma_cm_id *id;
	EQUAL(bind_id(waited_channel, 7000, &id), 0);
	rdma_destroy_event_channel(waited_channel);
	EQUAL(bind_id(rdma_create_event_channel(), 7000, &id), 0);
	copy_on_new_qps(&waited_on);
}

CASE(descriptors_honour_their_flags)
{
	wait_for(WAITS);
	const int fds[WAITS] = {waited_on.channel->fd, waited_on.context->async_fd, waited_channel->fd};
	int set = epoll_create1(0);
	struct epoll_event event;
	EQUAL(fcntl(waited_on.context->cmd_fd, F_GETFD), FD_CLOEXEC);
	for (int kind = 0; kind < WAITS; kind++) {
		EQUAL(fcntl(fds[kind], F_GETFD), FD_CLOEXEC);
		EQUAL(fcntl(fds[kind], F_GETFL) & O_NONBLOCK, 0);
		MUST(fcntl(fds[kind], F_SETFL, O_NONBLOCK) == 0);
		EQUAL(wait_for(kind), EAGAIN);
		MUST(epoll_ctl(set, EPOLL_CTL_ADD, fds[kind], &(struct epoll_event){EPOLLIN | EPOLLET, {.u32 = kind}}) == 0);
	}
	EQUAL(epoll_wait(set, &event, 1, 0), 0);
	struct pair p = new_pair(&waited_on, waited_on.cq);
	for (int i = 0; i < 3; i++) {
		MUST(ibv_req_notify_cq(waited_on.cq, 0) == 0 && post_empty(p.a, IBV_WR_RDMA_WRITE, 0) == 0);
		MUST(epoll_wait(set, &event, 1, PATIENCE_MS) == 1 && event.data.u32 == 0);
		MUST(wait_for(0) == 0 && wait_for(0) == EAGAIN);
	}
}

static void set_limit(int resource, rlim_t value)
{
	MUST(setrlimit(resource, &(struct rlimit){value, value}) == 0);
}

CASE(every_other_number_is_the_programs)
{
	set_limit(RLIMIT_NOFILE, 1024);
	struct device d = open_device();
	int first = open("/dev/null", O_RDONLY);
	MUST(first > d.channel->fd);
	for (int fd = first + 1; fd < 1000; fd++)
		EQUAL(dup2(first, fd), fd);
	copy_on_new_qps(&d);
	MUST(close_range(first, ~0U, 0) == 0);
	copy_on_new_qps(&d);
	MUST(syscall(SYS_close_range, first, ~0U, 0) == 0);
	copy_on_new_qps(&d);
	EQUAL(open("/dev/null", O_RDONLY), first);
}

CASE(descriptors_with_high_numbers)
{
	set_limit(RLIMIT_NOFILE, 1100);
	for (int fd = 0; fd < 1050;)
		MUST((fd = open("/dev/null", O_RDONLY)) >= 0);
	copy_on_new_device();
}

CASE(device_on_the_standard_descriptors)
{
	IN_CHILD({
		closefrom(0);
		struct device d = open_device();
		static char text[PAGE];
		memset(text, 0xff, sizeof(text));
		struct iovec part = {text, sizeof(text)};
		MUST(d.context->cmd_fd <= STDERR_FILENO && writev(d.context->cmd_fd, &part, 1) == -1);
		copy_on_new_qps(&d);
	});
}

CASE(no_descriptor_to_spare)
{
	struct device d = open_device();
	union ibv_gid gid;
	set_limit(RLIMIT_NOFILE, 64);
	int last = -1;
	for (int fd = 0; fd >= 0; fd = open("/dev/null", O_RDONLY))
		last = fd;
	MUST(!ibv_create_comp_channel(d.context) && errno == EMFILE);
	EQUAL(ibv_query_gid(d.context, 1, GID_INDEX, &gid), 0);
	copy_on_new_qps(&d);
	MUST(close(last) == 0 && ibv_create_comp_channel(d.context));
}

CASE(tight_limits)
{
	set_limit(RLIMIT_NOFILE, 32);
	set_limit(RLIMIT_AS, 64 << 20);
	become_nobody();
	set_limit(RLIMIT_NPROC, 0);
	struct rlimit files;
	MUST(getrlimit(RLIMIT_FSIZE, &files) == 0 && setrlimit(RLIMIT_FSIZE, &(struct rlimit){0, files.rlim_max}) == 0);
	copy_on_new_device();
	MUST(setrlimit(RLIMIT_FSIZE, &files) == 0);
}

static void *copy_there(__attribute__((unused)) void *nothing)
{
	struct rdma_cm_id *id;
	copy_on_new_device();
	EQUAL(bind_id(rdma_create_event_channel(), 0, &id), 0);
	return NULL;
}

CASE(thread_with_a_small_stack)
{
	pthread_attr_t small;
	pthread_t thread;
	const long least = PTHREAD_STACK_MIN;
	MUST(pthread_attr_init(&small) == 0 && pthread_attr_setstacksize(&small, least > 32 << 10 ? least : 32 << 10) == 0);
	EQUAL(pthread_create(&thread, &small, copy_there, NULL), 0);
	join(thread);
}

CASE(short_send_from_memory_that_has_gone)
{
	struct device d = open_device();
	for (int way = 0; way < 2; way++) {
		struct pair p = new_pair(&d, d.cq);
		char *pages = new_pages(2 * PAGE);
		struct ibv_mr *mr = ibv_reg_mr(d.pd, pages, 2 * PAGE, ALL_ACCESS);
		MUST(mr && (way == 0 ? munmap(pages, 1) : mremap(pages, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, new_pages(PAGE)) == MAP_FAILED) == 0);
		EQUAL(transfer(p.a, IBV_WR_RDMA_WRITE, pages + 8, mr->lkey, pages + PAGE, mr->rkey, 8), IBV_WC_SUCCESS);
	}
}
