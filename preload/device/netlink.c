// NETLINK_RDMA. The program gets a netlink socket of the family that is for user space, so that
// binding, polling and receiving need no help. The daemon answers each request, and the socket sends the answer to itself.

#include "device/netlink.h"

#include <linux/netlink.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "daemon/connection.h"
#include "util/process.h"

// Finds the socket's address, and gives it one as a first send would.
static int own_address(int fd, struct sockaddr_nl *address)
{
	socklen_t len = sizeof(*address);
	if (getsockname(fd, (struct sockaddr *)address, &len) < 0)
		return -errno;
	if (address->nl_pid == 0 && (bind(fd, (struct sockaddr *)address, len) < 0 || getsockname(fd, (struct sockaddr *)address, &len) < 0))
		return -errno;
	address->nl_groups = 0;
	return 0;
}

static int deliver(int fd, struct nlmsghdr *answer, size_t len)
{
	struct sockaddr_nl self = {0};
	int result = own_address(fd, &self);
	for (; result == 0 && NLMSG_OK(answer, len); answer = NLMSG_NEXT(answer, len)) {
		answer->nlmsg_pid = self.nl_pid;
		if (REAL(sendto)(fd, answer, answer->nlmsg_len, MSG_DONTWAIT, (struct sockaddr *)&self, sizeof(self)) < 0)
			result = -ENOBUFS;
	}
	return result;
}

// A socket's latest request. A long dump comes a page at a time, each when the program has received the last.
struct query {
	pthread_mutex_t lock;
	struct {
		struct netlink_page page;
		char message[MAX_COMMAND_BYTES - sizeof(struct ib_uverbs_cmd_hdr) - sizeof(struct netlink_page)];
	} command;
	size_t length; // of the command
};

static const struct file_ops netlink_ops;

static int ask(int fd, struct query *q)
{
	struct netlink_page *reply = malloc(MAX_REPLY_BYTES);
	struct exchange x = {.number = CMD_NETLINK, .command = &q->command, .command_len = q->length, .long_data = {reply, MAX_REPLY_BYTES}};
	int result = reply ? connection_ask(&x) : -ENOBUFS;
	if (result == 0)
		result = x.data_len < sizeof(*reply) ? -EPROTO : deliver(fd, (void *)(reply + 1), x.data_len - sizeof(*reply));
	q->command.page.position = result == 0 ? reply->position : 0;
	free(reply);
	return result;
}

static ssize_t request(int fd, const struct iovec *parts, size_t count)
{
	struct query *q = file_object(fd, &netlink_ops);
	size_t len = 0;
	int result = 0;
	if (!q)
		return -EBADF;
	pthread_mutex_lock(&q->lock);
	memset(&q->command, 0, sizeof(q->command));
	for (const struct iovec *part = parts; result == 0 && part < parts + count; len += part++->iov_len) {
		if (part->iov_len > sizeof(q->command.message) - len)
			result = -EMSGSIZE;
		else if (part->iov_len > 0)
			memcpy(q->command.message + len, part->iov_base, part->iov_len);
	}
	q->length = sizeof(q->command.page) + NLMSG_ALIGN(len);
	if (result == 0)
		result = ask(fd, q);
	pthread_mutex_unlock(&q->lock);
	return result < 0 ? result : (ssize_t)len;
}

static void continue_dump(void *query, int fd)
{
	struct query *q = query;
	pthread_mutex_lock(&q->lock);
	if (q->command.page.position != 0 && SYSCALL(recvfrom, fd, NULL, 0, MSG_PEEK | MSG_DONTWAIT, NULL, NULL) < 0) {
		struct {
			struct nlmsghdr header;
			struct nlmsgerr body;
		} failure = {.body.error = ask(fd, q)};
		memcpy(&failure.body.msg, q->command.message, sizeof(failure.body.msg));
		failure.header = (struct nlmsghdr){.nlmsg_len = sizeof(failure), .nlmsg_type = NLMSG_ERROR, .nlmsg_seq = failure.body.msg.nlmsg_seq};
		if (failure.body.error < 0)
			deliver(fd, &failure.header, sizeof(failure));
	}
	pthread_mutex_unlock(&q->lock);
}

static void forked(void *query)
{
	((struct query *)query)->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

static const struct file_ops netlink_ops = {.send = request, .after_receive = continue_dump, .forked = forked, .release = free};

// If this or a request fails, libibverbs looks in sysfs.
int netlink_open(int type)
{
	struct query *q = calloc(1, sizeof(*q));
	int fd = q ? REAL(socket)(AF_NETLINK, type, NETLINK_USERSOCK) : -1;
	int result = fd < 0 ? -errno : file_install(fd, &netlink_ops, q);
	if (fd < 0 || result < 0)
		free(q);
	return result;
}
