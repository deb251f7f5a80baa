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

// No code of the library runs under musl, whose loader lists the symbols that it cannot find and gives up. One of those
// says why: musl does not see a symbol whose version is not the default, and util/process.c defines this one so.
void musl_notice(void);
__asm__(".symver musl_notice, " MUSL_NOTICE);
__attribute__((used)) static void (*const musl_reference)(void) = musl_notice;
