// The table from descriptors to the library's files.
//
// Every read and write of the process looks here, so lookups take no lock. That is safe because
// neither the table's pages nor a struct file are ever freed: a file is only used again, and
// file_get looks a second time once it holds a reference.

#include "files.h"

#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "process.h"

enum {
	PAGE_SLOTS = 1 << 15,
	PAGES = INT_MAX / PAGE_SLOTS + 1,
	// Private descriptors start here, clear of the numbers that programs pick for dup2.
	PRIVATE_BASE = 512,
};

typedef struct file *_Atomic slot;

static slot *_Atomic pages[PAGES];
static _Atomic int highest = -1;
static struct file private_marker;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // for growth and free_files
static struct file *free_files;

// The process that the table describes. A child of vfork shares the table but not the
// descriptors, and must leave it alone.
static _Atomic pid_t owner;

unsigned fork_depth;

static slot *find_slot(int fd)
{
	if (fd < 0 || fd > highest)
		return NULL;
	slot *page = pages[fd / PAGE_SLOTS];
	return page ? &page[fd % PAGE_SLOTS] : NULL;
}

static struct file *peek(int fd)
{
	slot *s = find_slot(fd);
	return s ? *s : NULL;
}

static void before_fork(void)
{
	pthread_mutex_lock(&lock);
}

static void in_parent(void)
{
	pthread_mutex_unlock(&lock);
}

// The child lets go of the connections, so that the daemon sees them end with the parent.
static void in_child(void)
{
	pthread_mutex_unlock(&lock);
	owner = getpid();
	fork_depth++;
	for (int fd = fd_next_known(0, INT_MAX); fd >= 0; fd = fd_next_known(fd + 1U, INT_MAX))
		if (peek(fd) == &private_marker)
			fd_close_private(fd);
}

static void start(void)
{
	owner = getpid();
	pthread_atfork(before_fork, in_parent, in_child);
}

// Gives the table's reference to whatever fd was.
static bool store(int fd, struct file *file)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	slot *s = find_slot(fd);
	if (!s) {
		pthread_once(&once, start);
		pthread_mutex_lock(&lock);
		if (!pages[fd / PAGE_SLOTS])
			pages[fd / PAGE_SLOTS] = calloc(PAGE_SLOTS, sizeof(slot));
		if (fd > highest)
			highest = fd;
		pthread_mutex_unlock(&lock);
		s = find_slot(fd);
	}
	if (!s)
		return false;
	struct file *old = atomic_exchange(s, file);
	if (old && old != &private_marker)
		file_put(old);
	return true;
}

static struct file *allocate(void)
{
	pthread_mutex_lock(&lock);
	struct file *file = free_files;
	if (file)
		free_files = file->next_free;
	pthread_mutex_unlock(&lock);
	return file ? file : calloc(1, sizeof(*file));
}

static void recycle(struct file *file)
{
	pthread_mutex_lock(&lock);
	file->next_free = free_files;
	free_files = file;
	pthread_mutex_unlock(&lock);
}

int file_install(int fd, const struct file_ops *ops, void *object)
{
	struct stat st;
	struct file *file = REAL(fstat)(fd, &st) == 0 ? allocate() : NULL;
	if (file) {
		file->ops = ops;
		file->object = object;
		file->fork_depth = fork_depth;
		file->dev = st.st_dev;
		file->ino = st.st_ino;
		file->refs = 1;
		if (store(fd, file))
			return fd;
		file->refs = 0;
		recycle(file);
	}
	REAL(close)(fd);
	return -ENOMEM;
}

void *file_object(int fd, const struct file_ops *ops)
{
	const struct file *file = peek(fd);
	return file && file->ops == ops ? file->object : NULL;
}

struct file *file_get(int fd)
{
	for (;;) {
		struct file *file = peek(fd);
		if (!file || file == &private_marker)
			return NULL;
		unsigned refs = file->refs;
		if (refs == 0 || !atomic_compare_exchange_weak(&file->refs, &refs, refs + 1))
			continue;
		if (peek(fd) == file)
			return file;
		file_put(file);
	}
}

bool file_replaced(int fd, struct file *file)
{
	struct stat st;
	if (REAL(fstat)(fd, &st) == 0 && st.st_dev == file->dev && st.st_ino == file->ino)
		return false;
	struct file *expected = file;
	if (getpid() == owner && atomic_compare_exchange_strong(find_slot(fd), &expected, NULL))
		file->refs--; // the table's; the caller's is still held
	return true;
}

struct file *file_get_checked(int fd)
{
	struct file *file = file_get(fd);
	if (!file || !file_replaced(fd, file))
		return file;
	file_put(file);
	return NULL;
}

void file_put(struct file *file)
{
	if (atomic_fetch_sub(&file->refs, 1) > 1)
		return;
	int saved = errno;
	int cancel_state;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	if (file->fork_depth == fork_depth) // else the object's locks and threads are the parent's
		file->ops->release(file->object);
	recycle(file);
	pthread_setcancelstate(cancel_state, NULL);
	errno = saved;
}

static void announce_close(int fd)
{
	struct file *file = file_get(fd);
	if (!file)
		return;
	int cancel_state;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	if (file->ops->closing && file->refs == 2 && file->fork_depth == fork_depth) // the table's and ours
		file->ops->closing(file->object);
	pthread_setcancelstate(cancel_state, NULL);
	file_put(file);
}

void file_replace(int fd, int from)
{
	if (fd < 0 || fd == from || (!peek(fd) && !peek(from)) || getpid() != owner)
		return;
	announce_close(fd);
	struct file *file = file_get(from);
	if (!store(fd, file) && file)
		file_put(file);
}

int fd_make_private(int fd)
{
	struct rlimit limit;
	if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
		int base = limit.rlim_cur / 2 < PRIVATE_BASE ? (int)(limit.rlim_cur / 2) : PRIVATE_BASE;
		int moved = fd < base ? REAL(fcntl)(fd, F_DUPFD_CLOEXEC, base) : -1;
		if (moved >= 0) {
			REAL(close)(fd);
			fd = moved;
		}
	}
	if (store(fd, &private_marker))
		return fd;
	REAL(close)(fd);
	return -ENOMEM;
}

void fd_close_private(int fd)
{
	if (fd < 0)
		return;
	*find_slot(fd) = NULL;
	REAL(close)(fd);
}

bool fd_is_private(int fd)
{
	return peek(fd) == &private_marker && getpid() == owner;
}

int fd_next_known(unsigned fd, unsigned last)
{
	for (; fd <= last && (long)fd <= highest; fd++)
		if (peek((int)fd))
			return (int)fd;
	return -1;
}
