#pragma once

#include "device/files.h"
#include "util/intervals.h"

// The socket on which a context's daemon hears where pages have moved.
struct move_socket {
	struct interval among_all;
	private_fd fd;
};

// The pages of one region.
struct pages {
	struct interval *pieces;	  // by the addresses at which they were registered
	const struct move_socket *socket; // NULL if no daemon knows of these pages
	uint32_t key;
};

// Any number of threads may read at once. A thread that writes may take either lock again.
// Nothing that calls malloc may run under these locks, since the hooks take them from inside malloc.
void pages_lock_to_read(void);
void pages_lock_to_write(void);
void pages_unlock(void);

// These need the lock for writing.

void pages_add_socket(struct move_socket *socket);
void pages_remove_socket(struct move_socket *socket);
// Begins to follow the pages of a range. It reports false if there is no memory.
bool pages_add(struct pages *pages, uintptr_t start, size_t length, int protection);
// Stops following them, and frees those that only they kept.
void pages_remove(struct pages *pages);
// Records that they have all been found writable.
void pages_allow_writes(const struct pages *pages);

// This needs either lock. It returns where the byte that was registered at addr is now, or NULL unless that
// has the given protection. It reduces length to the bytes that follow it there.
void *pages_locate(const struct pages *pages, uintptr_t addr, size_t *length, int protection);

// The rest take the lock themselves. Their ranges are of whole pages, at their present addresses.

// Reports whether a range has registered pages. It is false for a call that the library itself has caused.
bool pages_registered(uintptr_t start, uintptr_t end);
// Between these, neither a daemon nor a post or poll touches the process's regions.
void pages_hold(void);
void pages_resume(void);
// Records, between those two, that the program has moved a range.
void pages_moved(uintptr_t start, uintptr_t end, uintptr_t to);
// Takes the registered pages out of a range that the program is about to give back. The range stays mapped.
// With copy, the pages are about to lose their contents wherever they are mapped. pages_settle must follow.
void pages_set_aside(struct pages *aside, uintptr_t start, uintptr_t end, bool copy);
// Puts the pages back unless the range was given back.
void pages_settle(struct pages *aside, bool given_back);
// Leaves a range's pages only those rights that are in keep, and gives them those in add.
void pages_protect(uintptr_t start, uintptr_t end, int keep, int add);
