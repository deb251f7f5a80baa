// libroced-heap.so: malloc, free and their kin. They have a library
// of their own, which only rocectl run --check loads, so that no other program pays for them.

#include "heap.h"

#include <errno.h>
#include <malloc.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "util/next.h"

#define CALLS(X)                                                                                                       \
	X(malloc) X(calloc) X(realloc) X(memalign) X(aligned_alloc) X(valloc) X(pvalloc) X(posix_memalign) X(free)     \
	X(malloc_usable_size)
#define CALL_NUMBER(name) CALL_##name,
#define CALL_NAME(name) #name,
enum call { CALLS(CALL_NUMBER) CALL_COUNT };

// The first call finds them all. Later, dlsym could have an error message to free, and would come back here.
static void *next(enum call call)
{
	static const char *const names[] = {CALLS(CALL_NAME)};
	static void *_Atomic found[CALL_COUNT];
	if (!found[call])
		for (int i = 0; i < CALL_COUNT; i++)
			found[i] = find_next(names[i]);
	return found[call];
}

#define NEXT(name) ((__typeof__(&(name)))next(CALL_##name))

static const struct heap_observer *_Atomic observer;

void roced_heap_observe(const struct heap_observer *new_observer)
{
	observer = new_observer;
}

static bool given_back(const void *start, size_t length, enum giving_back how)
{
	return observer && observer->given_back(start, length, how);
}

static void *allocated(void *start, size_t length)
{
	if (observer && start)
		observer->allocated(start, length);
	return start;
}

static uintptr_t page_mask(void)
{
	return (uintptr_t)getpagesize() - 1;
}

// Returns the length of a block that is about to be freed if it holds registered memory, and else 0.
static size_t begin_free(void *block)
{
	size_t length = observer && block ? NEXT(malloc_usable_size)(block) : 0;
	return length > 0 && given_back(block, length, BY_FREE) ? length : 0;
}

// The checker cannot run inside the allocator, where a large block is unmapped, so this asks the kernel afterwards.
static void end_free(uintptr_t block, size_t length)
{
	if (length == 0)
		return;
	int saved = errno;
	if (syscall(SYS_msync, block & ~page_mask(), length + (block & page_mask()), MS_ASYNC) < 0 && errno == ENOMEM)
		given_back((void *)block, length, BY_FREE_AND_UNMAP);
	errno = saved;
}

void free(void *ptr)
{
	uintptr_t block = (uintptr_t)ptr;
	size_t length = begin_free(ptr);
	NEXT(free)(ptr);
	end_free(block, length);
}

void *realloc(void *ptr, size_t size)
{
	uintptr_t block = (uintptr_t)ptr;
	size_t length = begin_free(ptr);
	void *moved = NEXT(realloc)(ptr, size);
	if (!moved && size > 0)
		allocated((void *)block, length);
	else if ((uintptr_t)moved != block)
		end_free(block, length);
	return allocated(moved, size);
}

void *malloc(size_t size)
{
	return allocated(NEXT(malloc)(size), size);
}

void *calloc(size_t nmemb, size_t size)
{
	return allocated(NEXT(calloc)(nmemb, size), nmemb * size);
}

void *memalign(size_t alignment, size_t size)
{
	return allocated(NEXT(memalign)(alignment, size), size);
}

void *aligned_alloc(size_t alignment, size_t size)
{
	return allocated(NEXT(aligned_alloc)(alignment, size), size);
}

void *valloc(size_t size)
{
	return allocated(NEXT(valloc)(size), size);
}

void *pvalloc(size_t size)
{
	return allocated(NEXT(pvalloc)(size), size);
}

int posix_memalign(void **memptr, size_t alignment, size_t size)
{
	int error = NEXT(posix_memalign)(memptr, alignment, size);
	if (error == 0)
		allocated(*memptr, size);
	return error;
}
