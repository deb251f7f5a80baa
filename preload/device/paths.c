// The RDMA parts of /sys and /dev, which the daemon keeps as a tree in its run directory.
//
// A name is followed one part at a time, as the kernel would follow it if the tree were mounted
// in those places. That takes system calls, so it is done only for a name that mentions RDMA,
// or that may start inside the tree.

#include "device/paths.h"

#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "daemon/protocol.h"
#include "util/msan.h"
#include "util/process.h"

#define SYSFS "/sys"
#define NODES "/dev/infiniband"

enum { MAX_LINKS = 40 };

const char *const path_entrances[3] = {"infiniband", "infiniband_verbs", "rdma_cm"};

static _Atomic bool near_tree, works_in_tree, holds_directories;

static bool is(const char *part, size_t len, const char *word)
{
	return len == strlen(word) && memcmp(part, word, len) == 0;
}

bool path_is_entrance(const char *name, size_t len)
{
	for (size_t i = 0; i < COUNT(path_entrances); i++)
		if (is(name, len, path_entrances[i]))
			return true;
	return false;
}

// Reports whether a part of name is an entrance. It also notes a name that comes near the tree.
static bool mentions_rdma(const char *name)
{
	bool found = false;
	for (const char *part = name + strspn(name, "/"), *next; *part; part = next) {
		size_t len = strcspn(part, "/");
		next = part + len + strspn(part + len, "/");
		found |= path_is_entrance(part, len);
		if (!near_tree && (found || is(part, len, "sys") || (is(part, len, "dev") && strchr(".*i", *next))))
			near_tree = true;
	}
	return found;
}

bool path_near_tree(const char *name)
{
	return (name && mentions_rdma(name)) || near_tree;
}

// A shell hands its directory on.
__attribute__((constructor)) static void note_first_directory(void)
{
	const char *name = getenv("PWD");
	works_in_tree = name && mentions_rdma(name);
}

void path_note_open_directory(void)
{
	holds_directories = true;
}

void path_note_chdir(bool into_tree)
{
	if (into_tree) // it is never cleared, because the call may be that of a child of vfork
		works_in_tree = holds_directories = true;
}

void path_note_fchdir(void)
{
	path_note_chdir(holds_directories);
}

// Returns what follows dir in name, or NULL if name is not dir or inside it.
static const char *below(const char *name, const char *dir)
{
	size_t len = strlen(dir);
	return strncmp(name, dir, len) == 0 && (name[len] == '/' || name[len] == '\0') ? name + len : NULL;
}

bool path_in_tree(const char *name)
{
	return below(name, NODES) || ((below(name, SYSFS "/class") || below(name, SYSFS "/devices")) && mentions_rdma(name));
}

// Empty unless the daemon has a node for each network namespace.
static char namespace_dir[PATH_BYTES];

static void find_namespace_dir(void)
{
	struct stat own;
	int len = snprintf(namespace_dir, sizeof(namespace_dir), "%s/" NAMESPACES_NAME, settings()->run_dir);
	if (REAL(access)(namespace_dir, F_OK) == 0 && REAL(stat)("/proc/thread-self/ns/net", &own) == 0)
		(void)snprintf(namespace_dir + len, sizeof(namespace_dir) - len, "/%lu", own.st_ino);
	else
		namespace_dir[0] = '\0';
}

