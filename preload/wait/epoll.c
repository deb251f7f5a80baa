// Quiet events: completion events that reach a program's epoll loop without a system call.
//
// The daemon marks such an event in the CQ's arm word, and epoll_wait and read find it there. It
// still writes to the channel to wake a loop that sleeps, and for an event that nobody has taken in
// time. So a program that waits in any other way loses a millisecond, and never an event.
// While yielding works, the loop yields for a moment before it sleeps in the kernel.

#include "wait/epoll.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>

#include "device/files.h"
#include "util/process.h"
#include "wait/wait.h"

enum {
	// Each wait looks at every listed channel, so one that stays silent for so many waits leaves the list.
	MAX_LISTED = 256,
	IDLE_WAITS = 256,
	// After an overdue event, so many of a channel's events come through its descriptor.
	LOUD_ARMS = 256,
	WRITE_PATIENCE_MS = 100,
	SPIN_NS = 100 * 1000,
};

// An epoll set that holds completion channels.
struct listener {
	unsigned refs; // its file's and its channels'
	uint32_t number;
	bool heard;	  // the program sleeps on it through libc
	bool shared;	  // two threads have waited on it at once, which only the kernel can serve
	unsigned threads; // that are waiting
	bool sleeps;	  // one of them in the kernel
	unsigned waits, count, next;
	struct empty_mark empty;
	struct quiet_channel *listed[MAX_LISTED];
};

static pthread_mutex_t lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;

static void enter(void)
{
	pthread_mutex_lock(&lock);
}

static void leave(void)
{
	pthread_mutex_unlock(&lock);
}

// Leaves an event that has fired to the daemon.
static void unlist_at(struct listener *l, unsigned i)
{
	struct quiet_channel *channel = l->listed[i];
	l->listed[i] = l->listed[--l->count];
	*channel->arm &= ~ARM_QUIET;
	channel->cq->channel = NULL;
	channel->cq = NULL;
}

static void unlist(struct quiet_channel *channel)
{
	struct listener *l = channel->listener;
	for (unsigned i = 0; channel->cq; i++)
		if (l->listed[i] == channel)
			unlist_at(l, i);
}

static void stop_listening(void *listener)
{
	struct listener *l = listener;
	l->heard = false;
	while (l->count > 0)
		unlist_at(l, 0);
}

static void put(struct listener *l)
{
	if (--l->refs == 0)
		free(l);
}

static void release(void *listener)
{
	enter();
	stop_listening(listener);
	put(listener);
	leave();
}

static const struct file_ops listener_ops = {.forked = stop_listening, .release = release};

static void start_listening(int epoll_fd)
{
	static _Atomic uint32_t made;
	struct listener *l = calloc(1, sizeof(*l));
	if (!l)
		return;
	l->refs = 1;
	l->number = made++ % MAX_LISTENERS;
	if (!file_adopt(epoll_fd, &listener_ops, l))
		free(l);
}

static void follow_forks(void)
{
	pthread_atfork(enter, leave, leave);
}

// Chooses how the next event of a CQ comes, if it is armed.
static void set_quiet(_Atomic uint32_t *arm, bool quiet)
{
	uint32_t bits = *arm;
	if (!quiet)
		*arm &= ~ARM_QUIET;
	else if (bits & (ARM_ANY | ARM_SOLICITED))
		atomic_compare_exchange_strong(arm, &bits, bits | ARM_QUIET); // if that fails, the event has just come
}

void quiet_note_epoll(struct quiet_channel *channel, int epoll_fd, int operation, const struct epoll_event *event)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, follow_forks);
	if (!quiet_listens(epoll_fd))
		start_listening(epoll_fd);
	enter();
	struct listener *l = file_object(epoll_fd, &listener_ops);
	if (l && !channel->listener) {
		channel->listener = l;
		l->refs++;
	}
	channel->shared |= !l || l != channel->listener || (operation == EPOLL_CTL_ADD && channel->watched);
	channel->watched = !channel->shared && operation != EPOLL_CTL_DEL && (event->events & (EPOLLIN | EPOLLONESHOT | EPOLLEXCLUSIVE)) == EPOLLIN;
	if (channel->watched)
		channel->interest = *event;
	// Some loops take a channel out of the set and put it back for each request, so it stays listed meanwhile.
	channel->reported = false;
	if (channel->shared)
		unlist(channel);
	else if (channel->cq)
		set_quiet(channel->arm, channel->watched && !l->sleeps);
	leave();
}

