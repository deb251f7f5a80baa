// The libc calls that search directories. They read them by inner calls that no hook sees.

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <fts.h>
#include <ftw.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>

#include "device/paths.h"
#include "util/msan.h"
#include "util/process.h"

typedef int entry_filter(const struct dirent *entry);
typedef int entry_order(const struct dirent **left, const struct dirent **right);

static bool append(struct dirent ***list, size_t *count, const struct dirent *entry)
{
	struct dirent **longer = reallocarray(*list, *count + 1, sizeof(struct dirent *));
	if (!longer)
		return false;
	*list = longer;
	longer[*count] = calloc(1, sizeof(*entry));
	return longer[*count] && memcpy(longer[(*count)++], entry, offsetof(struct dirent, d_name) + strlen(entry->d_name));
}

static int scan(DIR *stream, struct dirent ***result, entry_filter *keep, entry_order *order)
{
	struct dirent **list = NULL;
	size_t count = 0;
	for (const struct dirent *entry; (entry = readdir(stream));) {
		if ((keep && !keep(entry)) || append(&list, &count, entry))
			continue;
		while (count > 0)
			free(list[--count]);
		free(list);
		return -1;
	}
	if (order && list)
		qsort(list, count, sizeof(struct dirent *), (comparison_fn_t)order);
	*result = list;
	return (int)count;
}

// Reports whether a directory is in the tree, or may have an entrance to it.
static bool shows_tree(int dir, const char *name)
{
	UNCHECKED_BY_MSAN;
	char real[PATH_BYTES];
	int fd = path_near_tree(name) ? openat(dir, name, O_PATH | O_DIRECTORY | O_CLOEXEC) : -1;
	if (fd < 0)
		return false;
	bool shows = path_of_directory(fd, real) && (strncmp(real, "/sys/", strlen("/sys/")) == 0 || strncmp(real, "/dev", strlen("/dev")) == 0);
	close(fd);
	return shows;
}

