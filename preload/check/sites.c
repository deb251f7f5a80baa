// Where in the program a call was made.
//
// Unwinding takes microseconds, which is many times a post. So a site remembers where on the stack
// each of its return addresses lay, and is known again by finding them all in their places.

#include "check/sites.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unwind.h>

#include "check/link.h"
#include "check/valgrind.h"

enum { MAX_FRAMES = 24, BUCKETS = 1 << 12, MAX_SITES = 1 << 16, ADDRESS_BITS = 48 };

struct site {
	struct site *next;
	const uintptr_t *frame; // of check_site
	uint32_t number, depth;
	const uintptr_t *places[MAX_FRAMES];
	uintptr_t addresses[MAX_FRAMES];
};

static struct site *_Atomic buckets[BUCKETS];
static _Atomic uint32_t sites;

// libgcc's, which libc loads in the same way for backtrace.
static __typeof__(&_Unwind_Backtrace) unwind;
static __typeof__(&_Unwind_GetIP) address_of;
static __typeof__(&_Unwind_GetCFA) stack_of;

static void load_unwinder(void)
{
	void *libgcc = dlopen("libgcc_s.so.1", RTLD_NOW);
	if (!libgcc) {
		notice("findings will name no lines: %s", dlerror());
		return;
	}
	address_of = dlsym(libgcc, "_Unwind_GetIP");
	stack_of = dlsym(libgcc, "_Unwind_GetCFA");
	unwind = dlsym(libgcc, "_Unwind_Backtrace");
}

void check_sites_start(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, load_unwinder);
}

// On arm64 a return address has a signature in its top bits.
__attribute__((no_sanitize("address", "thread"))) static bool holds(const uintptr_t *place, uintptr_t address)
{
	return (*place ^ address) << (64 - ADDRESS_BITS) == 0;
}

// The order matters: each address that is in its place vouches that the stack reaches to the next.
static bool is_current(const struct site *site)
{
	uint32_t i = 0;
	while (i < site->depth && holds(site->places[i], site->addresses[i]))
		i++;
	return i == site->depth;
}

// The address into a frame lies below that frame's stack pointer, in the frame that it called.
static _Unwind_Reason_Code add_frame(struct _Unwind_Context *context, void *argument)
{
	struct site *site = argument;
	uintptr_t address = address_of(context);
	const uintptr_t *place = (const uintptr_t *)stack_of(context);
	const uintptr_t *floor = site->depth > 0 ? site->places[site->depth - 1] : site->frame;
	if (site->depth == 0 && place <= floor)
		return _URC_NO_REASON; // the frame is check_site's own, or below it
	do
		place--;
	while (place > floor && !holds(place, address));
	if (place <= floor || address == 0)
		return _URC_END_OF_STACK;
	site->places[site->depth] = place;
	site->addresses[site->depth++] = address;
	return site->depth < MAX_FRAMES ? _URC_NO_REASON : _URC_END_OF_STACK;
}

static uint32_t add_site(struct site *_Atomic *bucket, const uintptr_t *frame)
{
	check_inside++;
	struct site *site = sites < MAX_SITES ? calloc(1, sizeof(*site)) : NULL;
	if (site) {
		*site = (struct site){.frame = frame, .number = ++sites, .next = *bucket};
		unwind(add_frame, site);
		check_send((struct check_message){.kind = CHECK_SITE, .site = site->number}, site->addresses,
			   site->depth * sizeof(site->addresses[0]), -1);
		while (!atomic_compare_exchange_weak(bucket, &site->next, site)) {
		}
	}
	check_inside--;
	return site ? site->number : 0;
}

__attribute__((noinline)) uint32_t check_site(void)
{
	if (!unwind || !check_connected())
		return 0;
	const uintptr_t *frame = __builtin_frame_address(0);
	struct site *_Atomic *bucket = &buckets[((uintptr_t)frame / 16 ^ (uintptr_t)frame >> 20) % BUCKETS];
	valgrind_quiet(true); // the words between return addresses may be anything
	const struct site *site = *bucket;
	while (site && (site->frame != frame || !is_current(site)))
		site = site->next;
	uint32_t number = site ? site->number : add_site(bucket, frame);
	valgrind_quiet(false);
	return number;
}