static bool was_overdue(struct quiet_channel *channel, _Atomic uint32_t *arm)
{
	if (*arm & ARM_OVERDUE) {
		*arm &= ~ARM_OVERDUE;
		channel->loud_arms = LOUD_ARMS;
	}
	return channel->loud_arms > 0 && channel->loud_arms-- > 0;
}

uint32_t quiet_arming(struct quiet_channel *channel, struct quiet_cq *cq, uint64_t cq_name, uint32_t handle)
{
	struct listener *l = channel->listener;
	if (!l)
		return 0;
	_Atomic uint32_t *arm = &channel->bells->shared->arms[handle % MAX_CQS];
	enter();
	bool quiet = l->heard && !l->sleeps && channel->watched && (channel->cq ? channel->cq == cq : l->count < MAX_LISTED) &&
		     !was_overdue(channel, arm);
	if (quiet && !channel->cq) {
		l->listed[l->count++] = channel;
		cq->channel = channel;
		channel->cq = cq;
		channel->cq_name = cq_name;
		channel->arm = arm;
		channel->reported = false;
	}
	channel->armed_at = l->waits;
	leave();
	return quiet ? ARM_QUIET | l->number << ARM_LISTENER_SHIFT : 0;
}

bool quiet_take(struct quiet_channel *channel, int fd, uint64_t *cq_name)
{
	if (!channel->listener)
		return false;
	enter();
	bool taken = channel->cq && (atomic_fetch_and(channel->arm, ~(ARM_QUIET | ARM_FIRED)) & ARM_FIRED);
	bool promised = channel->reported;
	channel->reported = false;
	if (taken) {
		*cq_name = channel->cq_name;
		channel->cq->taken++;
	}
	leave();
	// The daemon has taken the event back, and a read that does not block could come before its write.
	if (promised && !taken)
		REAL(syscall)(SYS_ppoll, &(struct pollfd){.fd = fd, .events = POLLIN}, 1, &(struct timespec){.tv_nsec = WRITE_PATIENCE_MS * 1000000L}, NULL, 0);
	return taken;
}

void quiet_forget_cq(struct quiet_cq *cq)
{
	if (!cq->channel)
		return;
	enter();
	if (cq->channel) {
		cq->channel->reported = false;
		unlist(cq->channel);
	}
	leave();
}

void quiet_forget_channel(struct quiet_channel *channel)
{
	if (!channel->listener)
		return;
	enter();
	unlist(channel);
	put(channel->listener);
	leave();
}

bool quiet_listens(int epoll_fd)
{
	return file_object(epoll_fd, &listener_ops);
}

// A channel that was reported stays ready while the daemon moves its event to the descriptor.
static bool is_ready(const struct quiet_channel *channel)
{
	if (!channel->watched)
		return false;
	return channel->reported ? !(channel->interest.events & EPOLLET) : *channel->arm & ARM_FIRED;
}

static bool any_ready(const struct listener *l)
{
	for (unsigned i = 0; i < l->count; i++)
		if (is_ready(l->listed[i]))
			return true;
	return false;
}

// The daemon marks an event and then looks for a sleeper, so one of the two sees the other.
static bool may_sleep(struct listener *l)
{
	l->heard = !l->shared;
	if (any_ready(l))
		return false;
	for (unsigned i = 0; i < l->count; i++) {
		_Atomic uint32_t *loops = &l->listed[i]->bells->shared->workers[0].waiters.loops;
		if (!(*loops >> l->number & 1))
			*loops |= UINT32_C(1) << l->number;
	}
	return !any_ready(l);
}

