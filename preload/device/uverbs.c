// /dev/infiniband/uverbsN. The program's descriptor is the daemon's ring file, so the provider
// maps its rings with no help, and most ioctls fail in the way that makes libibverbs use write().

#include "device/uverbs.h"

#include <rdma/ib_user_ioctl_cmds.h>
#include <stdlib.h>
#include <string.h>

#include "check/check.h"
#include "check/refusals.h"
#include "daemon/command.h"
#include "device/acks.h"
#include "device/event_channel.h"
#include "device/ioctls.h"
#include "queues/allocators.h"
#include "queues/cqe.h"

PER_THREAD int verbs_opening;
PER_THREAD struct verbs_making verbs_making;

static int check_no_cqs(const struct parent_domain *domain)
{
	return domain && domain->cqs > 0 ? -EBUSY : 0;
}

// An XRC send QP has the empty receive queue that the provider expects, on its one CQ.
static int translate_qp(struct ib_uverbs_ex_create_qp *qp)
{
	if (verbs_making.xrc_send_qp || qp->qp_type == IBV_QPT_XRC_SEND) {
		qp->qp_type = IBV_QPT_XRC_SEND;
		qp->recv_cq_handle = qp->send_cq_handle;
		qp->is_srq = qp->max_recv_wr = qp->max_recv_sge = 0;
	}
	return 0;
}

// libibverbs also uses the plain command for an extended CQ that has no flags. That has them in a reserved field.
static int translate_cq(const struct context *context, const struct command *cmd)
{
	struct ib_uverbs_ex_create_cq *cq = cmd->parameters;
	uint32_t flags = CQ_INLINE_RECEIVES | (verbs_making.stamped_cq ? IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION : 0);
	if (cmd->extended)
		cq->flags |= flags;
	else
		((struct ib_uverbs_create_cq *)cmd->request)->reserved = flags;
	return events_name_channel(context, &cq->comp_channel);
}

static int translate_request(struct context *context, struct command *cmd)
{
	if (context->withheld_async_fd >= 0) {
		notice("this program's libibverbs is too old; it needs that of rdma-core 31 or later");
		return -EOPNOTSUPP;
	}
	switch (cmd->number) {
	case IB_USER_VERBS_CMD_CREATE_CQ:
		return translate_cq(context, cmd);
	case IB_USER_VERBS_CMD_CREATE_QP:
		return translate_qp(cmd->parameters);
	case IB_USER_VERBS_CMD_DEALLOC_PD:
		return check_no_cqs(table_get(&context->objects.parent_domains, ((struct ib_uverbs_dealloc_pd *)cmd->request)->pd_handle));
	default:
		return 0;
	}
}

static int relay_locked(struct context *context, const struct command *cmd, struct exchange *x)
{
	if (cmd->destroys == QUEUE_QP)
		return objects_destroy_qp(&context->objects, &context->connection, cmd->handle, x);
	int result = connection_exchange_locked(&context->connection, x);
	if (result == -EHOSTUNREACH) // the kernel's word for a neighbour that does not answer
		return -ETIMEDOUT;
	return result < 0 || cmd->driver_offset > x->data_len ? result : objects_record(&context->objects, cmd, x->data);
}

static int relay(struct context *context, const struct command *cmd, struct exchange *x)
{
	if (cmd->number == IB_USER_VERBS_CMD_DEREG_MR || cmd->number == IB_USER_VERBS_CMD_REREG_MR)
		cqe_place_all(context);
	if (regions_serve(cmd) && x->sending == 0) // what comes as a descriptor is not in this process
		return regions_command(&context->regions, cmd, x);
	struct connection *c = &context->connection;
	struct queue *resized = objects_begin_resize(&context->objects, cmd);
	struct purge stale = purge_prepare(&context->objects, cmd);
	int cancel_state;
	int result = connection_lock(c, &cancel_state);
	bool locked = result == 0;
	if (locked)
		result = relay_locked(context, cmd, x);
	if (resized) // before a new CQ can take a destroyed one's record
		objects_end_resize(resized);
	if (locked)
		connection_unlock(c, cancel_state);
	if (result == 0)
		purge_run(stale);
	return result;
}

