// What happens to a context whose daemon has gone.
//
// A program that spins on ibv_poll_cq would spin for ever. So the library does the one thing that
// a failed device must: it completes all work with a flush error. It does so in the poll itself.

#include "queues/flush.h"

#include <infiniband/verbs.h>
#include <poll.h>
#include <string.h>
#include <sys/syscall.h>

#include "util/process.h"

enum { LOOK_INTERVAL_MS = 250 };

// Completes as much of a work queue as its CQ has room for. This is the daemon's end of both
// rings, so it takes neither queue's lock.
static void flush_queue(const struct ring *wq, const struct ring *cq, struct ib_uverbs_wc wc)
{
	// First come the completions that the daemon had announced, if it got as far as freeing their slots.
	uint32_t announced = ring_header(cq)->announced;
	if (wq->shared && announced != 0 && ring_header(wq)->consumer >> 32 == announced)
		ring_set_producer(cq, announced & cq->mask);
	while (wq->shared && announced == 0) {
		uint32_t from = ring_consumer(wq);
		uint32_t to = ring_producer(cq);
		if (from == ring_producer(wq) || ring_full_at(cq, to))
			return;
		// Both kinds of work request begin with their ID.
		memcpy(&wc.wr_id, ring_slot(wq, from), sizeof(wc.wr_id));
		struct timespec wall;
		clock_gettime(CLOCK_REALTIME, &wall);
		*(struct completion *)ring_slot(cq, to) = (struct completion){.wc = wc, .stamp = {now_ns(), wall.tv_sec * 1000000000ULL + wall.tv_nsec}};
		ring_set_consumer(wq, ring_next(wq, from));
		ring_set_producer(cq, ring_next(cq, to));
	}
}

// An SRQ's receives go to the first of its QPs that is flushed.
static void flush_qp(void *record, void *polled)
{
	const struct qp *qp = record;
	struct ib_uverbs_wc wc = {.status = IBV_WC_WR_FLUSH_ERR, .qp_num = qp->number, .port_num = 1};
	if (qp->send_cq == polled)
		flush_queue(&qp->send.ring, &qp->send_cq->queue.ring, wc);
	wc.opcode = IBV_WC_RECV;
	if (qp->recv_cq == polled)
		flush_queue(qp->srq ? &qp->srq->ring : &qp->recv.ring, &qp->recv_cq->queue.ring, wc);
}

static void flush_xrc_srq(void *record, void *polled)
{
	const struct queue *srq = record;
	if (srq->xrc_cq == polled)
		flush_queue(&srq->ring, &srq->xrc_cq->queue.ring,
			    (struct ib_uverbs_wc){.status = IBV_WC_WR_FLUSH_ERR, .opcode = IBV_WC_RECV, .src_qp = srq->xrc_number, .port_num = 1});
}

// A raw call, since poll is a cancellation point.
static void ask_socket(struct connection *c)
{
	KEEP_ERRNO;
	struct pollfd socket = {.fd = c->first, .events = POLLRDHUP};
	if (REAL(syscall)(SYS_ppoll, &socket, 1, &(struct timespec){0}, NULL, 0) == 1 && !(socket.revents & POLLNVAL) && socket.fd == c->first)
		connection_lose(c);
}

// Only this CQ is flushed. Others may be another process's to poll.
bool flush_if_lost(struct context *context, struct cq *cq)
{
	struct connection *c = &context->connection;
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
	uint64_t now_ms = now.tv_sec * UINT64_C(1000) + now.tv_nsec / 1000000;
	uint64_t due = atomic_load_explicit(&context->next_look_ms, memory_order_relaxed);
	if (now_ms >= due) {
		context->next_look_ms = now_ms + LOOK_INTERVAL_MS;
		if (due != 0)
			ask_socket(c);
	}
	if (!c->lost || pthread_mutex_trylock(&c->lock) != 0)
		return false;
	for (bool again = cq->queue.ring.shared; again; again = atomic_exchange(&ring_header(&cq->queue.ring)->announced, 0) != 0) {
		table_each(&context->objects.qps, flush_qp, cq);
		table_each(&context->objects.srqs, flush_xrc_srq, cq);
	}
	pthread_mutex_unlock(&c->lock);
	return true;
}