static void unlist_idle(struct listener *l)
{
	for (unsigned i = l->count; i-- > 0;)
		if (l->waits - l->listed[i]->armed_at > IDLE_WAITS && !l->listed[i]->reported && !is_ready(l->listed[i]))
			unlist_at(l, i);
}

// Appends the ready channels to what the kernel gave. It goes on where it last ran out of room.
static int add_ready(struct listener *l, struct epoll_event *events, int from_kernel, int room)
{
	int count = from_kernel;
	for (unsigned left = l->count; left > 0 && count < room; left--) {
		l->next = l->next + 1 < l->count ? l->next + 1 : 0;
		struct quiet_channel *channel = l->listed[l->next];
		if (!is_ready(channel))
			continue;
		int same = 0;
		while (same < from_kernel && events[same].data.u64 != channel->interest.data.u64)
			same++;
		if (same == from_kernel) {
			events[count++] = (struct epoll_event){EPOLLIN, channel->interest.data};
			channel->reported = true;
		}
	}
	return count;
}

// One call of epoll_pwait.
struct wait {
	struct listener *listener;
	const sigset_t *mask; // for the kernel to wait with
	uint64_t spin_until;  // 0 until the thread first yields. From then on its signals are blocked
	sigset_t own_mask;
};

// Reports whether it has yielded, for which it lets go of the lock. A signal that comes meanwhile has to
// wait, so that it still interrupts the sleep that follows.
static bool spin(struct wait *w)
{
	struct bells *bells = w->listener->count > 0 ? w->listener->listed[0]->bells : NULL;
	if (!bells || !wait_may_spin(bells) || (w->spin_until != 0 && now_ns() > w->spin_until))
		return false;
	bells->refs++;
	leave();
	if (w->spin_until == 0) {
		sigset_t all;
		sigfillset(&all);
		pthread_sigmask(SIG_BLOCK, &all, &w->own_mask);
		w->mask = w->mask ? w->mask : &w->own_mask;
		w->spin_until = now_ns() + SPIN_NS;
	}
	bool yielded = wait_yield(bells);
	bells_put(bells);
	enter();
	return yielded;
}

// A loop that asks again and again with no timeout waits as one does that polls a CQ. This lets go of the lock.
static void note_empty(struct listener *l)
{
	struct bells *bells = l->listed[0]->bells;
	bells->refs++;
	leave();
	wait_on_empty(bells, &l->empty);
	bells_put(bells);
	enter();
}

// Returns NULL if the set has been closed. A thread that never comes back leaves the set to the kernel.
static struct listener *begin_wait(int epoll_fd)
{
	struct listener *l = file_object(epoll_fd, &listener_ops);
	if (!l)
		return NULL;
	l->refs++;
	if (l->threads++ > 0) {
		l->shared = true;
		stop_listening(l);
	}
	if (++l->waits % IDLE_WAITS == 0)
		unlist_idle(l);
	return l;
}

int quiet_wait(int epoll_fd, struct epoll_event *events, int room, int timeout, const sigset_t *mask)
{
	enter();
	struct wait w = {.listener = begin_wait(epoll_fd), .mask = mask};
	struct listener *l = w.listener;
	if (!l) {
		leave();
		return REAL(epoll_pwait)(epoll_fd, events, room, timeout, mask);
	}
	int count = 0;
	for (bool last = false; count == 0 && !last;) {
		bool sleeps = timeout != 0 && !any_ready(l) && !spin(&w) && may_sleep(l);
		l->sleeps = sleeps;
		leave();
		count = REAL(epoll_pwait)(epoll_fd, events, room, sleeps ? timeout : 0, sleeps ? w.mask : NULL);
		enter();
		l->sleeps = false;
		if (count >= 0)
			count = add_ready(l, events, count, room);
		last = sleeps || timeout == 0;
	}
	if (count != 0)
		wait_note_progress();
	else if (timeout == 0 && l->count > 0)
		note_empty(l);
	l->threads--;
	put(l);
	leave();
	if (w.spin_until != 0) {
		KEEP_ERRNO;
		pthread_sigmask(SIG_SETMASK, &w.own_mask, NULL);
	}
	return count;
}
