// The libc calls that enter or list a directory. The listing of a real directory, such as
// /sys/class or /dev, ends with the entrances that the tree has in it.

#include <dirent.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device/paths.h"
#include "util/msan.h"
#include "util/process.h"

HOOK int chdir(const char *name)
{
	struct path path;
	name = redirect(AT_FDCWD, name, true, &path);
	path_note_chdir(path.kind == PATH_TREE);
	return REAL(chdir)(name);
}

HOOK int fchdir(int dir)
{
	path_note_fchdir();
	return REAL(fchdir)(dir);
}

static char *show_directory(char *name)
{
	const char *shown = name ? path_shown(name) : NULL;
	return shown == name ? name : memmove(name, shown, strlen(shown) + 1);
}

HOOK char *getcwd(char *name, size_t len)
{
	return show_directory(REAL(getcwd)(name, len));
}

HOOK char *__getcwd_chk(char *name, size_t len, size_t room)
{
	check_room(len, room);
	return getcwd(name, len);
}

HOOK char *get_current_dir_name(void)
{
	return show_directory(REAL(get_current_dir_name)());
}

HOOK DIR *opendir(const char *name)
{
	struct path path;
	name = redirect(AT_FDCWD, name, true, &path);
	if (path.kind == PATH_TREE)
		path_note_open_directory();
	return REAL(opendir)(name);
}

// How far a stream has come past its real entries. A record is never freed, only used again, so no lock is needed.
struct ending {
	DIR *_Atomic stream;
	size_t next; // of path_entrances
	struct dirent entry;
	struct ending *other;
};

static struct ending *_Atomic endings;

static struct ending *find_ending(DIR *stream)
{
	struct ending *e = endings;
	while (e && e->stream != stream)
		e = e->other;
	return e;
}

static struct ending *start_ending(DIR *stream)
{
	for (struct ending *e = endings; e; e = e->other) {
		DIR *none = NULL;
		if (atomic_compare_exchange_strong(&e->stream, &none, stream)) {
			e->next = 0;
			return e;
		}
	}
	struct ending *e = calloc(1, sizeof(*e));
	if (!e)
		return NULL;
	e->stream = stream;
	while (!atomic_compare_exchange_weak(&endings, &e->other, e))
		continue;
	return e;
}

static void forget_ending(DIR *stream)
{
	struct ending *e = find_ending(stream);
	if (e)
		e->stream = NULL;
}

// Finds the place of a name that the tree stands in for, inside a real directory.
static bool find_entrance(const char *directory, const char *entrance, struct path *path)
{
	char name[PATH_BYTES + NAME_MAX + 1];
	(void)snprintf(name, sizeof(name), "%s/%s", directory, entrance);
	return !path_in_tree(directory) && path_in_tree(name) && path_place(name, path);
}

static struct dirent *next_entrance(DIR *stream)
{
	UNCHECKED_BY_MSAN;
	char directory[PATH_BYTES];
	if (!path_of_directory(dirfd(stream), directory))
		return NULL;
	struct ending *e = find_ending(stream);
	for (size_t i = e ? e->next : 0; i < COUNT(path_entrances); i++) {
		struct path path;
		struct stat st;
		if (!find_entrance(directory, path_entrances[i], &path) || REAL(lstat)(path.text, &st) < 0)
			continue;
		e = e ? e : start_ending(stream);
		if (!e)
			return NULL;
		e->next = i + 1;
		e->entry = (struct dirent){.d_ino = st.st_ino, .d_reclen = sizeof(e->entry), .d_type = IFTODT(st.st_mode)};
		memcpy(e->entry.d_name, path_entrances[i], strlen(path_entrances[i]));
		return &e->entry;
	}
	return NULL;
}

// Gives a node its type, and reports false for one of the kernel's own entries that the tree hides.
static bool show_entry(DIR *stream, struct dirent *entry)
{
	UNCHECKED_BY_MSAN;
	char directory[PATH_BYTES];
	struct path path;
	bool entrance = path_is_entrance(entry->d_name, strlen(entry->d_name));
	if ((!entrance && strncmp(entry->d_name, "uverbs", strlen("uverbs")) != 0) || !path_of_directory(dirfd(stream), directory))
		return true;
	if (strcmp(directory, "/dev/infiniband") == 0)
		entry->d_type = DT_CHR;
	return !entrance || !find_entrance(directory, entry->d_name, &path);
}

HOOK struct dirent *readdir(DIR *stream)
{
	if (!path_near_tree(NULL))
		return REAL(readdir)(stream);
	for (;;) {
		struct dirent *entry = REAL(readdir)(stream);
		int saved = errno;
		bool shown = !entry || show_entry(stream, entry);
		entry = entry ? entry : next_entrance(stream);
		errno = saved;
		if (shown)
			return entry;
	}
}
TWIN(readdir64, readdir);

HOOK void rewinddir(DIR *stream)
{
	forget_ending(stream);
	REAL(rewinddir)(stream);
}

HOOK void seekdir(DIR *stream, long position)
{
	forget_ending(stream);
	REAL(seekdir)(stream, position);
}

HOOK int closedir(DIR *stream)
{
	forget_ending(stream);
	return REAL(closedir)(stream);
}
