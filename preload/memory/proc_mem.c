// The descriptors through which the daemon reaches registered memory, with the rights of this process alone.

#include "memory/proc_mem.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/prctl.h>

#include "util/process.h"

// Once the first thread has ended, /proc/self has no program and no memory.
static bool first_thread_lives(void)
{
	char byte;
	return REAL(readlink)("/proc/self/exe", &byte, 1) >= 0 || errno != ENOENT;
}

// A process that has changed its user is not dumpable, and its mem file is then root's. So it is
// dumpable for the length of one open. Of threads that meet here, the one that set the flag clears it.
static int open_mem(const char *name)
{
	enum { TRIES = 100 };
	int fd = REAL(open)(name, O_RDWR | O_CLOEXEC);
	for (int i = 0; i < TRIES && fd < 0 && errno == EACCES; i++) {
		bool lifted = prctl(PR_GET_DUMPABLE) != 1 && prctl(PR_SET_DUMPABLE, 1) == 0; // a flag of 2 cannot be set again, and becomes 0
		fd = REAL(open)(name, O_RDWR | O_CLOEXEC);
		if (lifted)
			prctl(PR_SET_DUMPABLE, 0);
	}
	return fd;
}

// qemu-user answers /proc/self/maps with a copy of its own making. It lets the first thread's file through, which has the same content.
static int open_first_maps(void)
{
	char pid[16] = "";
	char name[48];
	if (REAL(readlink)("/proc/self", pid, sizeof(pid) - 1) < 0)
		return -1;
	(void)snprintf(name, sizeof(name), "/proc/self/task/%s/maps", pid);
	return REAL(open)(name, O_RDONLY | O_CLOEXEC);
}

bool own_memory_open(int fds[2])
{
	bool self = first_thread_lives();
	fds[0] = open_mem(self ? "/proc/self/mem" : "/proc/thread-self/mem");
	fds[1] = -1;
	if (fds[0] >= 0)
		fds[1] = self ? open_first_maps() : REAL(open)("/proc/thread-self/maps", O_RDONLY | O_CLOEXEC);
	if (fds[1] >= 0)
		return true;
	notice("cannot open /proc/self/mem (%m), so no memory can be registered; check that /proc is mounted, and the limit on open files");
	if (fds[0] >= 0)
		REAL(close)(fds[0]);
	return false;
}
