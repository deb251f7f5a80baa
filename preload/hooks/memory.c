// The calls by which a program gives pages back, moves them, or takes away its own right to them.

#include "hooks/memory.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/shm.h>

#include "check/memory.h"
#include "memory/maps.h"
#include "memory/pages.h"
#include "memory/share.h"
#include "util/process.h"

// Older headers lack these.
enum { ADVICE_DONTNEED_LOCKED = 24, ADVICE_GUARD_INSTALL = 102 };

static long make(const struct memory_call *c)
{
	const long *a = c->a;
	if (!c->function)
		return REAL(syscall)(c->number, a[0], a[1], a[2], a[3], a[4], a[5]);
	return ((long (*)(long, long, long, long, long, long))c->function)(a[0], a[1], a[2], a[3], a[4], a[5]);
}

// Some of the functions return an int.
static bool failed(long result)
{
	return (int)result == -1;
}

static void tell_checker(const struct memory_call *c, uintptr_t start, size_t length, enum giving_back how)
{
	if (c->from_program)
		check_memory_given_back((void *)start, page_ceiling(length), how);
}

// An address that is not on a page boundary makes the call fail.
static void set_aside(struct pages *aside, uintptr_t start, size_t length, bool copy)
{
	KEEP_ERRNO;
	if (start == page_floor(start))
		pages_set_aside(aside, start, start + page_ceiling(length), copy);
}

static long settle(struct pages *aside, long result, bool given_back)
{
	KEEP_ERRNO;
	pages_settle(aside, given_back);
	return result;
}

static long discard(const struct memory_call *c, uintptr_t start, size_t length, enum giving_back how)
{
	struct pages aside = {0};
	// After munmap, another thread could already have mapped and registered the same addresses.
	if (how == BY_MUNMAP && start == page_floor(start))
		tell_checker(c, start, length, how);
	set_aside(&aside, start, length, how == BY_MADV_REMOVE);
	long result = make(c);
	bool given_back = !failed(result) || (c->number == SYS_madvise && errno == ENOMEM); // madvise passes over holes, and then fails
	if (given_back && how == BY_MADV_DONTNEED && aside.pieces)
		share_discard(start, start + page_ceiling(length));
	if (given_back && how != BY_MUNMAP)
		tell_checker(c, start, length, how);
	return settle(&aside, result, given_back);
}

static long advise(const struct memory_call *c)
{
	int advice = (int)c->a[2];
	if (advice == MADV_DONTNEED || advice == ADVICE_DONTNEED_LOCKED || advice == ADVICE_GUARD_INSTALL)
		return discard(c, c->a[0], c->a[1], BY_MADV_DONTNEED);
	return advice == MADV_REMOVE ? discard(c, c->a[0], c->a[1], BY_MADV_REMOVE) : make(c);
}

// Pages that move with their mapping stay the region's, and the program still sees them.
static long remap(const struct memory_call *c)
{
	uintptr_t start = c->a[0];
	size_t length = page_ceiling(c->a[1]);
	size_t new_length = page_ceiling(c->a[2]);
	size_t kept = MIN(length, new_length);
	int flags = (int)c->a[3];
	struct pages aside = {0};
	set_aside(&aside, start + kept, length - kept, false);
	if (flags & MREMAP_FIXED)
		set_aside(&aside, c->a[4], new_length, false);
	bool may_move = (flags & MREMAP_MAYMOVE) && pages_registered(start, start + kept);
	if (may_move)
		pages_hold();
	long result = make(c);
	KEEP_ERRNO;
	bool moved = !failed(result) && (uintptr_t)result != start;
	if (may_move && moved)
		pages_moved(start, start + kept, result);
	if (may_move)
		pages_resume();
	if (moved)
		tell_checker(c, start, length, BY_MREMAP);
	else if (!failed(result) && kept < length)
		tell_checker(c, start + kept, length - kept, BY_MREMAP);
	if (moved && (flags & MREMAP_FIXED))
		tell_checker(c, result, new_length, BY_MREMAP);
	return settle(&aside, result, !failed(result));
}

static long protect(const struct memory_call *c)
{
	uintptr_t start = c->a[0];
	uintptr_t end = start + page_ceiling(c->a[1]);
	// A protection key can deny a thread what the mapping allows.
	int protection = c->number == SYS_pkey_mprotect && (int)c->a[3] > 0 ? PROT_NONE : (int)c->a[2];
	if (start == page_floor(start))
		pages_protect(start, end, protection, PROT_NONE);
	long result = make(c);
	if (!failed(result))
		pages_protect(start, end, protection, protection);
	return result;
}

