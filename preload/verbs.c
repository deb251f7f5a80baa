// /dev/infiniband/uverbsN. The program's descriptor is the daemon's ring file, so the provider
// maps its rings with no help, and an ioctl fails in the way that makes libibverbs use write().

#include <fcntl.h>
#include <rdma/rdma_user_rxe.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "preload.h"

#define EXTENDED(command) (IB_USER_VERBS_CMD_FLAG_EXTENDED | (command))

enum { EVENT_DEVICE_FATAL = 8, QP_ATTR_STATE = 1, QP_STATE_RTS = 3 };

// A copy of a command, and the parts of it that the library looks at.
struct command {
	_Alignas(8) char bytes[MAX_COMMAND_BYTES];
	uint32_t number;
	void *request;
	char *response; // the program's buffer
	size_t room;
	size_t driver_offset; // of an extended command's response
};

// The daemon reaches registered memory through these, with the rights of this process alone.
static void open_memory(struct exchange *x)
{
	x->send[0] = REAL(open)("/proc/self/mem", O_RDWR | O_CLOEXEC);
	x->send[1] = x->send[0] < 0 ? -1 : REAL(open)("/proc/self/maps", O_RDONLY | O_CLOEXEC);
	if (x->send[1] >= 0) {
		x->sending = 2;
		return;
	}
	notice("cannot open /proc/self/mem (%s), so no memory can be registered; %s", strerrordesc_np(errno),
	       errno == EACCES ? "a process that has changed its user must call prctl(PR_SET_DUMPABLE, 1) first"
			       : "check that /proc is mounted, and the limit on open files");
	if (x->send[0] >= 0)
		REAL(close)(x->send[0]);
}

// Takes over the workers' eventfds.
static int attach(struct connection *c, struct exchange *x)
{
	int result = 0;
	for (unsigned i = 1; i < x->receiving; i++) {
		c->wake[c->workers] = fd_make_private(x->received[i]);
		if (c->wake[c->workers++] < 0)
			result = -ENOMEM;
	}
	x->receiving = 1;
	c->may_send = calloc((size_t)MAX_WORKERS * QP_SLOTS / 64, sizeof(*c->may_send));
	if (result < 0 || !c->may_send)
		return -ENOMEM;
	void *doorbells = mmap(NULL, sizeof(*c->doorbells), PROT_READ | PROT_WRITE, MAP_SHARED, c->twin, 0);
	if (doorbells == MAP_FAILED)
		return -errno;
	c->doorbells = doorbells;
	return orphan_watch(c);
}

int verbs_open(const char *device)
{
	struct exchange x = {0};
	struct connection *c;
	open_memory(&x);
	int result = connection_open(HELLO_VERBS, device, &x, &c);
	while (x.sending > 0)
		REAL(close)(x.send[--x.sending]);
	return result < 0 ? result : connection_install(c, &x, FILE_VERBS, attach(c, &x));
}

void verbs_release(struct connection *c)
{
	orphan_stop(c);
	share_release(c);
	free((void *)c->may_send);
	if (c->doorbells)
		munmap(c->doorbells, sizeof(*c->doorbells));
	while (c->workers > 0)
		fd_close_private(c->wake[--c->workers]);
}

// All of this is sequentially consistent: the worker sets asleep and then reads the bits, so
// either it sees them or we see it asleep.
static int ring(struct connection *c, uint32_t qp_handle)
{
	uint32_t worker = qp_handle / QP_SLOTS;
	uint32_t slot = qp_handle % QP_SLOTS;
	if (worker >= c->workers || !(c->may_send[qp_handle / 64] >> (qp_handle % 64) & 1))
		return -EINVAL;
	struct bell *bell = &c->doorbells->workers[worker];
	bell->rung[slot / 64] |= UINT64_C(1) << (slot % 64);
	bell->summary |= UINT64_C(1) << (slot / SLOTS_PER_SUMMARY_BIT);
	if (bell->asleep && atomic_exchange(&bell->asleep, 0)) {
		// A raw call, as write is a cancellation point and this wake-up must not be lost.
		const uint64_t one = 1;
		syscall(SYS_write, c->wake[worker], &one, sizeof(one));
	}
	return 0;
}

static int arm(struct connection *c, const struct ib_uverbs_req_notify_cq *cmd)
{
	if (cmd->cq_handle >= MAX_CQS)
		return -EINVAL;
	c->doorbells->arms[cmd->cq_handle] |= cmd->solicited_only ? ARM_SOLICITED : ARM_ANY;
	return 0;
}

