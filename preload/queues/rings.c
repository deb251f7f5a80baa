// The library's own view of the rings.
//
// The ring file is sparse, and too large to map whole under a limit on address space. The daemon
// fills it from the start, so a few windows cover every ring, and most new rings need no mmap.

#include "queues/rings.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "util/process.h"

enum { WINDOW_BYTES = 4 << 20, MAX_SLOT_SHIFT = 16 };

#define CANNOT_MAP "cannot map a queue of %zu bytes; check ulimit -v and vm.max_map_count"

struct window {
	uint64_t start, end; // in the file
	char *memory;
	struct window *next;
};

static struct window *window_over(struct ring_file *file, uint64_t start, uint64_t end)
{
	for (struct window *w = file->windows; w; w = w->next)
		if (w->start <= start && end <= w->end)
			return w;

	struct stat st;
	struct window *w = REAL(fstat)(*file->fd, &st) == 0 ? malloc(sizeof(*w)) : NULL;
	if (!w)
		return NULL;
	w->start = start / WINDOW_BYTES * WINDOW_BYTES;
	// Pages past the end of the file would fault under a tool that scans memory, as valgrind does for leaks.
	w->end = MIN((end + WINDOW_BYTES - 1) / WINDOW_BYTES * WINDOW_BYTES, MAX(end, (uint64_t)st.st_size));
	w->memory = mmap(NULL, w->end - w->start, PROT_READ | PROT_WRITE, MAP_SHARED, *file->fd, (off_t)w->start);
	if (w->memory == MAP_FAILED) {
		free(w);
		return NULL;
	}
	// A core dump would fill the holes between the rings, and the provider's mappings hold the same.
	(void)madvise(w->memory, w->end - w->start, MADV_DONTDUMP);
	w->next = file->windows;
	file->windows = w;
	return w;
}

int ring_open(struct ring *ring, struct ring_file *file, struct mminfo place, size_t entry_bytes)
{
	*ring = (struct ring){0};
	if (place.size < sizeof(*ring->shared))
		return -EPROTO;
	const struct window *w = window_over(file, place.offset, place.offset + place.size);
	if (!w) {
		notice(CANNOT_MAP, (size_t)place.size);
		return -ENOMEM;
	}
	struct rxe_queue_buf *shared = (void *)(w->memory + (place.offset - w->start));
	struct ring found = {shared, shared->log2_elem_size, shared->index_mask};
	if (found.shift > MAX_SLOT_SHIFT || ring_slot_bytes(&found) < entry_bytes || ring_bytes(&found) > place.size - sizeof(*shared))
		return -EPROTO;
	*ring = found;
	return 0;
}

// It tries for two mappings, as a QP needs. Their protections differ, so that they stay two.
void ring_explain_limits(size_t bytes)
{
	void *first = mmap(NULL, bytes + sizeof(struct ring_header), PROT_NONE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	void *second = mmap(NULL, 1, PROT_READ, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (first == MAP_FAILED || second == MAP_FAILED)
		notice(CANNOT_MAP, bytes);
	if (first != MAP_FAILED)
		munmap(first, bytes + sizeof(struct ring_header));
	if (second != MAP_FAILED)
		munmap(second, 1);
}

void ring_file_release(struct ring_file *file)
{
	while (file->windows) {
		struct window *w = file->windows;
		file->windows = w->next;
		munmap(w->memory, w->end - w->start);
		free(w);
	}
}
