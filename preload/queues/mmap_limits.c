// Names the limit when the provider cannot map a new ring. It then destroys the object, and says only ENOMEM.

#include "queues/mmap_limits.h"

#include <sys/mman.h>

#include "daemon/protocol.h"
#include "util/process.h"

// Tries for two mappings, as a QP needs. Their protections differ, so that they stay two.
static bool can_map(size_t bytes)
{
	void *first = mmap(NULL, bytes, PROT_NONE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (first == MAP_FAILED)
		return false;
	void *second = mmap(NULL, 1, PROT_READ, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	munmap(first, bytes);
	return second != MAP_FAILED && munmap(second, 1) == 0;
}

void mmap_limits_explain(size_t bytes)
{
	if (bytes > 0 && !can_map(bytes + sizeof(struct ring_header))) // an errno may be stale
		notice("cannot map a queue of %zu bytes; check ulimit -v and vm.max_map_count", bytes);
}
