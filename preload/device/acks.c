// After it has destroyed an object, rdma-core waits until the program has acknowledged all of its events, and a
// program that has forgotten one hangs there. The library does that waiting first, so that it can tell of it.

#include "device/acks.h"

#include <infiniband/verbs.h>
#include <sys/uio.h>

#include "check/link.h"
#include "check/sites.h"
#include "daemon/connection.h"

enum { PATIENCE_MS = 500, LOOK_US = 500 };

__attribute__((no_sanitize("thread"))) static void await(enum ack_waiter waiter, const volatile uint32_t *acknowledged, uint32_t got)
{
	uint64_t start = now_ns();
	// libibverbs waits for equal counts, and so also hangs after too many acknowledgements.
	for (uint32_t next = PATIENCE_MS; waiter < ACKS_OF_ID ? *acknowledged != got : *acknowledged < got; usleep(LOOK_US)) {
		struct unacknowledged_cmd cmd = {waiter, got, *acknowledged, (now_ns() - start) / 1000000};
		if (cmd.waited_ms < next)
			continue;
		if (next == PATIENCE_MS)
			check_send((struct check_message){.kind = CHECK_UNACKNOWLEDGED, .site = check_site()}, &cmd, sizeof(cmd), -1);
		connection_ask(&OWN_COMMAND(CMD_UNACKNOWLEDGED, &cmd, sizeof(cmd))); // only rocectl why misses it
		next = cmd.waited_ms + UNACKNOWLEDGED_EVERY_MS;
	}
}

void acks_await_queue(enum queue_kind kind, const void *object, const uint32_t *reported)
{
	if (kind == QUEUE_CQ) {
		await(ACKS_OF_COMPLETIONS, &((const struct ibv_cq *)object)->comp_events_completed, reported[0]);
		await(ACKS_OF_CQ, &((const struct ibv_cq *)object)->async_events_completed, reported[1]);
	} else if (kind == QUEUE_QP) {
		await(ACKS_OF_QP, &((const struct ibv_qp *)object)->events_completed, reported[0]);
	} else {
		await(ACKS_OF_SRQ, &((const struct ibv_srq *)object)->events_completed, reported[0]);
	}
}

// How librdmacm's private record of an ID begins, from rdma-core 31 on.
struct private_id {
	char before_event[352]; // a struct rdma_cm_id, whose header the build does without
	void *event;
	char after_event[56];
	void *device, *private_data;
	size_t private_length;
	uint32_t acknowledged, error, synchronous;
	pthread_cond_t cond;
	pthread_mutex_t mutex;
	uint32_t handle;
};

// The handle vouches for the layout. librdmacm itself acknowledges the event that a synchronous ID holds, but only afterwards.
void acks_await_id(enum ack_waiter waiter, uint64_t uid, uint32_t handle, uint32_t reported)
{
	KEEP_ERRNO;
	struct private_id copy;
	struct iovec to = {&copy, sizeof(copy)};
	struct iovec from = {(void *)uid, sizeof(copy)};
	if (reported > 0 && process_vm_readv(getpid(), &to, 1, &from, 1, 0) == sizeof(copy) && copy.handle == handle && !copy.event)
		await(waiter, &((const struct private_id *)uid)->acknowledged, reported);
}
