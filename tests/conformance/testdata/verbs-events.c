// Completion events in an epoll loop, which roced's library delivers without the channel's descriptor if it can.

#include "process.h"

#include <sys/epoll.h>

enum { ROUNDS = 100, LOOPS = 8 };

struct loop {
	int epoll;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct pair pair;
};

static void watch(struct loop *l, int operation, uint32_t events)
{
	EQUAL(epoll_ctl(l->epoll, operation, l->channel->fd, &(struct epoll_event){events, {.ptr = l}}), 0);
}

static int ready(int epoll, int timeout_ms)
{
	struct epoll_event events[4];
	return epoll_wait(epoll, events, COUNT(events), timeout_ms);
}

// The loop has slept once, as any has before its first event.
static void open_loop(struct loop *l, struct device *d, int epoll, uint32_t events)
{
	*l = (struct loop){epoll, ibv_create_comp_channel(d->context), NULL, {0}};
	MUST(l->channel && fcntl(l->channel->fd, F_SETFL, O_NONBLOCK) == 0);
	MUST(l->cq = ibv_create_cq(d->context, 8, l, l->channel, 0));
	l->pair = new_pair(d, l->cq);
	watch(l, EPOLL_CTL_ADD, events);
	EQUAL(ready(epoll, 1), 0);
}

static void arm_and_post(struct loop *l)
{
	MUST(ibv_req_notify_cq(l->cq, 0) == 0 && post_empty(l->pair.a, IBV_WR_RDMA_WRITE, 0) == 0);
}

// An event follows its completion, and comes before the next.
static void raise_event(struct loop *l)
{
	arm_and_post(l);
	next_success(l->cq, 0);
	EQUAL(post_empty(l->pair.a, IBV_WR_RDMA_WRITE, 0), 0);
	next_success(l->cq, 0);
}

static int take_event(struct loop *l)
{
	struct ibv_cq *cq;
	void *context;
	int error = ERRNO_OF(ibv_get_cq_event(l->channel, &cq, &context));
	if (error == 0) {
		MUST(cq == l->cq && context == l);
		ibv_ack_cq_events(cq, 1);
	}
	return error;
}

// This would hang if the count of events were wrong.
static void close_loop(struct loop *l)
{
	destroy_pair(l->pair);
	EQUAL(ibv_destroy_cq(l->cq), 0);
	EQUAL(ready(l->epoll, 2), 0);
	EQUAL(ibv_destroy_comp_channel(l->channel), 0);
}

CASE(event_is_ready_until_it_is_read)
{
	struct device d = open_device();
	struct loop l;
	open_loop(&l, &d, epoll_create1(0), EPOLLIN);
	for (int i = 0; i < ROUNDS; i++) {
		arm_and_post(&l);
		EQUAL(ready(l.epoll, PATIENCE_MS), 1);
		if (i % 10 == 9)
			usleep(800 + 4 * i); // about when roced gives up waiting for the read
		EQUAL(ready(l.epoll, 0), 1);
		EQUAL(take_event(&l), 0);
		EQUAL(ready(l.epoll, 0), 0);
		EQUAL(take_event(&l), EAGAIN);
		next_success(l.cq, 0);
	}
	raise_event(&l); // it goes with its CQ
	close_loop(&l);
}

// On a busy machine, many events are overdue before one is seen.
CASE(event_needs_no_descriptor)
{
	struct device d = open_device();
	struct loop l;
	bool quiet = false;
	open_loop(&l, &d, epoll_create1(0), EPOLLIN);
	for (int i = 0; i < (on_kernel_rxe ? ROUNDS : ROUNDS * ROUNDS) && !quiet; i++) {
		raise_event(&l);
		quiet = ready(l.epoll, 0) == 1 && !readable(l.channel->fd, 0);
		MUST(ready(l.epoll, PATIENCE_MS) == 1 && take_event(&l) == 0);
	}
	DIFFERS(quiet, true, false, "roced tells an epoll loop of an event up to 1 ms before the descriptor is readable");
}

CASE(event_reaches_any_other_way_of_waiting)
{
	struct device d = open_device();
	for (int way = 0; way < 4; way++) {
		struct loop l;
		open_loop(&l, &d, epoll_create1(0), EPOLLIN);
		arm_and_post(&l);
		if (way == 0)
			MUST(readable(l.channel->fd, PATIENCE_MS));
		if (way == 1)
			MUST(readable(l.epoll, PATIENCE_MS));
		if (way == 2)
			EQUAL(fcntl(l.channel->fd, F_SETFL, 0), 0);
		if (way == 3) {
			l.epoll = epoll_create1(0);
			watch(&l, EPOLL_CTL_ADD, EPOLLIN);
			EQUAL(ready(l.epoll, PATIENCE_MS), 1);
		}
		EQUAL(take_event(&l), 0);
		close_loop(&l);
	}
}

CASE(unread_events_add_up)
{
	struct device d = open_device();
	struct loop l;
	open_loop(&l, &d, epoll_create1(0), EPOLLIN);
	for (int i = 0; i < 3; i++)
		raise_event(&l);
	for (int i = 0; i < 3; i++) {
		EQUAL(ready(l.epoll, PATIENCE_MS), 1);
		EQUAL(take_event(&l), 0);
	}
	EQUAL(ready(l.epoll, 2), 0);
	close_loop(&l);
}

CASE(set_reports_only_what_it_holds)
{
	struct device d = open_device();
	for (int way = 0; way < 4; way++) {
		struct loop l;
		open_loop(&l, &d, epoll_create1(0), way == 3 ? EPOLLIN | EPOLLONESHOT : EPOLLIN);
		raise_event(&l);
		if (way == 0)
			watch(&l, EPOLL_CTL_DEL, 0);
		if (way == 1)
			watch(&l, EPOLL_CTL_MOD, 0);
		if (way == 2)
			MUST(close(l.epoll) == 0 && epoll_create1(0) == l.epoll);
		if (way == 3)
			EQUAL(ready(l.epoll, PATIENCE_MS), 1);
		EQUAL(ready(l.epoll, 0) + ready(l.epoll, 3), 0);
		MUST(readable(l.channel->fd, PATIENCE_MS) && take_event(&l) == 0);
		close_loop(&l);
	}
}

static void *serve_in_turn(void *device)
{
	int epoll = epoll_create1(0), served[LOOPS] = {0};
	struct loop loops[LOOPS];
	for (int i = 0; i < LOOPS; i++)
		open_loop(&loops[i], device, epoll, i % 2 ? EPOLLIN : EPOLLIN | EPOLLET);
	for (int i = 0; i < LOOPS; i++)
		arm_and_post(&loops[i]);
	for (int left = LOOPS * ROUNDS; left > 0; left--) {
		struct epoll_event event;
		EQUAL(epoll_pwait(epoll, &event, 1, PATIENCE_MS, NULL), 1);
		struct loop *l = event.data.ptr;
		EQUAL(take_event(l), 0);
		next_success(l->cq, 0);
		if (++served[l - loops] < ROUNDS)
			arm_and_post(l);
	}
	for (int i = 0; i < LOOPS; i++)
		close_loop(&loops[i]);
	return NULL;
}

CASE(each_thread_has_a_loop_of_many_channels)
{
	struct device d = open_device();
	pthread_t threads[3];
	for (size_t i = 0; i < COUNT(threads); i++)
		EQUAL(pthread_create(&threads[i], NULL, serve_in_turn, &d), 0);
	for (size_t i = 0; i < COUNT(threads); i++)
		EQUAL(pthread_join(threads[i], NULL), 0);
}
