// What happens to a context whose daemon has gone.
//
// A program that spins on ibv_poll_cq makes no call in which it could be told, and would spin for
// ever. So each context has a thread that sleeps until the connection ends, and from then on does
// the one thing that a failed device must: it completes all work with a flush error.

#include "orphan.h"

#include <infiniband/verbs.h>
#include <poll.h>
#include <signal.h>
#include <string.h>

#include "process.h"

// Posting a receive tells nobody, so the rings are looked at this often.
enum { FLUSH_INTERVAL_MS = 100 };

static _Atomic unsigned threads;
static _Atomic pid_t threads_of;

// Completes as much of a work queue as its CQ has room for. This is the daemon's end of both
// rings, so it takes neither queue's lock.
static void flush_queue(const struct ring *wq, const struct ring *cq, struct ib_uverbs_wc wc)
{
	while (wq->shared && cq->shared) {
		uint32_t from = ring_consumer(wq);
		uint32_t to = ring_producer(cq);
		if (from == ring_producer(wq) || ring_full_at(cq, to))
			return;
		// Both kinds of work request begin with their ID.
		memcpy(&wc.wr_id, ring_slot(wq, from), sizeof(wc.wr_id));
		struct timespec wall;
		clock_gettime(CLOCK_REALTIME, &wall);
		*(struct completion *)ring_slot(cq, to) = (struct completion){wc, now_ns(), wall.tv_sec * 1000000000ULL + wall.tv_nsec};
		ring_set_consumer(wq, ring_next(wq, from));
		ring_set_producer(cq, ring_next(cq, to));
	}
}

static void flush_qp(void *record)
{
	const struct qp *qp = record;
	struct ib_uverbs_wc wc = {.status = IBV_WC_WR_FLUSH_ERR, .qp_num = qp->number, .port_num = 1};
	flush_queue(&qp->send.ring, &qp->send_cq->queue.ring, wc);
	wc.opcode = IBV_WC_RECV;
	flush_queue(&qp->recv.ring, &qp->recv_cq->queue.ring, wc);
}

static void *watch(void *argument)
{
	const struct watcher *watcher = argument;
	struct connection *c = watcher->connection;
	struct pollfd socket = {.fd = c->socket, .events = POLLRDHUP};
	if (TEMP_FAILURE_RETRY(poll(&socket, 1, -1)) < 0 || (socket.revents & POLLNVAL))
		return NULL;
	pthread_mutex_lock(&c->lock);
	while (!c->closed) {
		connection_lose(c);
		table_each(&watcher->objects->qps, flush_qp);
		pthread_mutex_unlock(&c->lock);
		poll(NULL, 0, FLUSH_INTERVAL_MS);
		pthread_mutex_lock(&c->lock);
	}
	pthread_mutex_unlock(&c->lock);
	return NULL;
}

int orphan_watch(struct watcher *watcher, struct connection *c, struct objects *objects)
{
	*watcher = (struct watcher){.connection = c, .objects = objects};
	pthread_attr_t attr;
	sigset_t all;
	sigfillset(&all);
	pthread_attr_init(&attr);
	int error = pthread_attr_setsigmask_np(&attr, &all); // the program's signals are for its own threads
	if (error == 0)
		error = pthread_create(&watcher->thread, &attr, watch, watcher);
	pthread_attr_destroy(&attr);
	if (error != 0) {
		notice("cannot start a thread (%s); check the limit on processes", strerrordesc_np(error));
		return -error;
	}
	pthread_setname_np(watcher->thread, "roced-watch");
	watcher->started = true;
	if (atomic_exchange(&threads_of, c->pid) != c->pid)
		threads = 0; // the count was a parent's
	threads++;
	return 0;
}

void orphan_stop(struct watcher *watcher)
{
	if (!watcher->started)
		return;
	threads--;
	pthread_join(watcher->thread, NULL);
}

unsigned orphan_threads(void)
{
	return threads;
}