ssize_t verbs_doorbell(struct connection *c, const void *command, size_t len)
{
	struct ib_uverbs_cmd_hdr header;
	struct ib_uverbs_post_send post;
	struct ib_uverbs_req_notify_cq notify;
	const char *request = (const char *)command + sizeof(header);
	if (len != sizeof(header) + sizeof(post) && len != sizeof(header) + sizeof(notify))
		return 0;
	memcpy(&header, command, sizeof(header));
	if ((size_t)header.in_words * 4 != len)
		return 0;

	int result;
	if (header.command == IB_USER_VERBS_CMD_POST_SEND && len == sizeof(header) + sizeof(post)) {
		memcpy(&post, request, sizeof(post));
		result = connection_check(c);
		if (result == 0)
			result = ring(c, post.qp_handle);
	} else if (header.command == IB_USER_VERBS_CMD_REQ_NOTIFY_CQ && len == sizeof(header) + sizeof(notify)) {
		memcpy(&notify, request, sizeof(notify));
		result = connection_check(c);
		if (result == 0)
			result = arm(c, &notify);
	} else {
		return 0;
	}
	return result < 0 ? result : (ssize_t)len;
}

// The daemon checks the framing. Past the command's end the copy is zero, so that any request
// can be read here whatever its length.
static int parse(struct command *cmd, const void *bytes, size_t len)
{
	enum { LONGEST_REQUEST = 256 };
	const struct ib_uverbs_cmd_hdr *header = (void *)cmd->bytes;
	if (len < sizeof(*header) || len > sizeof(cmd->bytes))
		return -EINVAL;
	memset(cmd->bytes, 0, LONGEST_REQUEST);
	memcpy(cmd->bytes, bytes, len);
	cmd->number = header->command;
	cmd->request = cmd->bytes + sizeof(*header);
	// Both forms have the response pointer right after the first header.
	const struct ib_uverbs_ex_cmd_hdr *ex = cmd->request;
	cmd->response = (char *)ex->response;
	cmd->room = (size_t)header->out_words * 4;
	cmd->driver_offset = 0;
	if (cmd->number & IB_USER_VERBS_CMD_FLAG_EXTENDED) {
		cmd->request = cmd->bytes + sizeof(*header) + sizeof(*ex);
		cmd->driver_offset = (size_t)header->out_words * 8;
		cmd->room = cmd->driver_offset + (size_t)ex->provider_out_words * 8;
	} else if (cmd->number == IB_USER_VERBS_CMD_MODIFY_SRQ) {
		const struct rxe_modify_srq_cmd *driver = (void *)((struct ib_uverbs_modify_srq *)cmd->request)->driver_data;
		cmd->response = (char *)driver->mmap_info_addr;
		cmd->room = cmd->response ? sizeof(struct mminfo) : 0;
	}
	return cmd->room > 0 && !cmd->response ? -EFAULT : 0;
}

// Puts a completion channel's handle in the place of its descriptor.
static int name_channel(struct connection *c, int32_t *field)
{
	if (*field < 0)
		return 0;
	struct file *file = file_get(*field);
	if (!file)
		return -EBADF;
	int result = file->kind == FILE_CHANNEL && file->connection == c ? 0 : -EBADF;
	*field = (int32_t)file->handle;
	file_put(file);
	return result;
}

static int translate_request(struct connection *c, struct command *cmd)
{
	switch (cmd->number) {
	case IB_USER_VERBS_CMD_CREATE_CQ:
		return name_channel(c, &((struct ib_uverbs_create_cq *)cmd->request)->comp_channel);
	case EXTENDED(IB_USER_VERBS_EX_CMD_CREATE_CQ):
		return name_channel(c, &((struct ib_uverbs_ex_create_cq *)cmd->request)->comp_channel);
	default:
		return 0;
	}
}

// Both responses that bring a descriptor have its number first, where the daemon put a handle.
static int install_events(struct connection *c, struct exchange *x, enum file_kind kind)
{
	uint32_t field;
	if (x->receiving != 1 || x->data_len < sizeof(field))
		return -EPROTO;
	memcpy(&field, x->data, sizeof(field));
	x->receiving = 0;
	int fd = file_install(x->received[0], kind, c, field);
	memcpy(x->data, &fd, sizeof(fd));
	return fd < 0 ? fd : 0;
}