static int scan_at(int dir, const char *name, struct dirent ***list, entry_filter *keep, entry_order *order)
{
	int fd = openat(dir, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	DIR *stream = fd < 0 ? NULL : fdopendir(fd);
	if (!stream) {
		if (fd >= 0)
			close(fd);
		return -1;
	}
	int count = scan(stream, list, keep, order);
	closedir(stream);
	return count;
}

HOOK int scandir(const char *name, struct dirent ***list, entry_filter *keep, entry_order *order)
{
	return shows_tree(AT_FDCWD, name) ? scan_at(AT_FDCWD, name, list, keep, order) : REAL(scandir)(name, list, keep, order);
}
TWIN(scandir64, scandir);

HOOK int scandirat(int dir, const char *name, struct dirent ***list, entry_filter *keep, entry_order *order)
{
	return shows_tree(dir, name) ? scan_at(dir, name, list, keep, order) : REAL(scandirat)(dir, name, list, keep, order);
}
TWIN(scandirat64, scandirat);

static void *open_for_glob(const char *name)
{
	return opendir(name);
}

static struct dirent *read_for_glob(void *stream)
{
	return readdir(stream);
}

static void close_for_glob(void *stream)
{
	closedir(stream);
}

HOOK int glob(const char *pattern, int flags, int (*failed)(const char *name, int error), glob_t *found)
{
	if ((flags & GLOB_ALTDIRFUNC) || !path_near_tree(pattern))
		return REAL(glob)(pattern, flags, failed, found);
	found->gl_opendir = open_for_glob;
	found->gl_readdir = read_for_glob;
	found->gl_closedir = close_for_glob;
	found->gl_stat = stat;
	found->gl_lstat = lstat;
	int result = REAL(glob)(pattern, flags | GLOB_ALTDIRFUNC, failed, found);
	found->gl_flags &= ~GLOB_ALTDIRFUNC;
	return result;
}
TWIN(glob64, glob);

// A walk that starts in the tree runs on the tree itself. The program is shown only the end of each name.
static const char *start_of_walk(const char *name, struct path *path)
{
	if (name && path_in_tree(name) && !strstr(name, "..") && path_place(name, path))
		return path->text;
	return redirect(AT_FDCWD, name, false, path);
}

static size_t hidden_length(const char *name)
{
	return path_shown(name) - name;
}

struct visitor {
	__nftw_func_t with_place;
	__ftw_func_t without_place;
};

static PER_THREAD struct visitor visitor;

static int visit(const char *name, const struct stat *st, int kind, struct FTW *place)
{
	struct visitor own = visitor; // the program's function may start another walk
	size_t hidden = hidden_length(name);
	struct stat shown = *st;
	if (hidden > 0 && (kind == FTW_SL || S_ISCHR(st->st_mode)) && lstat(name + hidden, &shown) == 0 && S_ISCHR(shown.st_mode))
		kind = FTW_F;
	int result = own.with_place ? own.with_place(name + hidden, &shown, kind, &(struct FTW){place->base - (int)hidden, place->level})
				    : own.without_place(name + hidden, &shown, kind == FTW_SLN ? FTW_NS : kind);
	visitor = own;
	return result;
}

// Before glibc 2.36, dlsym finds x86-64's oldest nftw, which ignores FTW_ACTIONRETVAL.
static __typeof__(&nftw) real_nftw(void)
{
#ifdef __x86_64__
	return dlvsym(RTLD_NEXT, "nftw", "GLIBC_2.3.3");
#else
	return dlsym(RTLD_NEXT, "nftw");
#endif
}

HOOK int nftw(const char *name, __nftw_func_t function, int descriptors, int flags)
{
	struct path path;
	name = start_of_walk(name, &path);
	if (path.kind == PATH_OTHER)
		return real_nftw()(name, function, descriptors, flags);
	path_note_chdir(flags & FTW_CHDIR);
	visitor = (struct visitor){.with_place = function};
	return real_nftw()(name, visit, descriptors, flags);
}
TWIN(nftw64, nftw);

HOOK int ftw(const char *name, __ftw_func_t function, int descriptors)
{
	struct path path;
	name = start_of_walk(name, &path);
	if (path.kind == PATH_OTHER)
		return REAL(ftw)(name, function, descriptors);
	visitor = (struct visitor){.without_place = function};
	return real_nftw()(name, visit, descriptors, 0);
}
TWIN(ftw64, ftw);

HOOK FTS *fts_open(char *const *names, int options, int (*order)(const FTSENT **left, const FTSENT **right))
{
	size_t count = 0;
	bool near = false;
	for (; names[count]; count++)
		near |= path_near_tree(names[count]);
	if (!near)
		return REAL(fts_open)(names, options, order);
	struct path *paths = calloc(count, sizeof(*paths));
	const char **starts = calloc(count + 1, sizeof(*starts));
	for (size_t i = 0; paths && starts && i < count; i++) {
		starts[i] = start_of_walk(names[i], &paths[i]);
		path_note_chdir(paths[i].kind != PATH_OTHER);
	}
	FTS *walk = paths && starts ? REAL(fts_open)((char *const *)starts, options, order) : NULL;
	free(paths);
	free(starts);
	return walk;
}
TWIN(fts64_open, fts_open);

// Sets how much of the current entry's name is hidden. libc must see all of it, and it begins at the walk's own fts_path.
static void hide_start(const FTS *walk, size_t hidden)
{
	FTSENT *entry = walk->fts_cur;
	entry->fts_pathlen += entry->fts_path - walk->fts_path - hidden;
	entry->fts_path = walk->fts_path + hidden;
}

static size_t now_hidden(const FTS *walk)
{
	return walk->fts_cur && walk->fts_cur->fts_info != FTS_INIT ? (size_t)(walk->fts_cur->fts_path - walk->fts_path) : 0;
}

HOOK FTSENT *fts_read(FTS *walk)
{
	if (path_near_tree(NULL) && now_hidden(walk) > 0)
		hide_start(walk, 0);
	FTSENT *entry = REAL(fts_read)(walk);
	if (entry && path_near_tree(NULL) && hidden_length(entry->fts_path) > 0)
		hide_start(walk, hidden_length(entry->fts_path));
	return entry;
}
TWIN(fts64_read, fts_read);

HOOK FTSENT *fts_children(FTS *walk, int options)
{
	size_t hidden = path_near_tree(NULL) ? now_hidden(walk) : 0;
	if (hidden > 0)
		hide_start(walk, 0);
	FTSENT *children = REAL(fts_children)(walk, options);
	if (hidden > 0)
		hide_start(walk, hidden);
	return children;
}
TWIN(fts64_children, fts_children);
