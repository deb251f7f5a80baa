// Keeps a region's pages for as long as it is registered, as pinning does for a NIC.
//
// The daemon and the library reach a region through the process's page tables. So before the program
// gives registered pages back, they are moved to another address, where only their regions use them.
// They are unmapped when the last of those regions goes.
//
// This code runs inside malloc and inside other libraries' memory hooks. So it allocates with mmap, and
// has a socket of its own to each daemon. Its system calls pass by libc's wrappers, where those
// hooks would see them.

#include "memory/pages.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/socket.h>

#include "daemon/protocol.h"
#include "util/process.h"

enum { LOCKS = 16, PIECES_AT_ONCE = 512 };

// Pages that could not be kept are said to lie this far above their addresses, where every access fails.
static const uintptr_t NOWHERE = (uintptr_t)1 << 55;

// Pages of one region that lie side by side.
struct piece {
	struct interval now, registered;
	union {
		struct pages *pages;
		struct piece *next_free;
	};
	int protection;
	bool aside;  // the mapping is the library's
	bool copied; // the pages were copied there, and not moved
};

// A reader takes its own lock and a writer takes them all, so posting threads share no cache line.
// They are futexes, because libc calls the hooks as a thread ends, when ThreadSanitizer's mutexes no longer work.
enum { UNLOCKED, LOCKED, AWAITED };
static struct {
	_Alignas(64) _Atomic uint32_t state;
} locks[LOCKS];
static PER_THREAD unsigned lock_depth, first_lock, end_lock;

static _Atomic pid_t owner; // the process that has registered memory
static struct interval *all_pieces;
// By address, so that a parent and its child hold their common contexts in the same order.
static struct interval *sockets;
static struct piece *free_pieces;
static unsigned holds;

static void lock(unsigned first, unsigned end)
{
	if (lock_depth++ > 0)
		return;
	first_lock = first;
	end_lock = end;
	for (unsigned i = first; i < end; i++) {
		if (atomic_compare_exchange_strong(&locks[i].state, &(uint32_t){UNLOCKED}, LOCKED))
			continue;
		KEEP_ERRNO;
		while (atomic_exchange(&locks[i].state, AWAITED) != UNLOCKED)
			SYSCALL(futex, &locks[i].state, FUTEX_WAIT_PRIVATE, AWAITED, NULL);
	}
}

void pages_lock_to_read(void)
{
	static _Atomic unsigned threads;
	static PER_THREAD unsigned number;
	if (number == 0)
		number = ++threads;
	lock(number % LOCKS, number % LOCKS + 1);
}

void pages_lock_to_write(void)
{
	lock(0, LOCKS);
}

void pages_unlock(void)
{
	for (unsigned i = first_lock; lock_depth == 1 && i < end_lock; i++)
		if (atomic_exchange(&locks[i].state, UNLOCKED) == AWAITED)
			SYSCALL(futex, &locks[i].state, FUTEX_WAKE_PRIVATE, 1);
	lock_depth--;
}

// The regions so far are of the parent's memory. Another thread may have been changing their records.
static void forget_in_child(void)
{
	for (unsigned i = 0; i < LOCKS; i++)
		locks[i].state = UNLOCKED;
	owner = 0;
	all_pieces = sockets = NULL;
	free_pieces = NULL;
	holds = 0;
}

__attribute__((constructor)) static void follow_forks(void)
{
	pthread_atfork(NULL, NULL, forget_in_child);
}

void pages_add_socket(struct move_socket *socket)
{
	owner = getpid();
	interval_add(&sockets, &socket->among_all, (uintptr_t)socket, (uintptr_t)socket + 1);
}

void pages_remove_socket(struct move_socket *socket)
{
	interval_remove(&sockets, &socket->among_all);
}

// A daemon that has gone touches no memory, so a failure needs no handling.
static void tell(const struct move_socket *socket, struct page_move move)
{
	char answer;
	if (TEMP_FAILURE_RETRY(SYSCALL(sendto, socket->fd, &move, sizeof(move), MSG_NOSIGNAL, NULL, 0L)) > 0 && move.kind != PAGES_MOVED)
		TEMP_FAILURE_RETRY(SYSCALL(read, socket->fd, &answer, 1));
}

static void tell_all(uint32_t kind)
{
	for (struct interval *s = NULL; (s = interval_find(sockets, 0, UINT64_MAX, s));)
		tell(OWNER_OF(s, struct move_socket, among_all), (struct page_move){.kind = kind});
}