// The daemon starts a namespace's node at the first connection from there, and closes an empty one only after that.
__attribute__((noinline)) static void await_node(void)
{
	char ready[sizeof(namespace_dir) + sizeof(READY_NAME)];
	(void)snprintf(ready, sizeof(ready), "%s/" READY_NAME, namespace_dir);
	if (REAL(access)(ready, F_OK) == 0)
		return;
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	(void)snprintf(address.sun_path, sizeof(address.sun_path), "%.96s/" SOCKET_NAME, settings()->run_dir);
	int fd = REAL(socket)(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
	if (TEMP_FAILURE_RETRY(REAL(connect)(fd, (struct sockaddr *)&address, sizeof(address))) == 0 && shutdown(fd, SHUT_WR) == 0)
		TEMP_FAILURE_RETRY(REAL(read)(fd, &(char){0}, 1));
	REAL(close)(fd);
}

const char *path_tree_dir(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	KEEP_ERRNO;
	pthread_once(&once, find_namespace_dir);
	if (!namespace_dir[0])
		return settings()->run_dir;
	await_node();
	return namespace_dir;
}

// The kernel names directories without links, so this does too once the directory exists.
static const char *real_tree_dir(void)
{
	static char known[PATH_MAX];
	static _Atomic enum { UNKNOWN, LOOKING, KNOWN } state;
	const char *dir = path_tree_dir();
	__typeof__(+state) unknown = UNKNOWN;
	if (atomic_compare_exchange_strong(&state, &unknown, LOOKING))
		state = REAL(realpath)(dir, known) ? KNOWN : UNKNOWN;
	return state == KNOWN ? known : dir;
}

// The tree is the run directory's "sys", and has "dev" inside it.
// NOLINTNEXTLINE(misc-redundant-expression): that is the assertion
_Static_assert(sizeof(SYSFS) == sizeof("/" SYSFS_NAME), "a name in /sys is the end of its place in the tree");

bool path_place(const char *name, struct path *path)
{
	int len = snprintf(path->text, sizeof(path->text), "%s%s%s", real_tree_dir(), below(name, SYSFS) ? "" : SYSFS, name);
	if (len < 0 || (size_t)len >= sizeof(path->text))
		return false;
	path->shown = path->text + len - strlen(name);
	const char *node = below(name, NODES);
	path->kind = node && *node && !strchr(node + 1, '/') ? PATH_NODE : PATH_TREE;
	return true;
}

const char *path_shown(const char *name)
{
	const char *end = mentions_rdma(name) ? below(name, real_tree_dir()) : NULL;
	if (end && below(end, SYSFS NODES))
		end += strlen(SYSFS);
	return end && path_in_tree(end) ? end : name;
}

static bool read_link(const char *link, char target[PATH_BYTES])
{
	ssize_t len = REAL(readlink)(link, target, PATH_BYTES);
	if (len <= 0 || len == PATH_BYTES)
		return false;
	target[len] = '\0';
	const char *shown = path_shown(target);
	memmove(target, shown, strlen(shown) + 1);
	return true;
}

bool path_of_directory(int dir, char name[PATH_BYTES])
{
	char link[32] = "/proc/thread-self/cwd";
	if (dir != AT_FDCWD)
		(void)snprintf(link, sizeof(link), "/proc/thread-self/fd/%d", dir);
	return read_link(link, name) && name[0] == '/';
}

// A name that is being followed. The root is the empty string.
struct walk {
	char done[PATH_BYTES];
	char left[PATH_BYTES];
	bool by_tree;
};

// Puts a link's target before what is left, and returns to the directory where that starts.
static bool follow_link(struct walk *w, const char *target, const char *rest)
{
	size_t len = strlen(target);
	if (len + strlen(rest) >= sizeof(w->left))
		return false;
	memmove(w->left + len, rest, strlen(rest) + 1);
	memcpy(w->left, target, len);
	*(target[0] == '/' ? w->done : strrchr(w->done, '/')) = '\0';
	return true;
}

// A part that does not exist is passed over: the call itself finds that out. path serves as room.
static bool walk(struct walk *w, bool follow, struct path *path)
{
	char target[PATH_BYTES];
	const char *rest = w->left;
	for (int links = 0; rest[strspn(rest, "/")] != '\0';) {
		const char *part = rest + strspn(rest, "/");
		size_t len = strcspn(part, "/");
		size_t at = strlen(w->done);
		rest = part + len;
		if (is(part, len, "..") && at > 0)
			*strrchr(w->done, '/') = '\0';
		if (is(part, len, "..") || is(part, len, "."))
			continue;
		if (at + len + 2 >= sizeof(w->done)) // with room for a slash at the end
			return false;
		w->done[at] = '/';
		*(char *)mempcpy(w->done + at + 1, part, len) = '\0';
		bool in_tree = path_in_tree(w->done);
		w->by_tree |= in_tree;
		if (in_tree && !path_place(w->done, path))
			return false;
		if ((in_tree && path->kind == PATH_NODE) || (!*rest && !follow) || !read_link(in_tree ? path->text : w->done, target))
			continue;
		if (++links > MAX_LINKS || !follow_link(w, target, rest))
			return false;
		rest = w->left;
	}
	if (*rest || !*w->done)
		memcpy(w->done + strlen(w->done), "/", 2);
	return true;
}

__attribute__((noinline)) static bool resolve(int dir, const char *name, bool follow, struct path *path)
{
	struct walk w = {0};
	if (strlen(name) >= sizeof(w.left) || (name[0] != '/' && !path_of_directory(dir, w.done)))
		return false;
	w.by_tree = path_in_tree(w.done);
	if (!w.by_tree && !mentions_rdma(name))
		return false;
	if (strcmp(w.done, "/") == 0)
		w.done[0] = '\0';
	memcpy(w.left, name, strlen(name) + 1);
	if (!walk(&w, follow, path) || !w.by_tree)
		return false;
	if (path_in_tree(w.done))
		return path_place(w.done, path);
	path->kind = PATH_OTHER;
	path->shown = memcpy(path->text, w.done, sizeof(path->text));
	return true;
}

const char *redirect(int dir, const char *name, bool follow, struct path *path)
{
	UNCHECKED_BY_MSAN;
	if (name && *name && (mentions_rdma(name) || (name[0] != '/' && (dir == AT_FDCWD ? works_in_tree : holds_directories)))) {
		int saved = errno;
		bool resolved = resolve(dir, name, follow, path);
		errno = saved;
		if (resolved)
			return path->text;
	}
	path->kind = PATH_OTHER;
	path->shown = NULL;
	return name;
}