// libibverbs gets the descriptor only when it asks again, which is its last step in opening a device.
static int install_async_events(struct context *context, struct exchange *x)
{
	struct ib_uverbs_get_context_resp *resp = (void *)x->data;
	int result = events_install(context, x, EVENTS_ASYNC);
	if (result == 0 && context->ibcontext) {
		context->withheld_async_fd = (int)resp->async_fd;
		resp->async_fd = -1;
	}
	return result;
}

static int finish_opening(struct context *context, struct ib_uverbs_attr *async_fd)
{
	context->take_over(context);
	check_refusals_start(context->ibcontext);
	async_fd->data_s64 = context->withheld_async_fd;
	context->withheld_async_fd = -1;
	return 0;
}

// What errno was before the ioctl that libibverbs has tried in the place of this write.
static PER_THREAD int errno_before_ioctl;

static int run_command(struct context *context, const struct command *cmd, struct exchange *x)
{
	// The record of a queue goes with the queue.
	const struct queue *doomed = objects_queue(&context->objects, cmd->destroys, cmd->handle);
	const void *object = doomed ? doomed->verbs_object : NULL;
	struct track *track = doomed ? doomed->track : NULL;
	struct queue_buffer buffer = doomed ? doomed->buffer : (struct queue_buffer){0};
	if (doomed && errno == ENOMEM) // the provider destroys a new queue whose ring it cannot map, and says no more than that
		ring_explain_limits(queue_bytes(doomed, cmd->destroys));

	check_before();
	uint64_t begin = bells_trace_time(context->bells);
	int result = relay(context, cmd, x);
	if (begin != 0) {
		context->bells->shared->workers[0].call_begin = begin;
		context->bells->shared->workers[0].call_end = now_ns();
	}
	check_after(context, cmd, x, result, track);
	if (result < 0)
		return result;
	if (object)
		acks_await_queue(cmd->destroys, object, (const void *)x->data);
	buffer_free(buffer);

	struct queue *made = objects_queue(&context->objects, cmd->makes, *(const uint32_t *)x->data); // the handle comes first
	if (made) {
		made->verbs_object = *(void **)cmd->parameters;
		return buffer_allocate(&context->objects, cmd, made, verbs_making.domain_of_cq);
	}
	if (cmd->number == IB_USER_VERBS_CMD_GET_CONTEXT)
		return install_async_events(context, x);
	return cmd->number == IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL ? events_install(context, x, EVENTS_COMPLETION) : 0;
}

// Destroys what the daemon has made, and the library cannot use. If that fails, the object goes with its context.
static void undo(const struct context *context, const struct command *cmd, uint32_t handle) // NOLINT(misc-no-recursion): it makes nothing
{
	static const uint32_t destroy[] = {
		[QUEUE_QP] = IB_USER_VERBS_CMD_DESTROY_QP, [QUEUE_SRQ] = IB_USER_VERBS_CMD_DESTROY_SRQ, [QUEUE_CQ] = IB_USER_VERBS_CMD_DESTROY_CQ};
	if (cmd->makes)
		VERBS_ASK(context->ibcontext, destroy[cmd->makes], &(struct ib_uverbs_destroy_qp){.qp_handle = handle}, &(uint64_t){0});
	else if (cmd->number == IB_USER_VERBS_CMD_CREATE_AH || cmd->number == CMD_ALLOC_PARENT_DOMAIN)
		VERBS_TELL(context->ibcontext, cmd->number == CMD_ALLOC_PARENT_DOMAIN ? IB_USER_VERBS_CMD_DEALLOC_PD : IB_USER_VERBS_CMD_DESTROY_AH, &handle);
}

