#pragma once

#include <errno.h>
#include <pthread.h>
#include <sys/uio.h>

#include "daemon/protocol.h"
#include "device/files.h"

// An open file in the daemon. A forked child keeps the first socket, which holds the file open,
// but gives its commands on a socket of its own.
struct connection {
	uint32_t kind;
	pid_t pid;		// the process that can give commands now
	unsigned forks_before;	// fork_count when it was opened
	struct welcome welcome; // of the first socket
	_Atomic bool lost;	// it takes no more commands
	_Atomic bool closed;	// by the program; set under the lock
	private_fd first, own;
	private_fd twin;      // a duplicate of the program's descriptor
	uint32_t core;	      // of which the daemon was last told, plus 1
	pthread_mutex_t lock; // one command at a time
};

struct exchange {
	uint32_t number; // if it is not 0, the command is only a body, and gets a header with this number
	const void *command;
	size_t command_len;
	int send[2];
	unsigned sending;
	bool explain; // print the cause of any refusal

	bool accepted; // by the daemon
	_Alignas(8) char data[2048];
	struct iovec long_data; // if set, it takes the place of data
	size_t data_len;
	int received[1 + MAX_WORKERS]; // the caller's to close
	unsigned receiving;
};

// An exchange for a command that no library of rdma-core gives.
#define OWN_COMMAND(command_number, body, length) ((struct exchange){.number = (command_number), .command = (body), .command_len = (length)})

// Connects and sends the hello. x returns the descriptors of the welcome, of which the first is for the
// program. After success, connection_release must follow.
int connection_open(struct connection *c, uint32_t kind, const char *device, struct exchange *x);
// Is connection_open for an rdma_cm channel that is lost and locked. If it fails, nothing has changed.
int connection_reopen(struct connection *c, struct exchange *x);
// Between these the thread cannot be cancelled. It has the connection to itself, except
// while a command of its own waits in the daemon for a neighbour or for pages.
int connection_lock(struct connection *c, int *cancel_state);
void connection_unlock(struct connection *c, int cancel_state);
int connection_exchange_locked(struct connection *c, struct exchange *x);
int connection_exchange(struct connection *c, struct exchange *x);
// Sends one message with some descriptors, past every hook and cancellation point.
ssize_t send_message(int socket, struct iovec head, struct iovec rest, const int *fds, size_t count);
// Gives one command on a new connection to the list of devices.
int connection_ask(struct exchange *x);
void close_received(struct exchange *x);
// Records that the daemon has gone.
void connection_lose(struct connection *c);
// Returns once the daemon has freed all that the file owned, unless another process still has it.
void connection_end(struct connection *c);
void connection_release(struct connection *c);

// Serves file_ops.forked, for an object that begins with its connection.
void connection_forked(void *connection);
// Gives a forked child its own socket to each device node now, instead of at its first command.
void connections_join(void);

// Fails if the connection cannot take a command. It makes no system call.
static inline int connection_check(const struct connection *c)
{
	return c->lost ? -EIO : 0;
}