static long set_break(const struct memory_call *c)
{
	if ((c->number == SYS_SBRK ? c->a[0] >= 0 : c->a[0] == 0) || !pages_registered(0, UINT64_MAX))
		return make(c);
	uintptr_t old = SYSCALL(brk, 0L);
	uintptr_t wanted = page_ceiling(c->number == SYS_SBRK ? old + c->a[0] : (uintptr_t)c->a[0]);
	struct pages aside = {0};
	if (wanted < old)
		set_aside(&aside, wanted, old - wanted, false);
	long result = make(c);
	return settle(&aside, result, (uintptr_t)SYSCALL(brk, 0L) < old);
}

static long attach_segment(const struct memory_call *c)
{
	struct shmid_ds segment = {0};
	if (!(c->a[2] & SHM_REMAP) || SYSCALL(shmctl, c->a[0], IPC_STAT, &segment) < 0)
		return make(c);
	return discard(c, c->a[2] & SHM_RND ? page_floor(c->a[1]) : (uintptr_t)c->a[1], segment.shm_segsz, BY_MMAP);
}

struct segment {
	uintptr_t start;
	struct pages aside;
};

static bool set_segment_aside(const struct mapping *m, void *argument)
{
	struct segment *s = argument;
	if (m->start - m->offset == s->start && strncmp(m->name, "/SYSV", strlen("/SYSV")) == 0)
		pages_set_aside(&s->aside, m->start, m->end, false);
	return true;
}

static long detach_segment(const struct memory_call *c)
{
	struct segment s = {.start = c->a[0]};
	if (pages_registered(s.start, UINT64_MAX)) {
		KEEP_ERRNO;
		maps_each(set_segment_aside, &s);
	}
	long result = make(c);
	return settle(&s.aside, result, !failed(result));
}

long memory_call(const struct memory_call *call)
{
	const long *a = call->a;
	switch (call->number) {
	case SYS_munmap:
		return discard(call, a[0], a[1], BY_MUNMAP);
	case SYS_mmap:
		return (a[3] & (MAP_FIXED | MAP_FIXED_NOREPLACE)) == MAP_FIXED ? discard(call, a[0], a[1], BY_MMAP) : make(call);
	case SYS_madvise:
		return advise(call);
	case SYS_mremap:
		return remap(call);
	case SYS_mprotect:
	case SYS_pkey_mprotect:
		return protect(call);
	case SYS_brk:
	case SYS_SBRK:
		return set_break(call);
	case SYS_shmat:
		return attach_segment(call);
	case SYS_shmdt:
		return detach_segment(call);
	default:
		return make(call);
	}
}

#ifdef __x86_64__
#define FIRST_VERSION "GLIBC_2.2.5"
#else
#define FIRST_VERSION "GLIBC_2.17"
#endif

// UCX, Open MPI and libfabric patch the code that dlsym gives for these names, and that must be libc's,
// which free calls too. So each hook has the version that programs ask for, but not as its default
// version, and dlsym passes over it. Arguments that a function does not have are passed on unread.
#define MEMORY_HOOK(name, version, number, next)                                                   \
	HOOK long name##_hook(long a, long b, long c, long d, long e, long f)                      \
	{                                                                                          \
		return memory_call(&(struct memory_call){number, {a, b, c, d, e, f}, REAL(next), true}); \
	}                                                                                          \
	__asm__(".symver " #name "_hook, " #name "@" version)

MEMORY_HOOK(munmap, FIRST_VERSION, SYS_munmap, munmap);
MEMORY_HOOK(mmap, FIRST_VERSION, SYS_mmap, mmap);
MEMORY_HOOK(mmap64, FIRST_VERSION, SYS_mmap, mmap);
MEMORY_HOOK(madvise, FIRST_VERSION, SYS_madvise, madvise);
MEMORY_HOOK(mremap, FIRST_VERSION, SYS_mremap, mremap);
MEMORY_HOOK(mprotect, FIRST_VERSION, SYS_mprotect, mprotect);
MEMORY_HOOK(pkey_mprotect, "GLIBC_2.27", SYS_pkey_mprotect, pkey_mprotect);
MEMORY_HOOK(brk, FIRST_VERSION, SYS_brk, brk);
MEMORY_HOOK(sbrk, FIRST_VERSION, SYS_SBRK, sbrk);
MEMORY_HOOK(shmat, FIRST_VERSION, SYS_shmat, shmat);
MEMORY_HOOK(shmdt, FIRST_VERSION, SYS_shmdt, shmdt);
