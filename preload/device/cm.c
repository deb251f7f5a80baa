// /dev/infiniband/rdma_cm. The program's descriptor is a socket that the daemon keeps readable
// while an event waits, so poll and epoll need no help.
//
// As in the kernel, a channel outlives its devices. When roced is back, the next new ID connects it again.

#include "device/cm.h"

#include <fcntl.h>
#include <rdma/rdma_user_cm.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "check/check.h"
#include "daemon/connection.h"
#include "device/acks.h"
#include "device/cm_ids.h"
#include "device/files.h"
#include "util/process.h"

struct channel {
	struct connection connection;
	struct cm_ids ids;
};

static const struct file_ops channel_ops;

// Puts a channel's token in the place of its descriptor.
static int name_channel(uint32_t *field)
{
	struct file *file = file_get((int)*field);
	if (!file)
		return -ENOENT;
	int result = file->ops == &channel_ops ? 0 : -EINVAL;
	if (result == 0)
		*field = ((struct channel *)file->object)->connection.welcome.token;
	file_put(file);
	return result;
}

static int reconnect(struct channel *channel)
{
	struct exchange x = {0};
	int result = connection_reopen(&channel->connection, &x);
	if (result < 0)
		return result;
	file_renew(channel, x.received[0]);
	close_received(&x);
	cm_ids_adopt(&channel->ids);
	return 0;
}

static int exchange_locked(struct channel *channel, uint32_t command, const void *request, struct exchange *x)
{
	struct connection *c = &channel->connection;
	if (!c->lost) {
		if (cm_ids_answer(&channel->ids, command, request, x))
			return 0;
		int result = connection_exchange_locked(c, x);
		if (!c->lost)
			return result;
	}
	cm_ids_orphan(&channel->ids);
	if (command != RDMA_USER_CM_CMD_CREATE_ID)
		return cm_ids_answer(&channel->ids, command, request, x) ? 0 : -EIO;
	return reconnect(channel) < 0 ? -EIO : connection_exchange_locked(c, x);
}

// For a DESTROY_ID, uid returns what librdmacm called the ID.
static int exchange(struct channel *channel, uint32_t command, const void *request, struct exchange *x, uint64_t *uid)
{
	int cancel_state;
	int result = connection_lock(&channel->connection, &cancel_state);
	if (result < 0)
		return result;
	result = exchange_locked(channel, command, request, x);
	if (result == 0 && command == RDMA_USER_CM_CMD_DESTROY_ID)
		*uid = cm_ids_take(&channel->ids, ((const struct rdma_ucm_destroy_id *)request)->id);
	if (result == 0 && !channel->connection.lost)
		cm_ids_record(&channel->ids, command, request, x);
	connection_unlock(&channel->connection, cancel_state);
	return result;
}

// Follows a MIGRATE_ID from the channel fd, and returns the ID's uid.
static uint64_t move_record(struct channel *to, int fd, uint32_t handle)
{
	struct channel *from = file_object(fd, &channel_ops);
	if (!from)
		return 0;
	pthread_mutex_lock(&from->connection.lock);
	uint64_t uid = cm_ids_take(&from->ids, handle);
	pthread_mutex_unlock(&from->connection.lock);
	pthread_mutex_lock(&to->connection.lock);
	cm_ids_add(&to->ids, handle, uid);
	pthread_mutex_unlock(&to->connection.lock);
	return uid;
}