void pages_hold(void)
{
	pages_lock_to_write();
	if (holds++ == 0)
		tell_all(PAGES_HOLD);
}

void pages_resume(void)
{
	if (--holds == 0)
		tell_all(PAGES_RESUME);
	pages_unlock();
}

static struct piece *piece_in(uintptr_t start, uintptr_t end, const struct piece *after)
{
	return OWNER_OF(interval_find(all_pieces, start, end, after ? &after->now : NULL), struct piece, now);
}

static struct piece *next_of(const struct pages *pages, const struct piece *after)
{
	return OWNER_OF(interval_find(pages->pieces, 0, UINT64_MAX, after ? &after->registered : NULL), struct piece, registered);
}

static size_t length_of(const struct piece *p)
{
	return p->now.end - p->now.start;
}

static void free_piece(struct piece *p)
{
	p->next_free = free_pieces;
	free_pieces = p;
}

// Reports whether add_piece can be called once.
static bool reserve_piece(void)
{
	if (free_pieces)
		return true;
	struct piece *more = (void *)SYSCALL(mmap, NULL, PIECES_AT_ONCE * sizeof(*more), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0L);
	for (int i = 0; more != MAP_FAILED && i < PIECES_AT_ONCE; i++)
		free_piece(&more[i]);
	return more != MAP_FAILED;
}

static void add_piece(struct piece like, uintptr_t registered, uintptr_t now, size_t length)
{
	struct piece *p = free_pieces;
	free_pieces = p->next_free;
	*p = like;
	interval_add(&all_pieces, &p->now, now, now + length);
	interval_add(&p->pages->pieces, &p->registered, registered, registered + length);
}

static struct piece take_piece(struct piece *p)
{
	interval_remove(&all_pieces, &p->now);
	interval_remove(&p->pages->pieces, &p->registered);
	struct piece taken = *p;
	free_piece(p);
	return taken;
}

static void move_piece(struct piece *p, uintptr_t to, bool aside)
{
	struct piece old = take_piece(p);
	old.aside = aside;
	add_piece(old, old.registered.start, to, length_of(&old));
	if (old.pages->socket)
		tell(old.pages->socket, (struct page_move){
			.kind = PAGES_MOVED, .key = old.pages->key, .addr = old.registered.start, .length = length_of(&old), .to = to});
}

// Divides the pieces that lie on both sides of an address.
static void cut_at(uintptr_t addr)
{
	for (struct piece *p; (p = piece_in(addr, addr, NULL));) {
		if (!reserve_piece()) {
			pages_hold();
			move_piece(p, NOWHERE + p->now.start, false);
			pages_resume();
			continue;
		}
		struct piece old = take_piece(p);
		size_t head = addr - old.now.start;
		add_piece(old, old.registered.start, old.now.start, head);
		add_piece(old, old.registered.start + head, addr, length_of(&old) - head);
	}
}

static void move_range(uintptr_t start, uintptr_t end, uintptr_t to, bool aside)
{
	cut_at(start);
	cut_at(end);
	for (struct piece *p; (p = piece_in(start, end, NULL));)
		move_piece(p, to + (p->now.start - start), aside);
}

void pages_moved(uintptr_t start, uintptr_t end, uintptr_t to)
{
	move_range(start, end, to, false);
}

bool pages_add(struct pages *pages, uintptr_t start, size_t length, int protection)
{
	if (!reserve_piece())
		return false;
	add_piece((struct piece){.pages = pages, .protection = protection}, page_floor(start), page_floor(start),
		  page_ceiling(start + length) - page_floor(start));
	return true;
}

static void unmap_unused(uintptr_t start, uintptr_t end)
{
	while (start < end) {
		const struct piece *used = piece_in(start, end, NULL);
		uintptr_t gap_end = used ? used->now.start : end;
		if (start < gap_end)
			SYSCALL(munmap, start, gap_end - start);
		start = used ? used->now.end : end;
	}
}

void pages_remove(struct pages *pages)
{
	while (pages->pieces) {
		struct piece old = take_piece(next_of(pages, NULL));
		if (old.aside)
			unmap_unused(old.now.start, old.now.end);
	}
}

void pages_allow_writes(const struct pages *pages)
{
	for (struct piece *p = NULL; (p = next_of(pages, p));)
		p->protection = PROT_READ | PROT_WRITE;
}

