// The way to the checker of rocectl run --check. Its side is cmd/rocectl/internal/check/messages.go.
#pragma once

#include <stddef.h>

#include "util/process.h"

// The messages, each with its values, and after a semicolon what follows them.
enum check_kind {
	CHECK_HELLO,	   // the ID of the process, its parent's or 0, the run directory's device and inode; that directory and the program's name, each with a NUL. Brings standard error, maps and mem
	CHECK_SITE,	   // ; the return addresses of the site
	CHECK_OPEN,	   // ; the device's name. Brings the daemon's watch, if it has one
	CHECK_CLOSE,	   //
	CHECK_EXIT,	   //
	CHECK_COMMAND,	   // errno, the lengths of the command and the data, RLIMIT_MEMLOCK, exempt from it; the command, data and text
	CHECK_TRACKS,	   // QP number, the addresses of its two tracks
	CHECK_REFUSED,	   // errno, kind of queue, handle, wr_id, opcode or -1, SGEs, inline bytes, whether a fault is set
	CHECK_FAILED,	   // QP number, wr_id, status, whether it is a receive. The site is the request's
	CHECK_OVERRUN,	   // QP number, requests in the queue, signalled ones among them, the queue's depth
	CHECK_READS,	   // QP number, READs and atomics under way
	CHECK_CHANGED,	   // QP number, wr_id, address, length, bytes that the QP is known to have received, whether given back, whether repeated
	CHECK_LOST,	   // key, address, length (0 if it is the program's again), enum giving_back
	CHECK_STALE,	   // QP number or 0, wr_id, key, address, length, whether only AddressSanitizer knows
};

struct check_message {
	uint16_t kind;
	uint16_t waits; // for a byte in reply
	uint32_t site;
	const void *context;
	uint64_t values[8];
};

// Set while the thread runs the library's own code, whose use of memory is not the program's.
// It is volatile because the compiler believes that malloc and free cannot read it.
extern PER_THREAD volatile unsigned check_inside;

// Connects, unless the process has. Reports whether it has a checker.
bool check_connect(void);
bool check_connected(void);
// Sends a message, with a descriptor unless that is -1. Returns the reply if it waits for one. Without a checker it returns false.
bool check_send(struct check_message message, const void *payload, size_t length, int fd);

static inline void check_tell(struct check_message message)
{
	check_send(message, NULL, 0, -1);
}

static inline bool check_ask(struct check_message message)
{
	message.waits = true;
	return check_send(message, NULL, 0, -1);
}
