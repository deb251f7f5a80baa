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
#include "device/gid_table.h"
#include "memory/prefetch.h"
#include "queues/allocators.h"
#include "queues/cqe.h"
#include "queues/mmap_limits.h"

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

static int translate_request(struct context *context, struct command *cmd)
{
	uint32_t cq_flags = CQ_INLINE_RECEIVES | (verbs_making.stamped_cq ? IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION : 0);
	if (context->withheld_async_fd >= 0) {
		notice("this program's libibverbs is too old; it needs that of rdma-core 31 or later");
		return -EOPNOTSUPP;
	}
	switch (cmd->number) {
	case IB_USER_VERBS_CMD_CREATE_CQ: // which libibverbs also uses for an extended CQ with no flags
		((struct ib_uverbs_create_cq *)cmd->request)->reserved = cq_flags;
		return events_name_channel(context, &((struct ib_uverbs_create_cq *)cmd->request)->comp_channel);
	case EXTENDED(IB_USER_VERBS_EX_CMD_CREATE_CQ):
		((struct ib_uverbs_ex_create_cq *)cmd->request)->flags |= cq_flags;
		return events_name_channel(context, &((struct ib_uverbs_ex_create_cq *)cmd->request)->comp_channel);
	case IB_USER_VERBS_CMD_CREATE_QP: // its request is the extended one's, behind a pointer
		return translate_qp((void *)((uint64_t *)cmd->request + 1));
	case EXTENDED(IB_USER_VERBS_EX_CMD_CREATE_QP):
		return translate_qp(cmd->request);
	case IB_USER_VERBS_CMD_DEALLOC_PD:
		return check_no_cqs(table_get(&context->objects.parent_domains, ((struct ib_uverbs_dealloc_pd *)cmd->request)->pd_handle));
	default:
		return 0;
	}
}

static int relay_locked(struct context *context, const struct command *cmd, struct exchange *x)
{
	if (cmd->number == IB_USER_VERBS_CMD_DESTROY_QP)
		return objects_destroy_qp(&context->objects, &context->connection, ((const struct ib_uverbs_destroy_qp *)cmd->request)->qp_handle, x);
	int result = connection_exchange_locked(&context->connection, x);
	if (result == -EHOSTUNREACH) // the kernel's word for a neighbour that does not answer
		return -ETIMEDOUT;
	return result < 0 ? result : objects_record(&context->objects, &context->connection, cmd, x);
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

static int run_command(struct context *context, struct command *cmd, const void *bytes, size_t len, int fd)
{
	verbs_opening = 0;
	int result = command_parse(cmd, bytes, len);
	if (result == 0)
		result = translate_request(context, cmd);
	if (result < 0)
		return result;

	int writers_errno = errno == EPROTONOSUPPORT ? errno_before_ioctl : errno;
	mmap_limits_explain(&context->objects, cmd, writers_errno);
	struct exchange x = {.command = cmd->bytes, .command_len = len, .send = {fd}, .sending = fd >= 0};
	// Programs fail here for a wrong GID or attribute, and print no more than that they failed.
	x.explain = cmd->number == IB_USER_VERBS_CMD_MODIFY_QP || cmd->number == IB_USER_VERBS_CMD_CREATE_AH ||
		    (cmd->number == CMD_REG_DMABUF_MR && ((struct reg_dmabuf_mr_cmd *)cmd->request)->map_errno != EBADF);
	const void *doomed = acks_object(&context->objects, cmd);
	struct track *destroyed = check_before(context, cmd);
	struct queue_buffer buffer = buffer_at_stake(&context->objects, cmd);
	uint64_t begin = bells_trace_time(context->bells);
	result = relay(context, cmd, &x);
	if (begin != 0) {
		context->bells->shared->workers[0].call_begin = begin;
		context->bells->shared->workers[0].call_end = now_ns();
	}
	check_after(context, cmd, &x, result, destroyed);
	if (result == 0 && cmd->number == IB_USER_VERBS_CMD_GET_CONTEXT)
		result = install_async_events(context, &x);
	if (result == 0 && cmd->number == IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL)
		result = events_install(context, &x, EVENTS_COMPLETION);
	close_received(&x);
	if (result < 0)
		return result;
	acks_follow(&context->objects, cmd, x.data, doomed);
	buffer_free(buffer);
	if (cmd->room > 0) {
		memset(cmd->response, 0, cmd->room);
		memcpy(cmd->response, x.data, x.data_len < cmd->room ? x.data_len : cmd->room);
	}
	errno = writers_errno; // the provider cleans up after a failure with commands, and then reports errno
	return 0;
}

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
	struct command cmd;
	return context ? run_command(context, &cmd, &message, sizeof(message.header) + length, fd) : -EBADF;
}

void *verbs_object(void *object, int result)
{
	if (result == 0)
		return object;
	free(object);
	errno = -result;
	return NULL;
}

static void destroy_new_queue(const struct context *context, uint32_t made_by, uint32_t handle)
{
	made_by &= IB_USER_VERBS_CMD_COMMAND_MASK;
	uint32_t destroy = made_by == IB_USER_VERBS_CMD_CREATE_QP   ? IB_USER_VERBS_CMD_DESTROY_QP
			   : made_by == IB_USER_VERBS_CMD_CREATE_CQ ? IB_USER_VERBS_CMD_DESTROY_CQ
								    : IB_USER_VERBS_CMD_DESTROY_SRQ;
	struct ib_uverbs_destroy_qp request = {.qp_handle = handle}; // the three have this layout
	struct ib_uverbs_destroy_cq_resp response;
	VERBS_ASK(context->ibcontext, destroy, &request, &response); // if it fails, the queue goes with its context
}

static ssize_t write_command(void *object, const void *command, size_t len)
{
	struct context *context = object;
	struct command cmd;
	int result = run_command(context, &cmd, command, len, -1);
	if (result == 0 && cmd.room >= sizeof(uint32_t)) {
		uint32_t handle; // first in the response of a command that makes an object
		memcpy(&handle, cmd.response, sizeof(handle));
		result = buffer_allocate(&context->objects, &cmd, handle, verbs_making.domain_of_cq);
		if (result < 0)
			destroy_new_queue(context, cmd.number, handle);
	}
	return result < 0 ? result : (ssize_t)len;
}

static int serve_ioctl(void *object, void *request)
{
	struct context *context = object;
	struct connection *c = &context->connection;
	struct ib_uverbs_ioctl_hdr *header = request;
	if (!header)
		return -EFAULT;
	if (header->object_id == UVERBS_OBJECT_ASYNC_EVENT && header->num_attrs == 1 && context->withheld_async_fd >= 0)
		return finish_opening(context, &header->attrs[0]);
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
