// A completion may lie unpolled because its program is slow to poll, or because that has no core. A trace tells the two apart.

#include "queues/trace.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

#include "util/process.h"

// Returns how long the thread has been ready to run without running, or 0 if the kernel does not say.
static uint64_t time_without_core(void)
{
	KEEP_ERRNO;
	char text[96] = "";
	long fd = SYSCALL(openat, (long)AT_FDCWD, "/proc/thread-self/schedstat", (long)(O_RDONLY | O_CLOEXEC));
	if (fd < 0)
		return 0;
	SYSCALL(read, fd, text, sizeof(text) - 1);
	SYSCALL(close, fd);
	const char *second = strchr(text, ' ');
	return second ? strtoull(second, NULL, 10) : 0;
}

struct stamp trace_poll(void)
{
	enum { LOOK_EVERY_NS = 400 * 1000 };
	static PER_THREAD uint64_t looked_at;
	static PER_THREAD uint64_t waited;
	static PER_THREAD bool lacked_core;
	uint64_t now = now_ns();
	if (now - looked_at > LOOK_EVERY_NS) {
		uint64_t total = time_without_core();
		lacked_core = total - waited > (now - looked_at) / 4;
		looked_at = now;
		waited = total;
	}
	return (struct stamp){.clock = now, .wall = lacked_core};
}
