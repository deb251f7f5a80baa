// Page sharing, for ROCED_SHARE_PAGES. The whole pages of a large region move to a memfd that the
// daemon maps, so that it copies with memcpy instead of through /proc/PID/mem.
//
// A write during a move would be lost. So pages move only while the program has one thread, with
// signals blocked, and while no other region covers them. They become private again when the last
// region on them goes, and in a forked child. Whatever cannot be shared stays on /proc/PID/mem,
// which reaches the same pages.

#include "memory/share.h"

#include <fcntl.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <search.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/sysmacros.h>

#include "device/files.h"
#include "util/process.h"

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
	int users; // the regions that overlap it
	struct extent *next;
};

// Every region of the process, shared or not, is in one list and in its context's tree.
struct region {
	uint32_t handle;
	struct range bytes;
	struct region *next, **link;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct extent *extents;
static struct region *regions;
static int fork_pipe[2]; // the parent waits on it until the child has its copies

static size_t length(struct range r)
{
	return r.end - r.start;
}

static bool overlap(struct range a, struct range b)
{
	return a.start < b.end && b.start < a.end;
}

static int compare(const void *left, const void *right)
{
	uint32_t a = ((const struct region *)left)->handle;
	uint32_t b = ((const struct region *)right)->handle;
	return (a > b) - (a < b);
}

static bool registered(struct range pages)
{
	const struct region *r = regions;
	while (r && !overlap(r->bytes, pages))
		r = r->next;
	return r != NULL;
}

static void count_users(const struct region *r, int change)
{
	for (struct extent *e = extents; e; e = e->next)
		if (overlap(e->pages, r->bytes))
			e->users += change;
}

static void forget(void *region)
{
	struct region *r = region;
	count_users(r, -1);
	*r->link = r->next;
	if (r->next)
		r->next->link = r->link;
	free(r);
}

static bool single_threaded(void)
{
	struct stat st; // a directory has two links of its own, and here one for each thread
	return REAL(stat)("/proc/self/task", &st) == 0 && st.st_nlink - 2 == 1;
}

struct mapping {
	struct range pages;
	int protection;
	bool shared;
	uintptr_t offset;
	dev_t dev;
	ino_t ino;
};

// Reads a line of a maps file: start-end perms offset major:minor inode name
static bool next_mapping(FILE *maps, struct mapping *m)
{
	char line[128];
	char *at;
	if (!fgets(line, sizeof(line), maps))
		return false;
	for (int c = strchr(line, '\n') ? '\n' : 0; c != '\n' && c != EOF;)
		c = getc(maps);
	m->pages.start = strtoul(line, &at, 16);
	m->pages.end = strtoul(at + 1, &at, 16);
	m->protection = (at[1] == 'r' ? PROT_READ : 0) | (at[2] == 'w' ? PROT_WRITE : 0) | (at[3] == 'x' ? PROT_EXEC : 0);
	m->shared = at[4] == 's';
	m->offset = strtoul(at + strlen(" rw-p"), &at, 16);
	unsigned major = strtoul(at, &at, 16);
	m->dev = makedev(major, strtoul(at + 1, &at, 16));
	m->ino = strtoul(at, NULL, 10);
	return true;
}

static FILE *open_maps(void)
{
	return REAL(fopen)("/proc/thread-self/maps", "re");
}

static bool shares_extent(const struct mapping *m, const struct extent *e)
{
	return m->shared && m->dev == e->dev && m->ino == e->ino;
}

// Reports whether pages are wholly read-write memory of one kind: the memfd of an extent, in
// place, or without one, private anonymous memory that is not this thread's stack.
static bool mapped_as(struct range pages, const struct extent *extent)
{
	FILE *maps = open_maps();
	if (!maps)
		return false;
	uintptr_t stack = (uintptr_t)__builtin_frame_address(0);
	uintptr_t next = pages.start;
	for (struct mapping m; next < pages.end && next_mapping(maps, &m);) {
		if (m.pages.end <= next)
			continue;
		bool fits = extent ? shares_extent(&m, extent) && m.pages.start - m.offset == extent->pages.start
				   : !m.shared && m.ino == 0 && (stack < m.pages.start || stack >= m.pages.end);
		if (m.pages.start > next || !fits || m.protection != (PROT_READ | PROT_WRITE))
			break;
		next = m.pages.end;
	}
	(void)REAL(fclose)(maps);
	return next >= pages.end;
}

// Puts a copy of pages in their place: the file fd, or private memory if fd is -1.
static bool move(struct range pages, int fd)
{
	size_t len = length(pages);
	void *copy = mmap(NULL, len, PROT_READ | PROT_WRITE, fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, fd, 0);
	if (copy == MAP_FAILED)
		return false;
	sigset_t all;
	sigset_t old;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &old);
	memcpy(copy, (void *)pages.start, len);
	bool moved = REAL(mremap)(copy, len, len, MREMAP_MAYMOVE | MREMAP_FIXED, (void *)pages.start) != MAP_FAILED;
	pthread_sigmask(SIG_SETMASK, &old, NULL);
	if (!moved)
		REAL(munmap)(copy, len);
	return moved;
}

static bool copy_back(const struct mapping *m)
{
	void *start = (void *)m->pages.start;
	bool moved = REAL(mprotect)(start, length(m->pages), m->protection | PROT_READ) == 0 && move(m->pages, -1);
	return REAL(mprotect)(start, length(m->pages), m->protection) == 0 && moved;
}

