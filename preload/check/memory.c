// Which registered memory the program has given back. Its region goes on using the old
// pages, which is seldom what the program means.

#include "check/memory.h"

#include <dlfcn.h>
#include <pthread.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "check/link.h"
#include "check/sites.h"

enum { MAX_LOSSES = 1024 };

// The part of a region that was given back. If there are several parts, it is the longest.
struct loss {
	const void *context;
	uint32_t key;
	bool mapped; // the pages are the same, so an allocation makes the region sound again
	uint64_t start, end, iova;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct interval *by_range, *by_handle;
static _Atomic size_t region_count;
static struct loss losses[MAX_LOSSES];
static _Atomic size_t loss_count;

// AddressSanitizer's, if the program has it.
static void *(*find_poison)(const void *start, size_t length);
static size_t (*free_stack)(const void *address, void **stack, size_t size, int *thread);
static size_t (*block_length)(const void *block);
static int (*owns_block)(const void *block);

static void enter(void)
{
	check_inside++;
	pthread_mutex_lock(&lock);
}

static void leave(void)
{
	pthread_mutex_unlock(&lock);
	check_inside--;
}

static struct loss *loss_of(const void *context, uint32_t key)
{
	for (size_t i = 0; i < loss_count; i++)
		if (losses[i].key == key && losses[i].context == context)
			return &losses[i];
	return NULL;
}

static void forget(struct loss *loss)
{
	if (loss)
		*loss = losses[--loss_count];
}

static void lose(const struct followed_region *region, uint64_t start, uint64_t end, enum giving_back how)
{
	struct loss next = {region->context, region->key, how == BY_FREE, start, end, 0};
	struct loss *loss = loss_of(region->context, region->key);
	if (loss && !loss->mapped && !next.mapped && loss->start <= end && start <= loss->end) {
		next.start = MIN(start, loss->start);
		next.end = MAX(end, loss->end);
	}
	uint64_t length = next.end - next.start;
	if (loss ? length < loss->end - loss->start || (length == loss->end - loss->start && !loss->mapped) : loss_count == MAX_LOSSES)
		return;
	next.iova = region->iova + (next.start - region->start);
	if (check_ask((struct check_message){.kind = CHECK_LOST, .site = check_site(), .context = next.context,
					     .lost = {.addr = next.start, .length = length, .key = next.key, .how = how}}))
		*(loss ? loss : &losses[loss_count++]) = next;
}

// An on-demand region follows the address space, so only a sanitizer's word on freed memory counts against it.
static bool suffers(const struct followed_region *region, enum giving_back how)
{
	return !(region->access & IB_UVERBS_ACCESS_ON_DEMAND) || (find_poison && how == BY_FREE && region->length != UINT64_MAX);
}

// A region may be rounded to pages, and so hold the ends of other blocks, whose lives are their own.
// Without a sanitizer, whose freed blocks stay unused, only a block in which the region begins counts.
bool check_memory_given_back(const void *address, size_t length, enum giving_back how)
{
	if (region_count == 0 || check_inside)
		return false;
	uint64_t start = (uintptr_t)address;
	uint64_t end = start + length;
	uint64_t page = getpagesize();
	uint64_t from = 0;
	if (!find_poison && (how == BY_FREE || how == BY_FREE_AND_UNMAP))
		from = length < page ? start : start / page * page;
	bool hit = false;
	KEEP_ERRNO;
	enter();
	for (struct interval *i = NULL; (i = interval_find(by_range, start, end, i));) {
		const struct followed_region *r = OWNER_OF(i, struct followed_region, range);
		if (r->start >= from && r->length > 0 && suffers(r, how)) {
			lose(r, MAX(start, r->start), MIN(end, r->start + r->length), how);
			hit = true;
		}
	}
	leave();
	return hit;
}

// A cache of registrations rightly keeps a region across free and malloc, for as long as the pages stay.
static void allocated(const void *address, size_t length)
{
	if (loss_count == 0 || check_inside)
		return;
	enter();
	for (size_t i = loss_count; i-- > 0;) {
		struct loss *loss = &losses[i];
		if (loss->mapped && loss->start < (uintptr_t)address + length && (uintptr_t)address < loss->end) {
			check_ask((struct check_message){.kind = CHECK_LOST, .context = loss->context, .lost.key = loss->key});
			forget(loss);
		}
	}
	leave();
}

static void sanitizer_frees(const void *block)
{
	if (region_count > 0 && owns_block(block))
		check_memory_given_back(block, block_length(block), BY_FREE);
}

// The regions are in the parent's memory.
static void in_child(void)
{
	lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	by_range = by_handle = NULL;
	region_count = 0;
	loss_count = 0;
}

static void install_hooks(void)
{
	pthread_atfork(NULL, NULL, in_child);
	static const struct heap_observer observer = {check_memory_given_back, allocated};
	__typeof__(&roced_heap_observe) observe = dlsym(RTLD_DEFAULT, HEAP_OBSERVE);
	if (observe)
		observe(&observer);

	// A sanitizer has the allocator to itself, and hooks of its own.
	int (*install)(__typeof__(&allocated), __typeof__(&sanitizer_frees)) = dlsym(RTLD_DEFAULT, "__sanitizer_install_malloc_and_free_hooks");
	block_length = dlsym(RTLD_DEFAULT, "__sanitizer_get_allocated_size");
	owns_block = dlsym(RTLD_DEFAULT, "__sanitizer_get_ownership");
	free_stack = dlsym(RTLD_DEFAULT, "__asan_get_free_stack");
	find_poison = dlsym(RTLD_DEFAULT, "__asan_region_is_poisoned");
	if (find_poison)
		install(allocated, sanitizer_frees);
	dlerror(); // the failed lookups are not the program's
}

void check_memory_start(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, install_hooks);
}