static int relay(struct channel *channel, const void *command, size_t len)
{
	_Alignas(8) char bytes[MAX_COMMAND_BYTES] = {0};
	memcpy(bytes, command, len);
	const struct rdma_ucm_cmd_hdr *header = (void *)bytes;
	void *request = bytes + sizeof(*header);
	// All responses but one have their pointer first.
	void *response = (void *)((struct rdma_ucm_get_event *)request)->response;
	const struct rdma_ucm_migrate_id migration = *(struct rdma_ucm_migrate_id *)request;
	int result = 0;

	if (header->cmd == RDMA_USER_CM_CMD_CREATE_ID) {
		response = (void *)((struct rdma_ucm_create_id *)request)->response;
	} else if (header->cmd == RDMA_USER_CM_CMD_MIGRATE_ID) {
		result = name_channel(&((struct rdma_ucm_migrate_id *)request)->fd);
	} else if (header->cmd == RDMA_USER_CM_CMD_SET_OPTION) {
		// The value travels after the command.
		const struct rdma_ucm_set_option *option = request;
		if (len != sizeof(*header) + sizeof(*option) || option->optlen > sizeof(bytes) - len || !option->optval)
			return -EINVAL;
		memcpy(bytes + len, (void *)option->optval, option->optlen);
		len += option->optlen;
	}
	if (result < 0)
		return result;
	if (header->out > 0 && !response)
		return -EFAULT;

	struct exchange x = {.command = bytes, .command_len = len};
	uint64_t uid = 0;
	result = exchange(channel, header->cmd, request, &x, &uid);
	close_received(&x);
	check_cm_command(&x, bytes, len, result);
	if (result == 0 && header->cmd == RDMA_USER_CM_CMD_MIGRATE_ID)
		uid = move_record(channel, (int)migration.fd, migration.id);
	if (uid != 0) // both commands have the ID in the same place, and reply with the number of its events
		acks_await_id(header->cmd == RDMA_USER_CM_CMD_DESTROY_ID ? ACKS_OF_ID : ACKS_OF_MIGRATION, uid, migration.id, *(const uint32_t *)x.data);
	if (result == 0 && header->out > 0)
		memcpy(response, x.data, x.data_len < header->out ? x.data_len : header->out);
	return result;
}

static ssize_t write_command(void *channel, const void *command, size_t len)
{
	const struct connection *c = &((struct channel *)channel)->connection;
	struct rdma_ucm_cmd_hdr header;
	if (len < sizeof(header) || len > MAX_COMMAND_BYTES)
		return -EINVAL;
	memcpy(&header, command, sizeof(header));
	for (;;) {
		int result = relay(channel, command, len);
		// A waiter that raced with close sleeps on, like one that came before it.
		while (c->closed && header.cmd == RDMA_USER_CM_CMD_GET_EVENT && !(REAL(fcntl)(c->twin, F_GETFL) & O_NONBLOCK))
			pause();
		if (result != -EAGAIN || header.cmd != RDMA_USER_CM_CMD_GET_EVENT)
			return result < 0 ? result : (ssize_t)len;
		// A peek waits as the kernel's command does: it honours O_NONBLOCK, SA_RESTART and cancellation.
		char byte;
		if (REAL(recv)(c->twin, &byte, 1, MSG_PEEK) < 0)
			return -errno;
	}
}

// Closing a channel waits for the daemon, which gives other threads far longer to find the
// descriptor gone than the kernel does. So the wait comes while it is still there.
static void end(void *channel)
{
	connection_end(&((struct channel *)channel)->connection);
}

static void release(void *channel)
{
	end(channel);
	connection_release(&((struct channel *)channel)->connection);
	cm_ids_release(&((struct channel *)channel)->ids);
	free(channel);
}

static const struct file_ops channel_ops = {
	.device_node = true, .write = write_command, .forked = connection_forked, .closing = end, .release = release};

int cm_open(void)
{
	struct channel *channel = calloc(1, sizeof(*channel));
	if (!channel)
		return -ENOMEM;
	struct exchange x = {0};
	int result = connection_open(&channel->connection, FILE_CM, "", &x);
	if (result < 0) {
		free(channel);
		return result;
	}
	check_start();
	x.receiving--;
	result = file_install(x.received[x.receiving], &channel_ops, channel);
	close_received(&x);
	if (result < 0)
		release(channel);
	return result;
}
