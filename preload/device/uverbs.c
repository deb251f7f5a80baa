// /dev/infiniband/uverbsN. The program's descriptor is the daemon's ring file, so the provider
// maps its rings with no help, and most ioctls fail in the way that makes libibverbs use write().

#include "device/uverbs.h"

#include <rdma/ib_user_ioctl_cmds.h>
#include <string.h>

#include "check/check.h"
#include "daemon/command.h"
#include "device/event_channel.h"
#include "device/gid_table.h"
#include "memory/prefetch.h"
#include "queues/cq_clean.h"
#include "queues/mmap_limits.h"
#include "queues/parcels.h"

PER_THREAD bool verbs_opening_fast_path;
PER_THREAD bool verbs_creating_stamped_cq;

// Takes back what the provider has published, so that it does not run once the QP is ready.
// The lock waits out a move to RTS that is under way, after which the requests stand.
static int refuse_early_sends(struct connection *c, const struct qp *qp)
{
	int cancel_state;
	int result = connection_lock(c, &cancel_state);
	if (result < 0)
		return result;
	if (qp->state < IBV_QPS_RTS) {
		ring_set_producer(&qp->send.ring, ring_consumer(&qp->send.ring));
		result = -EINVAL;
	}
	connection_unlock(c, cancel_state);
	return result;
}

// The stock provider rings after it has published its sends.
static int ring_for_provider(struct context *context, const struct ib_uverbs_post_send *cmd)
{
	const struct qp *qp = table_get(&context->objects.qps, cmd->qp_handle);
	if (!qp)
		return -ENOENT;
	int result = qp->state < IBV_QPS_RTS ? refuse_early_sends(&context->connection, qp) : 0;
	if (result == 0)
		bells_ring(context->bells, qp->handle, false);
	return result;
}

static int arm_for_provider(struct context *context, const struct ib_uverbs_req_notify_cq *cmd)
{
	if (!table_get(&context->objects.cqs, cmd->cq_handle))
		return -ENOENT;
	bells_arm(context->bells, cmd->cq_handle, cmd->solicited_only, 0);
	return 0;
}

// Serves the two commands by which the stock provider posts and arms.
static ssize_t doorbell(void *object, const void *command, size_t len)
{
	struct context *context = object;
	struct {
		struct ib_uverbs_cmd_hdr header;
		union {
			struct ib_uverbs_post_send post;
			struct ib_uverbs_req_notify_cq notify;
		};
	} cmd;
	if (len < sizeof(cmd.header) || len > sizeof(cmd))
		return 0;
	memcpy(&cmd, command, len);
	bool posts = cmd.header.command == IB_USER_VERBS_CMD_POST_SEND && len == sizeof(cmd.header) + sizeof(cmd.post);
	bool arms = cmd.header.command == IB_USER_VERBS_CMD_REQ_NOTIFY_CQ && len == sizeof(cmd.header) + sizeof(cmd.notify);
	if ((!posts && !arms) || (size_t)cmd.header.in_words * 4 != len)
		return 0;
	int result = connection_check(&context->connection);
	if (result == 0)
		result = posts ? ring_for_provider(context, &cmd.post) : arm_for_provider(context, &cmd.notify);
	return result < 0 ? result : (ssize_t)len;
}

static int translate_request(const struct context *context, struct command *cmd)
{
	switch (cmd->number) {
	case IB_USER_VERBS_CMD_CREATE_CQ: // which libibverbs also uses for an extended CQ with no flags
		((struct ib_uverbs_create_cq *)cmd->request)->reserved = verbs_creating_stamped_cq ? IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION : 0;
		return events_name_channel(context, &((struct ib_uverbs_create_cq *)cmd->request)->comp_channel);
	case EXTENDED(IB_USER_VERBS_EX_CMD_CREATE_CQ):
		if (verbs_creating_stamped_cq)
			((struct ib_uverbs_ex_create_cq *)cmd->request)->flags |= IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION;
		return events_name_channel(context, &((struct ib_uverbs_ex_create_cq *)cmd->request)->comp_channel);
	default:
		return 0;
	}
}

static int register_region(struct context *context, const struct ib_uverbs_reg_mr *cmd, struct exchange *x)
{
	struct connection *c = &context->connection;
	int result = sharing_pages() ? share_register(&context->shares, c, x, cmd) : connection_exchange_locked(c, x);
	if (result == 0 && context->fast_path)
		regions_add(&context->regions, cmd, (const void *)x->data);
	return result;
}

static int deregister_region(struct context *context, const struct ib_uverbs_dereg_mr *cmd, struct exchange *x)
{
	// Even a deregistration that fails may have revoked the key.
	regions_remove(&context->regions, cmd->mr_handle);
	int result = connection_exchange_locked(&context->connection, x);
	if (result == 0)
		share_deregistered(&context->shares, cmd->mr_handle);
	else
		parcels_refuse(); // the region may live on, and nothing would tell when its pages go
	return result;
}

