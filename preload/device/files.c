// The table from descriptors to the library's files.
//
// Every read and write of the process looks here, so lookups take no lock. That is safe because
// neither the table's pages nor a struct file are ever freed: a file is only used again, and
// file_get looks a second time once it holds a reference.

#include "device/files.h"

#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "util/process.h"

enum {
	PAGE_SLOTS = 1 << 15,
	PAGES = INT_MAX / PAGE_SLOTS + 1,
	// Private descriptors start here, clear of the numbers that programs pick for dup2.
	PRIVATE_BASE = 512,
};

typedef struct file *_Atomic slot;

static slot *_Atomic pages[PAGES];
static _Atomic int highest = -1;

// A private descriptor's entry is a file too. Its object is the descriptor's home.
static const struct file_ops private_ops[2];
static pthread_key_t sleeping_on;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // for growth, free_files and a file's renewal
static struct file *free_files;

// The process that the table describes. A child of vfork shares the table but not the
// descriptors, and must leave it alone.
static _Atomic pid_t owner;

_Atomic unsigned fork_count;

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

static bool is_private(const struct file *file)
{
	return file->ops == &private_ops[FD_LOST_BY_CHILD] || file->ops == &private_ops[FD_KEPT_BY_CHILD];
}

static void before_fork(void)
{
	pthread_mutex_lock(&lock);
	fork_count++;
}

static void in_parent(void)
{
	pthread_mutex_unlock(&lock);
}

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares fd
#define FOR_EACH_KNOWN(fd) for (int fd = fd_next_known(0, INT_MAX); (fd) >= 0; (fd) = fd_next_known((fd) + 1U, INT_MAX))

// The other threads are gone, so their references are counted out.
static void in_child(void)
{
	pthread_mutex_unlock(&lock);
	owner = getpid();
	FOR_EACH_KNOWN(fd)
		peek(fd)->refs = 0;
	struct file *in_use = pthread_getspecific(sleeping_on);
	if (in_use)
		in_use->refs++;
	FOR_EACH_KNOWN(fd) {
		struct file *file = peek(fd);
		file->refs++;
		if (file->ops == &private_ops[FD_LOST_BY_CHILD])
			fd_close_private(file->object);
		else if (file->ops->forked)
			file->ops->forked(file->object);
	}
}

static void put_at_thread_exit(void *file)
{
	file_put(file);
}

static void start(void)
{
	owner = getpid();
	pthread_atfork(before_fork, in_parent, in_child);
	if (pthread_key_create(&sleeping_on, put_at_thread_exit) != 0)
		sleeping_on = PTHREAD_KEYS_MAX; // no key, so a cancelled thread keeps its file open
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
	if (old && is_private(old) && *(private_fd *)old->object == fd) // it was closed where no hook could see it
		*(private_fd *)old->object = -1;
	if (old)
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

bool file_adopt(int fd, const struct file_ops *ops, void *object)
{
	struct stat st;
	struct file *file = REAL(fstat)(fd, &st) == 0 ? allocate() : NULL;
	if (file) {
		file->ops = ops;
		file->object = object;
		file->dev = st.st_dev;
		file->ino = st.st_ino;
		file->epoll_fd = -1;
		file->refs = 1;
		if (store(fd, file))
			return true;
		file->refs = 0;
		recycle(file);
	}
	return false;
}

int file_install(int fd, const struct file_ops *ops, void *object)
{
	if (file_adopt(fd, ops, object))
		return fd;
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
		if (!file || is_private(file))
			return NULL;
		unsigned refs = file->refs;
		if (refs == 0 || !atomic_compare_exchange_weak(&file->refs, &refs, refs + 1))
			continue;
		if (peek(fd) == file)
			return file;
		file_put(file);
	}
}

static bool still_is(int fd, const struct file *file)
{
	struct stat st;
	return REAL(fstat)(fd, &st) == 0 && st.st_dev == file->dev && st.st_ino == file->ino;
}

