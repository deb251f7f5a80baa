// chroot, and the call by which AddressSanitizer asks for its defaults.

#include "daemon/connection.h"
#include "util/process.h"

// A forked child hands its memory to the daemon through /proc, which the new root may lack.
HOOK int chroot(const char *path)
{
	int saved = errno;
	connections_join();
	errno = saved;
	return REAL(chroot)(path);
}

// gcc's runtime refuses to start behind another library, which could take its calls away. The
// hooks pass theirs on to it. This runs before the runtime is ready.
HOOK __attribute__((no_sanitize("address", "thread"))) const char *__asan_default_options(void)
{
	return "verify_asan_link_order=0";
}

// See musl_notice in util/process.c.
HOOK void musl_hook(void) {}
__asm__(".symver musl_hook, " MUSL_NOTICE);
