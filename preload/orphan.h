#pragma once

#include "connection.h"
#include "objects.h"

// The thread that flushes a context's work once its daemon has gone.
struct watcher {
	struct connection *connection;
	struct objects *objects;
	pthread_t thread;
	bool started;
};

int orphan_watch(struct watcher *watcher, struct connection *c, struct objects *objects);
// Follows connection_end.
void orphan_stop(struct watcher *watcher);
// Counts the library's threads, which touch no memory that a program registers.
unsigned orphan_threads(void);
