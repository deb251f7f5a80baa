#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { PATH_BYTES = 768 };

enum path_kind {
	PATH_OTHER,
	PATH_TREE, // an entry of the daemon's tree
	PATH_NODE, // one that stands for a device node
};

struct path {
	enum path_kind kind;
	const char *shown; // the path as the program knows it, with no links. NULL if the tree had no part in it
	char text[PATH_BYTES];
};

// Returns name itself, or where it leads by way of the tree. That is absolute, and written to path.
// Unless it has to do with RDMA, a name costs no system call.
const char *redirect(int dir, const char *name, bool follow, struct path *path);
// Writes a directory's absolute name as the program knows it. dir may be AT_FDCWD.
bool path_of_directory(int dir, char name[PATH_BYTES]);
// Returns the end of an absolute name in the tree, which is the name that the program knows, or else name.
const char *path_shown(const char *name);
// Reports whether the tree stands in for an absolute name that has no links in it.
bool path_in_tree(const char *name);
// Writes the place in the tree of such a name, whose end is that name.
bool path_place(const char *name, struct path *path);

// The names under which the tree's directories appear in real ones.
extern const char *const path_entrances[3];
bool path_is_entrance(const char *name, size_t len);

// Reports whether a process that uses this name, or has used others, may come to list /dev or a directory of /sys.
bool path_near_tree(const char *name);
// These say from where a relative name may start in the tree.
void path_note_open_directory(void);
void path_note_chdir(bool into_tree);
void path_note_fchdir(void);
// The directory that holds the tree: the run directory, or in it that of the process's network namespace.
const char *path_tree_dir(void);