void check_memory_add(const void *context, uint32_t handle, uint32_t key, const struct ib_uverbs_reg_mr *region)
{
	enter();
	struct followed_region *r = malloc(sizeof(*r));
	if (r) {
		uint64_t iova = region->access_flags & IB_UVERBS_ACCESS_ZERO_BASED ? 0 : region->hca_va;
		*r = (struct followed_region){.start = region->start, .length = region->length, .iova = iova, .context = context, .key = key, .access = region->access_flags};
		interval_add(&by_range, &r->range, r->start, r->start + r->length);
		interval_add(&by_handle, &r->handle, handle, handle + UINT64_C(1));
		region_count++;
	}
	leave();
}

struct followed_region check_memory_remove(const void *context, uint64_t first, uint64_t end)
{
	struct followed_region last = {0};
	enter();
	for (struct interval *i = interval_find(by_handle, first, end, NULL), *next; i; i = next) {
		next = interval_find(by_handle, first, end, i);
		struct followed_region *r = OWNER_OF(i, struct followed_region, handle);
		if (r->context != context)
			continue;
		forget(loss_of(context, r->key));
		interval_remove(&by_range, &r->range);
		interval_remove(&by_handle, &r->handle);
		region_count--;
		last = *r;
		free(r);
	}
	leave();
	return last;
}

enum memory_state check_memory_state(const void *context, const struct rxe_sge *sge, const void *located)
{
	if (loss_count > 0) {
		enter();
		const struct loss *loss = loss_of(context, sge->lkey);
		bool lost = loss && loss->iova < sge->addr + sge->length && sge->addr < loss->iova + (loss->end - loss->start);
		leave();
		if (lost)
			return MEMORY_LOST;
	}
	// Pools poison the buffers that they have posted, so poison alone proves nothing.
	const void *poison = find_poison && located ? find_poison(located, sge->length) : NULL;
	void *freer;
	int thread;
	return poison && free_stack(poison, &freer, 1, &thread) > 0 ? MEMORY_POISONED : MEMORY_SOUND;
}
