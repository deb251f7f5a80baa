#pragma once

#include "daemon/connection.h"
#include "queues/objects.h"

// What finds out that a context's daemon has gone.
struct watcher {
	struct connection *connection;
	struct objects *objects;
	_Atomic uint64_t next_look_ms;

	bool needs_thread; // the stock provider polls
	pid_t thread_of;   // the process in which it runs, or 0
	pthread_t thread;
	private_fd stop, status;
};

// The library has found a CQ empty. This flushes its QPs' work if the daemon has gone, and then reports true.
bool orphan_look(struct watcher *watcher, const struct cq *cq);
// Starts the thread, if it is needed and this process does not have it yet. The connection's lock is held, or not yet shared.
int orphan_watch(struct watcher *watcher);
void orphan_stop(struct watcher *watcher);
// Counts the library's threads, which touch no memory that a program registers.
unsigned orphan_threads(void);
