// What happens to a context whose daemon has gone.
//
// A program that spins on ibv_poll_cq would spin for ever. So the library does the one thing that
// a failed device must: it completes all work with a flush error. It does so in the poll itself.
// Only where the stock provider polls does that take a thread.

#include "queues/flush.h"

#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

#include "util/process.h"

enum { LOOK_INTERVAL_MS = 250 };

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

// The one CQ that a poll flushes, or NULL for all. Other CQs may be another process's to poll.
static PER_THREAD const struct cq *polled;

// An SRQ's receives go to the first of its QPs that is flushed.
static void flush_qp(void *record)
{
	const struct qp *qp = record;
	struct ib_uverbs_wc wc = {.status = IBV_WC_WR_FLUSH_ERR, .qp_num = qp->number, .port_num = 1};
	if (!polled || qp->send_cq == polled)
		flush_queue(&qp->send.ring, &qp->send_cq->queue.ring, wc);
	wc.opcode = IBV_WC_RECV;
	if (!polled || qp->recv_cq == polled)
		flush_queue(qp->srq ? &qp->srq->ring : &qp->recv.ring, &qp->recv_cq->queue.ring, wc);
}

static bool flush(const struct watcher *watcher, const struct cq *cq)
{
	struct connection *c = watcher->connection;
	if (!c->lost || pthread_mutex_trylock(&c->lock) != 0)
		return false;
	polled = cq;
	table_each(&watcher->objects->qps, flush_qp);
	pthread_mutex_unlock(&c->lock);
	return true;
}

// A raw call, since poll is a cancellation point.
static void ask_socket(struct connection *c)
{
	int saved = errno;
	struct pollfd socket = {.fd = c->first, .events = POLLRDHUP};
	if (REAL(syscall)(SYS_ppoll, &socket, 1, &(struct timespec){0}, NULL, 0) == 1 && !(socket.revents & POLLNVAL) && socket.fd == c->first)
		connection_lose(c);
	errno = saved;
}

bool orphan_look(struct watcher *watcher, const struct cq *cq)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
	uint64_t now_ms = now.tv_sec * UINT64_C(1000) + now.tv_nsec / 1000000;
	uint64_t due = atomic_load_explicit(&watcher->next_look_ms, memory_order_relaxed);
	if (now_ms >= due) {
		watcher->next_look_ms = now_ms + LOOK_INTERVAL_MS;
		if (due != 0)
			ask_socket(watcher->connection);
	}
	return flush(watcher, cq);
}

// Reports whether the program's own threads have all ended. The first one then stays as a zombie.
static bool left_alone(const struct watcher *watcher)
{
	enum { FIELDS_FROM_STATE_TO_THREADS = 17 };
	char text[512] = "";
	const char *field = REAL(pread)(watcher->status, text, sizeof(text) - 1, 0) > 0 ? strrchr(text, ')') : NULL;
	if (!field || strncmp(field, ") Z", strlen(") Z")) != 0)
		return false;
	for (int i = 0; field && i <= FIELDS_FROM_STATE_TO_THREADS; i++)
		field = strchr(field + 1, ' ');
	return field && strtoul(field, NULL, 10) <= 1 + threads;
}

static void *watch(void *argument)
{
	const struct watcher *watcher = argument;
	while (!left_alone(watcher)) {
		struct pollfd stop = {.fd = watcher->stop, .events = POLLIN};
		if (poll(&stop, 1, LOOK_INTERVAL_MS) == 1 && stop.fd == watcher->stop)
			break;
		ask_socket(watcher->connection);
		flush(watcher, NULL);
	}
	threads--;
	return NULL;
}

static int start_thread(struct watcher *watcher)
{
	pthread_attr_t attr;
	sigset_t all;
	sigfillset(&all);
	pthread_attr_init(&attr);
	int error = pthread_attr_setsigmask_np(&attr, &all); // the program's signals are for its own threads
	if (error == 0)
		error = pthread_create(&watcher->thread, &attr, watch, watcher);
	pthread_attr_destroy(&attr);
	if (error != 0)
		notice("cannot start a thread (%s); check the limit on processes", strerrordesc_np(error));
	else
		pthread_setname_np(watcher->thread, "roced-watch");
	return -error;
}

int orphan_watch(struct watcher *watcher)
{
	pid_t pid = watcher->connection->pid;
	if (!watcher->needs_thread || watcher->thread_of == pid)
		return 0;
	int result = fd_make_private(&watcher->stop, eventfd(0, EFD_CLOEXEC), FD_LOST_BY_CHILD);
	if (result < 0)
		return result;
	// Without /proc, the thread keeps a process whose first thread has called pthread_exit.
	fd_make_private(&watcher->status, REAL(open)("/proc/self/stat", O_RDONLY | O_CLOEXEC), FD_LOST_BY_CHILD);
	if (atomic_exchange(&threads_of, pid) != pid)
		threads = 0; // the count was a parent's
	threads++;
	result = start_thread(watcher);
	if (result == 0) {
		watcher->thread_of = pid;
		return 0;
	}
	threads--;
	fd_close_private(&watcher->stop);
	fd_close_private(&watcher->status);
	return result;
}

void orphan_stop(struct watcher *watcher)
{
	if (watcher->thread_of != getpid())
		return;
	eventfd_write(watcher->stop, 1);
	pthread_join(watcher->thread, NULL);
	fd_close_private(&watcher->stop);
	fd_close_private(&watcher->status);
}

unsigned orphan_threads(void)
{
	return threads_of == getpid() ? threads : 0;
}