void *pages_locate(const struct pages *pages, uintptr_t addr, size_t *length, int protection)
{
	const struct piece *p = OWNER_OF(interval_find(pages->pieces, addr, addr + 1, NULL), struct piece, registered);
	if (!p || (p->protection & protection) != protection || p->now.start >= NOWHERE)
		return NULL;
	*length = MIN(*length, p->registered.end - addr);
	return (void *)(p->now.start + (addr - p->registered.start));
}

bool pages_registered(uintptr_t start, uintptr_t end)
{
	// A child of a bare clone has run no fork handler.
	if (owner == 0 || lock_depth > 0 || start >= end || owner != getpid())
		return false;
	pages_lock_to_read();
	bool found = piece_in(start, MIN(end, NOWHERE), NULL) != NULL;
	pages_unlock();
	return found;
}

// Suggests an address far from those that the kernel chooses, since a program may count on a hole that it has just made.
static uintptr_t remote_address(size_t length)
{
	static uintptr_t used;
	uintptr_t lowest = page_floor((uintptr_t)&used / 4);
	uintptr_t address = lowest + used;
	used = (used + length) % lowest;
	return address;
}

static long copy_aside(uintptr_t start, size_t length, uintptr_t hint)
{
	long copy = SYSCALL(mmap, hint, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0L);
	// Unlike memcpy, this does not fault at a page that cannot be read.
	for (long done = 0, got = 1; copy != -1 && got > 0 && (size_t)done < length; done += got)
		got = SYSCALL(process_vm_readv, getpid(), &(struct iovec){(void *)(copy + done), length - done}, 1L,
			      &(struct iovec){(void *)(start + done), length - done}, 1L, 0L);
	return copy;
}

static void set_run_aside(struct pages *aside, uintptr_t start, uintptr_t end, bool copy) // NOLINT(misc-no-recursion): it halves the range
{
	size_t length = end - start;
	uintptr_t hint = remote_address(length);
	long to = -1;
	if (reserve_piece()) {
		if (!copy)
			to = SYSCALL(mremap, start, length, length, MREMAP_MAYMOVE | MREMAP_DONTUNMAP, hint);
		if (!copy && to == -1 && errno == EFAULT && length > (size_t)getpagesize()) { // one call moves only one mapping
			set_run_aside(aside, start, page_floor(start + length / 2), copy);
			set_run_aside(aside, page_floor(start + length / 2), end, copy);
			return;
		}
		copy = to == -1; // huge pages, for example, cannot be moved in this way
		if (copy)
			to = copy_aside(start, length, hint);
	}
	if (to != -1)
		add_piece((struct piece){.pages = aside, .aside = true, .copied = copy}, start, to, length);
	move_range(start, end, to != -1 ? (uintptr_t)to : NOWHERE + start, to != -1);
}

void pages_set_aside(struct pages *aside, uintptr_t start, uintptr_t end, bool copy)
{
	if (end > NOWHERE || !pages_registered(start, end)) // the kernel refuses so long a range
		return;
	pages_hold();
	for (const struct piece *p; start < end && (p = piece_in(start, end, NULL));) {
		uintptr_t run = MAX(start, p->now.start);
		for (start = run; start < end && (p = piece_in(start, start + 1, NULL));)
			start = MIN(end, p->now.end);
		set_run_aside(aside, run, start, copy);
	}
	pages_resume();
}

static void put_back(struct piece p)
{
	size_t length = length_of(&p);
	if (p.copied)
		SYSCALL(munmap, p.now.start, length);
	else
		SYSCALL(mremap, p.now.start, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, p.registered.start);
	move_range(p.now.start, p.now.end, p.registered.start, false);
}

// Until now aside has kept the pages, even if another library's hook has deregistered their regions meanwhile.
void pages_settle(struct pages *aside, bool given_back)
{
	if (!aside->pieces)
		return;
	pages_lock_to_write();
	if (!given_back) {
		pages_hold();
		while (aside->pieces)
			put_back(take_piece(next_of(aside, NULL)));
		pages_resume();
	}
	pages_remove(aside);
	pages_unlock();
}

void pages_protect(uintptr_t start, uintptr_t end, int keep, int add)
{
	if (!pages_registered(start, end))
		return;
	pages_lock_to_write();
	cut_at(start);
	cut_at(end);
	for (struct piece *p = NULL; (p = piece_in(start, end, p));)
		p->protection = (p->protection & keep) | add;
	pages_unlock();
}