static int relay_locked(struct context *context, const struct command *cmd, struct exchange *x)
{
	if (cmd->number == IB_USER_VERBS_CMD_REG_MR)
		return register_region(context, cmd->request, x);
	if (cmd->number == IB_USER_VERBS_CMD_DEREG_MR)
		return deregister_region(context, cmd->request, x);
	if (cmd->number == IB_USER_VERBS_CMD_DESTROY_QP)
		return objects_destroy_qp(&context->objects, &context->connection, ((const struct ib_uverbs_destroy_qp *)cmd->request)->qp_handle, x);
	if (cmd->number == IB_USER_VERBS_CMD_REREG_MR) { // its range may change, so the daemon makes its copies from now on
		parcels_refuse();
		regions_remove(&context->regions, ((const struct ib_uverbs_rereg_mr *)cmd->request)->mr_handle);
		share_reregistering(&context->shares, cmd->request);
	}
	int result = connection_exchange_locked(&context->connection, x);
	if (result == -EHOSTUNREACH) // the kernel's word for a neighbour that does not answer
		return -ETIMEDOUT;
	return result < 0 ? result : objects_record(&context->objects, &context->connection, cmd, x);
}

static int relay(struct context *context, const struct command *cmd, struct exchange *x)
{
	struct connection *c = &context->connection;
	struct queue *resized = objects_begin_resize(&context->objects, cmd);
	struct purge stale = purge_prepare(&context->objects, cmd);
	int cancel_state;
	int result = connection_lock(c, &cancel_state);
	if (result == 0) {
		result = orphan_watch(&context->watcher); // in a forked child
		if (result == 0)
			result = relay_locked(context, cmd, x);
		connection_unlock(c, cancel_state);
	}
	if (resized)
		objects_end_resize(resized);
	if (result == 0 && context->fast_path) // else the provider polls, under a lock of its own
		purge_run(stale);
	return result;
}

// What errno was before the ioctl that libibverbs has tried in the place of this write.
static PER_THREAD int errno_before_ioctl;

static ssize_t write_command(void *object, const void *command, size_t len)
{
	struct context *context = object;
	struct command cmd;
	int result = command_parse(&cmd, command, len);
	if (result == 0)
		result = translate_request(context, &cmd);
	if (result < 0)
		return result;

	int writers_errno = errno == EPROTONOSUPPORT ? errno_before_ioctl : errno;
	shortage_explain(&context->objects, &cmd, writers_errno);
	struct exchange x = {.command = cmd.bytes, .command_len = len};
	// Programs fail here for a wrong GID or attribute, and print no more than that they failed.
	x.explain = cmd.number == IB_USER_VERBS_CMD_MODIFY_QP || cmd.number == IB_USER_VERBS_CMD_CREATE_AH;
	struct track *destroyed = check_before(context, &cmd);
	result = relay(context, &cmd, &x);
	check_after(context, &cmd, &x, result, destroyed);
	if (result == 0 && cmd.number == IB_USER_VERBS_CMD_GET_CONTEXT)
		result = events_install(context, &x, EVENTS_ASYNC);
	if (result == 0 && cmd.number == IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL)
		result = events_install(context, &x, EVENTS_COMPLETION);
	close_received(&x);
	if (result < 0)
		return result;
	if (cmd.room > 0) {
		memset(cmd.response, 0, cmd.room);
		memcpy(cmd.response, x.data, x.data_len < cmd.room ? x.data_len : cmd.room);
	}
	errno = writers_errno; // the provider cleans up after a failure with commands, and then reports errno
	return (ssize_t)len;
}

static int serve_ioctl(void *object, void *request)
{
	struct connection *c = &((struct context *)object)->connection;
	struct ib_uverbs_ioctl_hdr *header = request;
	if (!header)
		return -EFAULT;
	if (header->object_id == UVERBS_OBJECT_MR && header->method_id == UVERBS_METHOD_ADVISE_MR)
		return prefetch_ioctl(c, header);
	if (header->object_id == UVERBS_OBJECT_DEVICE && header->method_id == UVERBS_METHOD_QUERY_GID_ENTRY)
		return gids_query_entry(c, header);
	if (header->object_id == UVERBS_OBJECT_DEVICE && header->method_id == UVERBS_METHOD_QUERY_GID_TABLE)
		return gids_query_table(c, header);
	if (errno != EPROTONOSUPPORT)
		errno_before_ioctl = errno;
	return -EPROTONOSUPPORT;
}

static void release(void *context)
{
	check_close(context);
	context_end(context);
	context_put(context);
}

static const struct file_ops verbs_ops = {
	.device_node = true, .doorbell = doorbell, .write = write_command, .ioctl = serve_ioctl,
	.forked = context_forked, .release = release};

int verbs_open(const char *device)
{
	struct context *context;
	int fd = context_open(device, verbs_opening_fast_path, &context);
	if (fd < 0)
		return fd;
	check_open(context, device);
	fd = file_install(fd, &verbs_ops, context);
	if (fd < 0)
		release(context);
	return fd;
}

struct context *verbs_context_of(const struct ibv_context *context)
{
	return file_object(context->cmd_fd, &verbs_ops);
}