// A send posted before RTS is an error at once. Only a command takes a QP to or from those states.
static void follow_state(struct connection *c, const struct command *cmd)
{
	const struct ib_uverbs_modify_qp *modify = cmd->request;
	bool modified = (cmd->number & IB_USER_VERBS_CMD_COMMAND_MASK) == IB_USER_VERBS_CMD_MODIFY_QP &&
			(modify->attr_mask & QP_ATTR_STATE);
	if (!modified && cmd->number != IB_USER_VERBS_CMD_DESTROY_QP)
		return;
	uint32_t handle = modified ? modify->qp_handle : ((const struct ib_uverbs_destroy_qp *)cmd->request)->qp_handle;
	_Atomic uint64_t *word = &c->may_send[handle % (MAX_WORKERS * QP_SLOTS) / 64];
	uint64_t bit = UINT64_C(1) << (handle % 64);
	if (modified && modify->qp_state >= QP_STATE_RTS)
		*word |= bit;
	else
		*word &= ~bit;
}

static int relay(struct connection *c, const struct command *cmd, struct exchange *x)
{
	int cancel_state;
	int result = connection_lock(c, &cancel_state);
	if (result < 0)
		return result;
	if (cmd->number == IB_USER_VERBS_CMD_REG_MR && sharing_pages())
		result = share_register(c, x, cmd->request);
	else
		result = connection_exchange_locked(c, x);
	if (result == 0 && cmd->number == IB_USER_VERBS_CMD_DEREG_MR)
		share_deregistered(c, ((struct ib_uverbs_dereg_mr *)cmd->request)->mr_handle);
	if (result == 0)
		follow_state(c, cmd);
	if (result == 0 && cmd->driver_offset <= x->data_len)
		orphan_record(c, cmd->number, cmd->request, x->data, x->data + cmd->driver_offset);
	connection_unlock(c, cancel_state);
	return result;
}

ssize_t verbs_write(struct connection *c, const void *command, size_t len)
{
	struct command cmd;
	int result = parse(&cmd, command, len);
	if (result == 0)
		result = translate_request(c, &cmd);
	if (result < 0)
		return result;

	struct exchange x = {.command = cmd.bytes, .command_len = len};
	// Programs fail here for a wrong GID or attribute, and print no more than that they failed.
	x.explain = cmd.number == IB_USER_VERBS_CMD_MODIFY_QP || cmd.number == IB_USER_VERBS_CMD_CREATE_AH;
	result = relay(c, &cmd, &x);
	if (result == 0 && cmd.number == IB_USER_VERBS_CMD_GET_CONTEXT)
		result = install_events(c, &x, FILE_ASYNC);
	if (result == 0 && cmd.number == IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL)
		result = install_events(c, &x, FILE_CHANNEL);
	close_received(&x);
	if (result < 0)
		return result;
	if (cmd.room > 0) {
		memset(cmd.response, 0, cmd.room);
		memcpy(cmd.response, x.data, x.data_len < cmd.room ? x.data_len : cmd.room);
	}
	return (ssize_t)len;
}

void verbs_close_channel(struct file *channel)
{
	struct {
		struct ib_uverbs_cmd_hdr header;
		uint32_t handle;
	} cmd = {{.command = CMD_DESTROY_COMP_CHANNEL, .in_words = sizeof(cmd) / 4}, channel->handle};
	struct exchange x = {.command = &cmd, .command_len = sizeof(cmd)};
	connection_exchange(channel->connection, &x); // if it fails, the channel goes with its context
}

// An event socket ends with its context. The kernel's files then give errors, after one fatal event
// unless it was the program that closed the context.
ssize_t verbs_events_read(struct file *file, void *buffer, size_t len, size_t got)
{
	struct ib_uverbs_async_event_desc event = {.event_type = EVENT_DEVICE_FATAL};
	bool async = file->kind == FILE_ASYNC && len >= sizeof(event);
	if (got > 0) {
		if (async) {
			memcpy(&event, buffer, sizeof(event));
			if (event.event_type == EVENT_DEVICE_FATAL)
				file->fatal_seen = true;
		}
		return (ssize_t)got;
	}
	connection_lose(file->connection);
	if (!async || file->connection->closed || atomic_exchange(&file->fatal_seen, true))
		return -EIO;
	memcpy(buffer, &event, sizeof(event));
	return sizeof(event);
}