// Makes pages private while other threads may write them: the kernel copies each page on its own.
// The file is then emptied, so that a page that the program gives back reads as zeros.
static bool copy_on_write(const struct mapping *m, int fd)
{
	void *start = (void *)m->pages.start;
	size_t len = length(m->pages);
	if (mmap(start, len, m->protection | PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, fd, (off_t)m->offset) == MAP_FAILED)
		return false;
	if (madvise(start, len, MADV_POPULATE_WRITE) == 0)
		fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)m->offset, (off_t)len);
	return REAL(mprotect)(start, len, m->protection) == 0;
}

// Makes all of an extent private, wherever the program has moved, grown or split it.
static bool unshare_extent(const struct extent *e, bool alone)
{
	FILE *maps = open_maps();
	if (!maps)
		return false;
	bool done = true;
	for (struct mapping m; next_mapping(maps, &m);)
		if (shares_extent(&m, e))
			done &= alone ? copy_back(&m) : copy_on_write(&m, e->fd);
	(void)REAL(fclose)(maps);
	return done;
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
	if (count >= MOST_EXTENTS || file_size.rlim_cur != RLIM_INFINITY || !single_threaded() || registered(pages) || !mapped_as(pages, NULL))
		return NULL;
	struct extent *e = malloc(sizeof(*e));
	if (!e)
		return NULL;
	*e = (struct extent){.pages = pages, .next = extents};
	struct stat st;
	if (fd_make_private(&e->fd, memfd_create("roced-pages", MFD_CLOEXEC | MFD_ALLOW_SEALING), FD_LOST_BY_CHILD) < 0 ||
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

// Lets go of the extents that no region covers. One that cannot move back yet is kept for a later try.
static void collect(void)
{
	for (struct extent **link = &extents; *link;) {
		struct extent *e = *link;
		if (e->users > 0 || !unshare_extent(e, single_threaded())) {
			link = &e->next;
			continue;
		}
		*link = e->next;
		fd_close_private(&e->fd);
		free(e);
	}
}

static int register_shared(struct connection *c, struct exchange *x, const struct ib_uverbs_reg_mr *cmd,
			   const struct extent *e, struct range pages)
{
	struct shared_pages shared = {pages.start - e->pages.start, pages.start, length(pages)};
	struct ib_uverbs_cmd_hdr header = {CMD_REG_SHARED_MR, 0, sizeof(struct ib_uverbs_reg_mr_resp) / 4};
	char bytes[sizeof(header) + sizeof(*cmd) + sizeof(shared)];
	header.in_words = sizeof(bytes) / 4;
	memcpy(mempcpy(mempcpy(bytes, &header, sizeof(header)), cmd, sizeof(*cmd)), &shared, sizeof(shared));
	*x = (struct exchange){.command = bytes, .command_len = sizeof(bytes), .send = {e->fd}, .sending = 1};
	int result = connection_exchange_locked(c, x);
	x->command = NULL;
	return result;
}

int share_register(struct shares *shares, struct connection *c, struct exchange *x, const struct ib_uverbs_reg_mr *cmd)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, follow_forks);
	struct region *region = malloc(sizeof(*region));
	if (!region)
		return -ENOMEM;
	uintptr_t page = getpagesize();
	struct range bytes = {cmd->start, cmd->start + cmd->length};
	struct range pages = {(bytes.start + page - 1) / page * page, bytes.end / page * page};
	// An on-demand region must follow whatever is mapped at its addresses.
	bool wanted = !(cmd->access_flags & IB_UVERBS_ACCESS_ON_DEMAND) && pages.start >= bytes.start &&
		      pages.end > pages.start && length(pages) >= LEAST_SHARED_BYTES;

	pthread_mutex_lock(&lock);
	const struct extent *e = wanted ? share(&pages) : NULL;
	if (wanted && !e && debugging())
		notice("the %zu bytes at %#" PRIxPTR " are not shared: that takes one thread, and private memory in no other region",
		       length(bytes), bytes.start);
	int result = e ? register_shared(c, x, cmd, e, pages) : connection_exchange_locked(c, x);
	if (result == 0) {
		*region = (struct region){((struct ib_uverbs_reg_mr_resp *)x->data)->mr_handle, bytes, regions, &regions};
		if (regions)
			regions->link = &region->next;
		regions = region;
		count_users(region, 1);
		(void)tsearch(region, &shares->tree, compare); // without memory, its pages stay shared for good
	} else {
		free(region);
		collect();
	}
	pthread_mutex_unlock(&lock);
	return result;
}

void share_reregistering(struct shares *shares, const struct ib_uverbs_rereg_mr *cmd)
{
	struct region **node = tfind(&(struct region){.handle = cmd->mr_handle}, &shares->tree, compare);
	if (!node || !(cmd->flags & IBV_REREG_MR_CHANGE_TRANSLATION))
		return;
	struct region *r = *node;
	pthread_mutex_lock(&lock);
	count_users(r, -1);
	r->bytes = (struct range){MIN(r->bytes.start, cmd->start), MAX(r->bytes.end, cmd->start + cmd->length)};
	count_users(r, 1);
	pthread_mutex_unlock(&lock);
}

void share_deregistered(struct shares *shares, uint32_t handle)
{
	struct region **node = tfind(&(struct region){.handle = handle}, &shares->tree, compare);
	if (!node)
		return;
	struct region *region = *node;
	tdelete(region, &shares->tree, compare);
	pthread_mutex_lock(&lock);
	forget(region);
	collect();
	pthread_mutex_unlock(&lock);
}

void share_release(struct shares *shares)
{
	if (!shares->tree)
		return;
	pthread_mutex_lock(&lock);
	tdestroy(shares->tree, forget);
	collect();
	pthread_mutex_unlock(&lock);
}
