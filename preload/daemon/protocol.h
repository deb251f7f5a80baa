// roced's additions to the kernel's interface. The Go side is internal/abi, and a test there
// holds the two against each other.
#pragma once

#include <rdma/ib_user_verbs.h>
#include <stdatomic.h>
#include <stdint.h>

#define RUN_DIR_VARIABLE "ROCED_RUN_DIR"
#define DEFAULT_RUN_DIR "/run/roced"
#define SOCKET_NAME "verbs.sock"
#define SYSFS_NAME "sys"
#define LAST_RELEASE_OF_VERSION1 "0.0.0+272.gc470adf"

enum {
	PROTOCOL_MAGIC = 0x64636f72,
	PROTOCOL_VERSION = 2,
	MAX_COMMAND_BYTES = 4096,
	MAX_REPLY_BYTES = 49152,

	MAX_WORKERS = 32,
	QP_SLOTS = 1 << 15, // a QP's handle is its worker times this, plus its slot
	MAX_CQS = 1 << 16,
	SLOTS_PER_SUMMARY_BIT = 512,
	ARM_SOLICITED = 1,
	ARM_ANY = 2,
	ARM_QUIET = 4,
	ARM_FIRED = 8,
	ARM_OVERDUE = 16,
	ARM_LISTENER_SHIFT = 8,
	MAX_LISTENERS = 32,

	HELLO_VERBS = 1,
	HELLO_CM = 2,
	HELLO_LIST = 3,

	SEND_COPIED = 1 << 30, // a send flag: a copy of the payload follows the one SGE

	CMD_REG_SHARED_MR = 0xc2,
	CMD_DESTROY_COMP_CHANNEL = 0xc3,
	CMD_LOCATE_RANGE = 0xc4,
	CMD_BATCH = 0xc5,
	CMD_NETLINK = 0xc6,
	CMD_JOIN = 0xc7,
	CMD_WATCH = 0xc8,
	CMD_ASK_FAULT = 0xc9,
	CMD_REFRESH_COUNTERS = 0xcb,
	CMD_QUERY_GIDS = 0xcc,
};

struct hello {
	struct identity {
		uint32_t magic;
		uint32_t version;
		char release[64];
	} identity;
	uint64_t canary;
	uint32_t kind;
	uint32_t padding;
	char device[64];
};

struct welcome {
	uint32_t token;
};

// Data follows, and then the error's text.
struct reply_header {
	uint32_t errno_;
	uint32_t data_len;
};

struct locate_range {
	uint64_t addr;
	uint32_t length;
	uint32_t lkey;
	uint32_t pd_handle;
	uint32_t access;
};

struct query_gids {
	uint32_t port;
	uint32_t first;
	uint32_t count;
};

// Follows an ib_uverbs_reg_mr in CMD_REG_SHARED_MR.
struct shared_pages {
	uint64_t shared_offset;
	uint64_t shared_addr;
	uint64_t shared_length;
};

// An entry of a CQ. Only a CQ that was made with timestamps has the times.
struct completion {
	struct ib_uverbs_wc wc;
	uint64_t clock, wall; // CLOCK_MONOTONIC and CLOCK_REALTIME, in ns
};

enum { TURN_GIVEN = 1, TURN_AWAITED = 2, TURN_UNPACKS = 4, TURN_CROWDED = 8 };

enum { PARCEL_EMPTY, PARCEL_LEFT, PARCEL_TAKEN, PARCEL_RECLAIMED, PARCEL_BYTES = 0xc00 - 8 };

// Its bytes follow, padded to a multiple of 8.
struct parcel_store {
	uint64_t addr, length;
};

struct parcel {
	_Atomic uint32_t state;
	uint32_t length;
	char stores[PARCEL_BYTES];
};

// The start of the ring file.
struct doorbells {
	struct bell {
		_Atomic uint32_t asleep;
		_Atomic uint32_t yields;
		_Atomic uint32_t core; // the worker's, plus 1
		_Atomic uint32_t turn; // see wait/wait.c
		_Atomic uint32_t dozing; // like asleep, but only the end of a burst wakes it
		_Atomic uint32_t burst;	 // asks it to doze
		_Alignas(0x80) _Atomic uint64_t summary;
		_Alignas(0x100) _Atomic uint32_t faulty_verbs; // in the first bell only: see queues/faults.h
		_Alignas(0x200) _Atomic uint32_t sleepers;     // likewise: see wait/epoll.c
		_Alignas(0x400) struct parcel parcel;
		_Alignas(0x1000) _Atomic uint64_t rung[QP_SLOTS / 64];
	} workers[MAX_WORKERS];
	_Atomic uint32_t arms[MAX_CQS];
};
