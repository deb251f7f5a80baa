// The canary page, by which the daemon tells this address space from any other.
//
// A PID outlives its address space: the process may call exec, or end and leave its number to
// another. The daemon includes this page in each copy that it makes by PID. No other address
// space has a page at the same random address, so a copy that meets one fails.

#include "memory/canary.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

// Sanitizers, valgrind and some kernels leave little of the address space free.
enum { ADDRESS_BITS = 47, TRIES = 8 };

static _Atomic uint64_t address;

static void forget_in_child(void)
{
	address = 0;
}

static void follow_forks(void)
{
	pthread_atfork(NULL, NULL, forget_in_child);
}

static uint64_t map_at_random(size_t page)
{
	uint64_t random;
	if (getrandom(&random, sizeof(random), GRND_NONBLOCK) != sizeof(random))
		return 0;
	void *wanted = (void *)(random % (UINT64_C(1) << ADDRESS_BITS) / page * page);
	void *got = mmap(wanted, page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
	if (got == MAP_FAILED)
		return 0;
	// Whatever stands between us and the kernel may have chosen another address.
	if (got == wanted && madvise(got, page, MADV_DONTFORK) == 0)
		return (uint64_t)got;
	munmap(got, page);
	return 0;
}

uint64_t canary_address(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, follow_forks);
	size_t page = getpagesize();
	for (int i = 0; i < TRIES && address == 0; i++) {
		uint64_t mapped = map_at_random(page);
		uint64_t none = 0;
		if (mapped != 0 && !atomic_compare_exchange_strong(&address, &none, mapped))
			munmap((void *)mapped, page); // another thread was first
	}
	return address;
}
