#pragma once

#include "daemon/command.h"
#include "daemon/connection.h"
#include "memory/pages.h"

// The regions that this process has registered with a context. The lock of pages.h guards them.
struct regions {
	struct connection *connection;
	struct interval *by_key, *by_handle;
	struct move_socket moves;
};

// Whether the hooks see the pages that free gives back.
extern _Atomic bool allocator_watched;

// A forked child calls this again.
void regions_init(struct regions *regions, struct connection *c);
// Gives the daemon the socket for moves, unless it has it. The caller has the connection to itself.
int regions_open(struct regions *regions);
void regions_release(struct regions *regions);

// Faults pages in, and reports false where the kernel could not pin them.
bool fault_in(uintptr_t start, size_t length, bool write);

// Reports whether a command registers or deregisters memory, which regions_command runs.
bool regions_serve(const struct command *cmd);
int regions_command(struct regions *regions, const struct command *cmd, struct exchange *x);

// These copy from and to wherever a region's pages are now, and never fault. addr is as a work request gives it.

// Reports false if only the daemon can read the bytes, or can tell that they are not there. It makes no system call.
bool region_read(struct regions *regions, uint32_t lkey, uint64_t addr, uint32_t length, void *to);
// Stores each byte once, and the last eight after all others. What the library cannot write it has the daemon write,
// so the caller must not hold the connection's lock. It reports false if the key is gone or a page is not writable.
bool region_write(struct regions *regions, uint32_t lkey, uint64_t addr, uint32_t length, const void *from);
// Returns the address of bytes that can be read in one piece, or NULL. It holds until the program gives them back.
const void *region_locate(const struct regions *regions, uint32_t lkey, uint64_t addr, uint32_t length);
