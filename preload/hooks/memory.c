// The libc calls that make memory unreadable. A short send from there is then left to the daemon,
// which fails the request. Copying it in the post would fault.

#include <stdarg.h>
#include <sys/mman.h>

#include "memory/regions.h"
#include "util/process.h"

HOOK int munmap(void *start, size_t len)
{
	regions_restrict((uintptr_t)start, len, false);
	return REAL(munmap)(start, len);
}

HOOK int mprotect(void *start, size_t len, int protection)
{
	if (!(protection & PROT_READ) || !(protection & PROT_WRITE))
		regions_restrict((uintptr_t)start, len, protection & PROT_READ);
	return REAL(mprotect)(start, len, protection);
}

HOOK void *mremap(void *start, size_t len, size_t new_len, int flags, ...)
{
	va_list args;
	va_start(args, flags);
	void *target = flags & (MREMAP_FIXED | MREMAP_DONTUNMAP) ? va_arg(args, void *) : NULL;
	va_end(args);
	regions_restrict((uintptr_t)start, len, false);
	return REAL(mremap)(start, len, new_len, flags, target);
}
