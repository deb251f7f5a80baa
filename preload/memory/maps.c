// Reads the process's own maps file.

#include "memory/maps.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sysmacros.h>

#include "util/msan.h"
#include "util/process.h"

// A line is: start-end permissions offset major:minor inode name
static struct mapping parse(char *at)
{
	struct mapping m;
	m.start = strtoul(at, &at, 16);
	m.end = strtoul(at + 1, &at, 16);
	m.protection = (at[1] == 'r' ? PROT_READ : 0) | (at[2] == 'w' ? PROT_WRITE : 0) | (at[3] == 'x' ? PROT_EXEC : 0);
	m.shared = at[4] == 's';
	m.offset = strtoul(at + strlen(" rw-p"), &at, 16);
	unsigned major = strtoul(at, &at, 16);
	m.dev = makedev(major, strtoul(at + 1, &at, 16));
	m.ino = strtoul(at, &at, 10);
	m.name = at + strspn(at, " ");
	return m;
}

bool maps_each(bool (*visit)(const struct mapping *m, void *argument), void *argument)
{
	UNCHECKED_BY_MSAN;
	long fd = SYSCALL(openat, AT_FDCWD, "/proc/thread-self/maps", O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return false;
	char text[1024] = "";
	char line[128];
	size_t used = 0;
	bool more = true;
	for (long got; more && (got = SYSCALL(read, fd, text, sizeof(text))) > 0;) {
		for (long i = 0; i < got && more; i++) {
			if (text[i] == '\n') {
				line[used] = '\0';
				used = 0;
				struct mapping m = parse(line);
				more = visit(&m, argument);
			} else if (used < sizeof(line) - 1) {
				line[used++] = text[i];
			}
		}
	}
	SYSCALL(close, fd);
	return true;
}
