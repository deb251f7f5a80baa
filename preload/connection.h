#pragma once

#include <errno.h>
#include <pthread.h>

#include "files.h"
#include "protocol.h"

struct connection {
	pid_t pid;
	unsigned fork_depth;
	struct welcome welcome;
	_Atomic bool lost;   // it takes no more commands
	_Atomic bool closed; // by the program; set under the lock
	int socket;
	int twin;	      // a private duplicate of the program's descriptor
	pthread_mutex_t lock; // one command at a time
};

struct greeting {
	uint32_t kind;
	uint32_t features;
	const char *device;
	uint64_t witness;
};

struct exchange {
	const void *command;
	size_t command_len;
	int send[2];
	unsigned sending;
	bool explain; // print the cause of any refusal

	_Alignas(8) char data[2048];
	size_t data_len;
	int received[1 + MAX_WORKERS]; // the caller's to close
	unsigned receiving;
};

// Connects and greets. x brings the descriptors to send, and returns those of the welcome, of
// which the first is for the program. After success, connection_release must follow.
int connection_open(struct connection *c, const struct greeting *greeting, struct exchange *x);
// Between these the thread has the connection to itself and cannot be cancelled.
int connection_lock(struct connection *c, int *cancel_state);
void connection_unlock(struct connection *c, int cancel_state);
int connection_exchange_locked(struct connection *c, struct exchange *x);
int connection_exchange(struct connection *c, struct exchange *x);
void close_received(struct exchange *x);
// Records that the daemon has gone.
void connection_lose(struct connection *c);
// Returns once the daemon has freed all that the connection owned.
void connection_end(struct connection *c);
void connection_release(struct connection *c);

int connection_refuse_child(void);

// Fails in a forked child of the process that connected.
static inline int connection_check_owner(const struct connection *c)
{
	return c->fork_depth == fork_depth ? 0 : connection_refuse_child();
}

// Fails if the connection cannot take a command. It makes no system call.
static inline int connection_check(const struct connection *c)
{
	int result = connection_check_owner(c);
	return result == 0 && c->lost ? -EIO : result;
}