bool file_replaced(int fd, struct file *file)
{
	if (still_is(fd, file))
		return false;
	pthread_mutex_lock(&lock);
	bool renewed = still_is(fd, file);
	pthread_mutex_unlock(&lock);
	if (renewed)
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

const struct file_ops *file_kind(int fd)
{
	struct file *file = file_get_checked(fd);
	if (!file)
		return NULL;
	const struct file_ops *ops = file->ops;
	file_put(file);
	return ops;
}

void file_put(struct file *file)
{
	if (atomic_fetch_sub(&file->refs, 1) > 1)
		return;
	KEEP_ERRNO;
	int cancel_state;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	if (file->ops->release)
		file->ops->release(file->object);
	recycle(file);
	pthread_setcancelstate(cancel_state, NULL);
}

struct file *file_sleep(struct file *file)
{
	struct file *outer = pthread_getspecific(sleeping_on);
	pthread_setspecific(sleeping_on, file);
	return outer;
}

void file_wake(struct file *file, struct file *outer)
{
	pthread_setspecific(sleeping_on, outer);
	file_put(file);
}

static void announce_close(int fd)
{
	struct file *file = file_get(fd);
	if (!file)
		return;
	int cancel_state;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	if (file->ops->closing && file->refs == 2) // the table's and ours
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

void file_renew(const void *object, int from)
{
	struct stat st;
	struct file *renewed = NULL;
	pthread_mutex_lock(&lock);
	FOR_EACH_KNOWN(fd) {
		struct file *file = peek(fd);
		if (!file || file->object != object || !still_is(fd, file))
			continue;
		renewed = file;
		bool watched = file->epoll_fd >= 0 && file->watched_fd == fd && REAL(epoll_ctl)(file->epoll_fd, EPOLL_CTL_DEL, fd, NULL) == 0;
		REAL(dup3)(from, fd, REAL(fcntl)(fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
		if (watched)
			REAL(epoll_ctl)(file->epoll_fd, EPOLL_CTL_ADD, fd, &file->watched_for);
	}
	if (renewed && REAL(fstat)(from, &st) == 0)
		renewed->ino = st.st_ino;
	pthread_mutex_unlock(&lock);
}

void file_note_epoll(int epoll_fd, int operation, int fd, const struct epoll_event *event)
{
	struct file *file = file_get(fd);
	if (!file)
		return;
	if (file->ops->watched)
		file->ops->watched(file->object, epoll_fd, operation, event);
	if (operation != EPOLL_CTL_DEL) {
		pthread_mutex_lock(&lock);
		file->epoll_fd = epoll_fd;
		file->watched_fd = fd;
		file->watched_for = *event;
		pthread_mutex_unlock(&lock);
	}
	file_put(file);
}

// Returns a duplicate among the high numbers, or -1 if there is no room or fd is high enough.
static int duplicate_above(int fd, bool unless_high)
{
	struct rlimit limit = {0};
	getrlimit(RLIMIT_NOFILE, &limit);
	int base = limit.rlim_cur / 2 < PRIVATE_BASE ? (int)(limit.rlim_cur / 2) : PRIVATE_BASE;
	return unless_high && fd >= base ? -1 : REAL(fcntl)(fd, F_DUPFD_CLOEXEC, base);
}

int fd_make_private(private_fd *home, int fd, enum fd_heredity heredity)
{
	*home = -1;
	if (fd < 0)
		return -errno;
	int moved = duplicate_above(fd, true);
	if (moved >= 0) {
		REAL(close)(fd);
		fd = moved;
	}
	fd = file_install(fd, &private_ops[heredity], (void *)home);
	if (fd < 0)
		return fd;
	*home = fd;
	return 0;
}

void fd_close_private(private_fd *home)
{
	int fd = atomic_exchange(home, -1);
	const struct file *file = peek(fd);
	if (!file || !is_private(file) || file->object != (void *)home)
		return;
	bool ours = still_is(fd, file);
	store(fd, NULL);
	if (ours)
		REAL(close)(fd);
}

void fd_move_private(private_fd *to, private_fd *from)
{
	fd_close_private(to);
	*to = atomic_exchange(from, -1);
	peek(*to)->object = (void *)to;
}

bool fd_is_private(int fd)
{
	const struct file *file = peek(fd);
	return file && is_private(file) && getpid() == owner && still_is(fd, file);
}

int fd_vacate(int fd)
{
	if (!fd_is_private(fd))
		return 0;
	const struct file *file = peek(fd);
	private_fd *home = file->object;
	int moved = duplicate_above(fd, false);
	if (moved < 0)
		moved = REAL(fcntl)(fd, F_DUPFD_CLOEXEC, 0);
	moved = moved < 0 ? -EMFILE : file_install(moved, file->ops, (void *)home);
	if (moved < 0)
		return moved;
	*home = moved;
	store(fd, NULL);
	return REAL(close)(fd);
}

int fd_next_known(unsigned fd, unsigned last)
{
	for (; fd <= last && (long)fd <= highest; fd++)
		if (peek((int)fd))
			return (int)fd;
	return -1;
}
