// Sees the pages that libc gives back by itself: in free, realloc and malloc_trim, and with a thread's stack.
//
// libc calls its own munmap directly, past every hook on that name. UCX, Open MPI and libfabric answer that
// by overwriting the start of munmap, so that place is taken. This file redirects the calls instead: each
// call instruction in libc's allocator comes here, and goes on to the function that it named, patched or not.
// It does so as the library loads, when no other thread can be running those instructions.

#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "hooks/memory.h"
#include "memory/regions.h"
#include "util/process.h"

// The code of malloc and of threads lies well within this distance of free. Looking no further keeps loading quick.
enum { REACH = 128 << 10 };

#define DETOURS(X) X(munmap, SYS_munmap) X(mremap, SYS_mremap) X(madvise, SYS_madvise) X(mmap, SYS_mmap) X(sbrk, SYS_SBRK)

#define DEFINE_DETOUR(name, number)                                                                \
	static void *libc_##name;                                                                  \
	static long name##_detour(long a, long b, long c, long d, long e, long f)                  \
	{                                                                                          \
		return memory_call(&(struct memory_call){number, {a, b, c, d, e, f}, libc_##name, false}); \
	}
DETOURS(DEFINE_DETOUR)

#define LIST_DETOUR(name, number) {#name, &libc_##name, name##_detour},
static const struct {
	const char *name;
	void **target;
	void *detour;
} detours[] = {DETOURS(LIST_DETOUR)};

// Other bytes can look like a call, but hardly like one that leads exactly to one of the five functions.
#ifdef __x86_64__
enum { STEP = 1, CALL_BYTES = 5 };

// The instructions are CALL and JMP, with a 32-bit distance from their end.
static uintptr_t target_of(const unsigned char *code)
{
	int32_t distance;
	memcpy(&distance, code + 1, sizeof(distance));
	return (code[0] | 1) == 0xe9 ? (uintptr_t)code + CALL_BYTES + distance : 0;
}

static bool redirect(unsigned char *code, uintptr_t to)
{
	intptr_t distance = (intptr_t)(to - (uintptr_t)code - CALL_BYTES);
	if (distance != (int32_t)distance)
		return false;
	memcpy(code + 1, &(int32_t){(int32_t)distance}, sizeof(int32_t));
	return true;
}
#else
enum { STEP = 4, CALL_BYTES = 4, DISTANCE_BITS = 26, DISTANCE_MASK = (1 << DISTANCE_BITS) - 1 };

// The instructions are arm64's BL and B, with a distance in words.
static uintptr_t target_of(const unsigned char *code)
{
	uint32_t instruction = *(const uint32_t *)code;
	intptr_t words = (int32_t)(instruction << (32 - DISTANCE_BITS)) >> (32 - DISTANCE_BITS);
	return (instruction >> DISTANCE_BITS & 0x1f) == 5 ? (uintptr_t)code + words * STEP : 0;
}

static bool redirect(unsigned char *code, uintptr_t to)
{
	intptr_t words = (intptr_t)(to - (uintptr_t)code) / STEP;
	if (words < -(DISTANCE_MASK / 2) || words > DISTANCE_MASK / 2)
		return false;
	*(uint32_t *)code = (*(uint32_t *)code & ~DISTANCE_MASK) | (words & DISTANCE_MASK);
	return true;
}
#endif

static bool redirect_calls(uintptr_t start, uintptr_t end)
{
	if (SYSCALL(mprotect, start, end - start, PROT_READ | PROT_WRITE | PROT_EXEC) < 0)
		return false;
	unsigned redirected = 0;
	bool all = true;
	for (unsigned char *code = (void *)start; (uintptr_t)code + CALL_BYTES <= end; code += STEP) {
		uintptr_t target = target_of(code);
		for (size_t i = 0; target != 0 && i < COUNT(detours); i++) {
			if (target != (uintptr_t)*detours[i].target)
				continue;
			all &= redirect(code, (uintptr_t)detours[i].detour);
			__builtin___clear_cache((char *)code, (char *)code + CALL_BYTES);
			redirected++;
		}
	}
	SYSCALL(mprotect, start, end - start, PROT_READ | PROT_EXEC);
	return all && redirected >= COUNT(detours);
}

static int redirect_near(struct dl_phdr_info *library, __attribute__((unused)) size_t size, void *function)
{
	uintptr_t middle = (uintptr_t)function;
	for (int i = 0; i < library->dlpi_phnum; i++) {
		const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
		uintptr_t start = library->dlpi_addr + segment->p_vaddr;
		uintptr_t end = start + segment->p_memsz;
		if (segment->p_type == PT_LOAD && start <= middle && middle < end)
			return redirect_calls(page_floor(MAX(start, middle - REACH)), MIN(end, middle + REACH));
	}
	return 0;
}

__attribute__((constructor)) static void watch_allocator(void)
{
#ifdef __SANITIZE_THREAD__ // code that is built with it cannot run as late as libc gives back a thread's stack
	return;
#endif
	KEEP_ERRNO;
	void *libc = dlopen(LIBC_SO, RTLD_LAZY | RTLD_NOLOAD);
	for (size_t i = 0; libc && i < COUNT(detours); i++)
		*detours[i].target = dlsym(libc, detours[i].name);
	allocator_watched = libc && dl_iterate_phdr(redirect_near, dlsym(libc, "free"));
}