static int give_command(struct context *context, const void *bytes, size_t len, int fd) // NOLINT(misc-no-recursion): by undo
{
	verbs_opening = 0;
	struct command cmd;
	int result = command_parse(&cmd, bytes, len);
	if (result == 0)
		result = translate_request(context, &cmd);
	if (result < 0)
		return result;

	if (errno == EPROTONOSUPPORT)
		errno = errno_before_ioctl;
	KEEP_ERRNO; // the provider cleans up after a failure with commands, and then reports errno
	struct exchange x = {.command = cmd.bytes, .command_len = len, .send = {fd}, .sending = fd >= 0};
	// Programs fail here for a wrong GID or attribute, and print no more than that they failed.
	x.explain = cmd.number == IB_USER_VERBS_CMD_MODIFY_QP || cmd.number == IB_USER_VERBS_CMD_CREATE_AH ||
		    (cmd.number == CMD_REG_DMABUF_MR && ((struct reg_dmabuf_mr_cmd *)cmd.request)->map_errno != EBADF);
	result = run_command(context, &cmd, &x);
	close_received(&x);
	if (result < 0 && x.accepted && context->ibcontext)
		undo(context, &cmd, *(const uint32_t *)x.data);
	if (result == 0 && cmd.room > 0) {
		memset(cmd.response, 0, cmd.room);
		memcpy(cmd.response, x.data, x.data_len < cmd.room ? x.data_len : cmd.room);
	}
	return result;
}

// NOLINTNEXTLINE(misc-no-recursion): by undo
int verbs_command(const struct ibv_context *ibcontext, uint32_t number, const void *request, size_t length, void *response, size_t room, int fd)
{
	struct context *context = verbs_context_of(ibcontext);
	struct {
		struct ib_uverbs_cmd_hdr header;
		uint64_t body[16];
	} message = {.header = {number, (sizeof(message.header) + length) / 4, room / 4}};
	memcpy(message.body, request, length);
	if (room > 0)
		message.body[0] = (uintptr_t)response;
	return context ? give_command(context, &message, sizeof(message.header) + length, fd) : -EBADF;
}

void *verbs_object(void *object, int result)
{
	if (result == 0)
		return object;
	free(object);
	errno = -result;
	return NULL;
}

static ssize_t write_command(void *context, const void *command, size_t len)
{
	int result = give_command(context, command, len, -1);
	return result < 0 ? result : (ssize_t)len;
}

static int serve_ioctl(void *object, void *request)
{
	struct context *context = object;
	struct ib_uverbs_ioctl_hdr *header = request;
	if (!header)
		return -EFAULT;
	if (header->object_id == UVERBS_OBJECT_ASYNC_EVENT && header->num_attrs == 1 && context->withheld_async_fd >= 0)
		return finish_opening(context, &header->attrs[0]);
	if (errno != EPROTONOSUPPORT)
		errno_before_ioctl = errno;
	return ioctl_serve(&context->connection, header);
}

static void release(void *context)
{
	check_close(context);
	context_end(context);
	context_put(context);
}

static const struct file_ops verbs_ops = {
	.device_node = true, .write = write_command, .ioctl = serve_ioctl,
	.forked = context_forked, .release = release};

int verbs_open(const char *device)
{
	struct context *context;
	int fd = context_open(device, &context);
	if (fd < 0)
		return fd;
	check_open(context, device);
	fd = file_install(fd, &verbs_ops, context);
	if (fd < 0)
		release(context);
	else
		verbs_opening = fd + 1;
	return fd;
}

void verbs_adopt(struct ibv_context *ibcontext, void (*take_over)(struct context *context))
{
	struct context *context = verbs_context_of(ibcontext);
	verbs_opening = 0;
	if (context) {
		context->ibcontext = ibcontext;
		context->take_over = take_over;
	}
}

struct context *verbs_context_of(const struct ibv_context *context)
{
	return file_object(context->cmd_fd, &verbs_ops);
}
