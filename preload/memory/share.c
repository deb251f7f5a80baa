// Page sharing, for ROCED_SHARE_PAGES. The whole pages of a large region move to a memfd that the
// daemon maps, so that it copies with memcpy instead of through /proc/PID/mem.
//
// A write during a move would be lost. So pages move only while the program has one thread, with
// signals blocked, and while the daemon's copies are held. They become private again when the last
// region on them goes, and in a forked child. Whatever cannot be shared stays on /proc/PID/mem,
// which reaches the same pages. The program's own memory hooks must see none of these moves.

#include "memory/share.h"

#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/resource.h>

#include "memory/maps.h"
#include "memory/pages.h"
#include "util/process.h"

#define FILE_NAME "roced-pages"

enum {
	LEAST_SHARED_BYTES = 32 << 10,
	MOST_EXTENTS = 128, // each takes one of the program's descriptors
};

// A memfd is this much longer than its pages, so that mremap can grow them.
static const off_t ROOM_TO_GROW = (off_t)1 << 46;

struct range {
	uintptr_t start, end;
};

// Pages that were moved. They are the memfd, from its start.
struct extent {
	struct range pages;
	private_fd fd;
	dev_t dev;
	ino_t ino;
	struct extent *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct extent *extents;
static int fork_pipe[2]; // the parent waits on it until the child has its copies

static size_t length(struct range r)
{
	return r.end - r.start;
}

static bool overlap(struct range a, struct range b)
{
	return a.start < b.end && b.start < a.end;
}

static bool shares_extent(const struct mapping *m, const struct extent *e)
{
	return m->shared && m->dev == e->dev && m->ino == e->ino;
}

struct survey {
	struct range rest;
	const struct extent *extent;
};

static bool survey_mapping(const struct mapping *m, void *argument)
{
	struct survey *s = argument;
	uintptr_t stack = (uintptr_t)s;
	if (m->end <= s->rest.start)
		return true;
	bool fits = s->extent ? shares_extent(m, s->extent) && m->start - m->offset == s->extent->pages.start
			      : !m->shared && m->ino == 0 && (stack < m->start || stack >= m->end);
	if (m->start > s->rest.start || !fits || m->protection != (PROT_READ | PROT_WRITE))
		return false;
	s->rest.start = m->end;
	return s->rest.start < s->rest.end;
}

// Reports whether pages are wholly read-write memory of one kind: the memfd of an extent, in
// place, or without one, private anonymous memory that is not this thread's stack.
static bool mapped_as(struct range pages, const struct extent *extent)
{
	struct survey s = {pages, extent};
	return maps_each(survey_mapping, &s) && s.rest.start >= pages.end;
}

// Puts a copy of pages in their place: the file fd, or private memory if fd is -1.
static bool move(struct range pages, int fd)
{
	size_t len = length(pages);
	void *copy = (void *)SYSCALL(mmap, NULL, len, PROT_READ | PROT_WRITE, fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, fd, 0L);
	if (copy == MAP_FAILED)
		return false;
	sigset_t all;
	sigset_t old;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &old);
	pages_hold();
	memcpy(copy, (void *)pages.start, len);
	bool moved = SYSCALL(mremap, copy, len, len, MREMAP_MAYMOVE | MREMAP_FIXED, pages.start) != -1;
	pages_resume();
	pthread_sigmask(SIG_SETMASK, &old, NULL);
	if (!moved)
		SYSCALL(munmap, copy, len);
	return moved;
}

static bool copy_back(const struct mapping *m)
{
	size_t len = m->end - m->start;
	bool moved = SYSCALL(mprotect, m->start, len, m->protection | PROT_READ) == 0 && move((struct range){m->start, m->end}, -1);
	return SYSCALL(mprotect, m->start, len, m->protection) == 0 && moved;
}

// Makes pages private while other threads may write them: the kernel copies each page on its own.
// The file is then emptied, so that a page that the program gives back reads as zeros.
static bool copy_on_write(const struct mapping *m, int fd)
{
	size_t len = m->end - m->start;
	if (SYSCALL(mmap, m->start, len, m->protection | PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, fd, m->offset) == -1)
		return false;
	if (SYSCALL(madvise, m->start, len, MADV_POPULATE_WRITE) == 0)
		fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)m->offset, (off_t)len);
	return SYSCALL(mprotect, m->start, len, m->protection) == 0;
}

struct unsharing {
	const struct extent *extent;
	bool alone, done;
};

static bool unshare_mapping(const struct mapping *m, void *argument)
{
	struct unsharing *u = argument;
	if (shares_extent(m, u->extent))
		u->done &= !pages_registered(m->start, m->end) && (u->alone ? copy_back(m) : copy_on_write(m, u->extent->fd));
	return true;
}

// Makes all of an extent private that no region uses, wherever the program has moved, grown or split it.
// It reports whether that was all of it.
static bool unshare_extent(const struct extent *e, bool alone)
{
	struct unsharing u = {e, alone, true};
	return maps_each(unshare_mapping, &u) && u.done;
}

