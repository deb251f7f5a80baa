// After it has destroyed an object, rdma-core waits until the program has acknowledged all of its events, and a
// program that has forgotten one hangs there. The library does that waiting first, so that it can tell of it.

#include "device/acks.h"

#include <infiniband/verbs.h>
#include <sys/uio.h>

#include "check/link.h"
#include "check/sites.h"

enum { PATIENCE_MS = 500, LOOK_US = 500 };

__attribute__((no_sanitize("thread"))) static void await(enum ack_waiter waiter, const volatile uint32_t *acknowledged, uint32_t got)
{
	uint64_t start = now_ns();
	// libibverbs waits for equal counts, and so also hangs after too many acknowledgements.
	for (uint32_t next = PATIENCE_MS; waiter < ACKS_OF_ID ? *acknowledged != got : *acknowledged < got; usleep(LOOK_US)) {
		struct {
			struct ib_uverbs_cmd_hdr header;
			struct unacknowledged_cmd body;
		} cmd = {{CMD_UNACKNOWLEDGED, sizeof(cmd) / 4, 0}, {waiter, got, *acknowledged, (now_ns() - start) / 1000000}};
		if (cmd.body.waited_ms < next)
			continue;
		if (next == PATIENCE_MS)
			check_send((struct check_message){.kind = CHECK_UNACKNOWLEDGED, .site = check_site()}, &cmd.body, sizeof(cmd.body), -1);
		connection_ask(&(struct exchange){.command = &cmd, .command_len = sizeof(cmd)}); // only rocectl why misses it
		next = cmd.body.waited_ms + UNACKNOWLEDGED_EVERY_MS;
	}
}

// Returns the table of the kind of object that a command makes or destroys. Each record in it begins with a struct queue.
static struct table *table_of(struct objects *objects, uint32_t command, bool destroys)
{
	switch (command & ~IB_USER_VERBS_CMD_FLAG_EXTENDED) {
	case IB_USER_VERBS_CMD_CREATE_CQ:
		return destroys ? NULL : &objects->cqs;
	case IB_USER_VERBS_CMD_CREATE_QP:
		return destroys ? NULL : &objects->qps;
	case IB_USER_VERBS_CMD_CREATE_SRQ:
	case IB_USER_VERBS_CMD_CREATE_XSRQ:
		return destroys ? NULL : &objects->srqs;
	case IB_USER_VERBS_CMD_DESTROY_CQ:
		return destroys ? &objects->cqs : NULL;
	case IB_USER_VERBS_CMD_DESTROY_QP:
		return destroys ? &objects->qps : NULL;
	case IB_USER_VERBS_CMD_DESTROY_SRQ:
		return destroys ? &objects->srqs : NULL;
	default:
		return NULL;
	}
}

const void *acks_object(struct objects *objects, const struct command *cmd)
{
	struct table *table = table_of(objects, cmd->number, true);
	const struct queue *queue = table ? table_get(table, ((const struct ib_uverbs_destroy_qp *)cmd->request)->qp_handle) : NULL;
	return queue ? queue->verbs_object : NULL;
}

void acks_follow(struct objects *objects, const struct command *cmd, const void *response, const void *object)
{
	const uint32_t *words = response; // a new object's handle, or the events that a destroyed one has had
	struct table *table = table_of(objects, cmd->number, false);
	struct queue *made = table ? table_get(table, words[0]) : NULL;
	if (made) // its user_handle follows the response pointer, which an extended command has elsewhere
		made->verbs_object = ((const void *const *)cmd->request)[cmd->number & IB_USER_VERBS_CMD_FLAG_EXTENDED ? 0 : 1];
	if (!object)
		return;
	if (cmd->number == IB_USER_VERBS_CMD_DESTROY_CQ) {
		await(ACKS_OF_COMPLETIONS, &((const struct ibv_cq *)object)->comp_events_completed, words[0]);
		await(ACKS_OF_CQ, &((const struct ibv_cq *)object)->async_events_completed, words[1]);
	} else if (cmd->number == IB_USER_VERBS_CMD_DESTROY_QP) {
		await(ACKS_OF_QP, &((const struct ibv_qp *)object)->events_completed, words[0]);
	} else {
		await(ACKS_OF_SRQ, &((const struct ibv_srq *)object)->events_completed, words[0]);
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