static bool discard_mapping(const struct mapping *m, void *argument)
{
	const struct range *pages = argument;
	struct range both = {MAX(m->start, pages->start), MIN(m->end, pages->end)};
	if (both.start < both.end && m->shared && strncmp(m->name, "/memfd:" FILE_NAME, strlen("/memfd:" FILE_NAME)) == 0)
		SYSCALL(mmap, both.start, length(both), m->protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0L);
	return m->end < pages->end;
}

void share_discard(uintptr_t start, uintptr_t end)
{
	KEEP_ERRNO;
	if (settings()->sharing_pages)
		maps_each(discard_mapping, &(struct range){start, end});
}

static void before_fork(void)
{
	pthread_mutex_lock(&lock);
	if (!extents || pipe2(fork_pipe, O_CLOEXEC) < 0)
		fork_pipe[0] = fork_pipe[1] = -1;
}

static void in_parent(void)
{
	char byte;
	if (fork_pipe[0] >= 0) {
		REAL(close)(fork_pipe[1]);
		TEMP_FAILURE_RETRY(REAL(read)(fork_pipe[0], &byte, 1));
		REAL(close)(fork_pipe[0]);
	}
	pthread_mutex_unlock(&lock);
}

static void in_child(void)
{
	// The memfds were private descriptors, and are closed already.
	while (extents) {
		struct extent *e = extents;
		extents = e->next;
		if (!unshare_extent(e, true))
			notice("cannot copy shared pages after a fork; the child shares them with its parent");
		free(e);
	}
	if (fork_pipe[0] >= 0) {
		REAL(close)(fork_pipe[0]);
		REAL(close)(fork_pipe[1]);
	}
	pthread_mutex_unlock(&lock);
}

static void follow_forks(void)
{
	pthread_atfork(before_fork, in_parent, in_child);
}

static struct extent *new_extent(struct range pages)
{
	int count = 0;
	for (const struct extent *e = extents; e; e = e->next)
		count++;
	struct rlimit file_size = {0}; // a memfd beyond it would bring SIGXFSZ
	getrlimit(RLIMIT_FSIZE, &file_size);
	if (count >= MOST_EXTENTS || file_size.rlim_cur != RLIM_INFINITY || !single_threaded() || !mapped_as(pages, NULL))
		return NULL;
	struct extent *e = malloc(sizeof(*e));
	if (!e)
		return NULL;
	*e = (struct extent){.pages = pages, .next = extents};
	struct stat st;
	if (fd_make_private(&e->fd, memfd_create(FILE_NAME, MFD_CLOEXEC | MFD_ALLOW_SEALING), FD_LOST_BY_CHILD) < 0 ||
	    ftruncate(e->fd, (off_t)length(pages) + ROOM_TO_GROW) < 0 || REAL(fstat)(e->fd, &st) < 0 ||
	    REAL(fcntl)(e->fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) < 0 || !move(pages, e->fd)) {
		fd_close_private(&e->fd);
		free(e);
		return NULL;
	}
	e->dev = st.st_dev;
	e->ino = st.st_ino;
	extents = e;
	return e;
}

// Finds or makes shared pages for a region, and narrows pages to them.
static struct extent *share(struct range *pages)
{
	for (struct extent *e = extents; e; e = e->next) {
		struct range both = {MAX(pages->start, e->pages.start), MIN(pages->end, e->pages.end)};
		if (overlap(*pages, e->pages) && mapped_as(both, e)) {
			*pages = both;
			return e;
		}
	}
	return new_extent(*pages);
}

// An extent that cannot move back yet is kept for a later try.
void share_collect(void)
{
	if (!settings()->sharing_pages)
		return;
	pthread_mutex_lock(&lock);
	for (struct extent **link = &extents; *link;) {
		struct extent *e = *link;
		if (pages_registered(e->pages.start, e->pages.end) || !unshare_extent(e, single_threaded())) {
			link = &e->next;
			continue;
		}
		*link = e->next;
		fd_close_private(&e->fd);
		free(e);
	}
	pthread_mutex_unlock(&lock);
}

static int register_shared(struct connection *c, struct exchange *x, const struct ib_uverbs_reg_mr *cmd,
			   const struct extent *e, struct range pages)
{
	struct reg_shared_mr_cmd shared = {*cmd, pages.start - e->pages.start, pages.start, length(pages)};
	*x = (struct exchange){.number = CMD_REG_SHARED_MR, .command = &shared, .command_len = sizeof(shared), .send = {e->fd}, .sending = 1};
	int result = connection_exchange_locked(c, x);
	x->command = NULL;
	return result;
}

int share_register(struct connection *c, struct exchange *x, const struct ib_uverbs_reg_mr *cmd)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, follow_forks);
	struct range pages = {page_ceiling(cmd->start), page_floor(cmd->start + cmd->length)};
	if (pages.end < pages.start + LEAST_SHARED_BYTES)
		return connection_exchange_locked(c, x);
	pthread_mutex_lock(&lock);
	const struct extent *e = share(&pages);
	pthread_mutex_unlock(&lock);
	if (!e && settings()->debugging)
		notice("the %zu bytes at %#" PRIxPTR " are not shared: that takes one thread, and private memory", length(pages), pages.start);
	return e ? register_shared(c, x, cmd, e, pages) : connection_exchange_locked(c, x);
}
