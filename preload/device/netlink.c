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

static ssize_t request(int fd, const struct iovec *parts, size_t count)
{
	struct {
		struct ib_uverbs_cmd_hdr header;
		char message[MAX_COMMAND_BYTES - sizeof(struct ib_uverbs_cmd_hdr)];
		_Alignas(8) char answer[MAX_REPLY_BYTES];
	} *room = calloc(1, sizeof(*room));
	if (!room)
		return -ENOBUFS;
	size_t len = 0;
	for (const struct iovec *part = parts; part < parts + count; len += part++->iov_len) {
		if (part->iov_len > sizeof(room->message) - len) {
			free(room);
			return -EMSGSIZE;
		}
		if (part->iov_len > 0)
			memcpy(room->message + len, part->iov_base, part->iov_len);
	}
	struct exchange x = {.command = room, .command_len = sizeof(room->header) + NLMSG_ALIGN(len), .long_data = {room->answer, sizeof(room->answer)}};
	room->header = (struct ib_uverbs_cmd_hdr){.command = CMD_NETLINK, .in_words = x.command_len / 4};
	int result = connection_ask(&x);
	if (result == 0)
		result = deliver(fd, (void *)room->answer, x.data_len);
	free(room);
	return result < 0 ? result : (ssize_t)len;
}

static const struct file_ops netlink_ops = {.send = request};

// If this or a request fails, libibverbs looks in sysfs.
int netlink_open(int type)
{
	int fd = REAL(socket)(AF_NETLINK, type, NETLINK_USERSOCK);
	return fd < 0 ? -errno : file_install(fd, &netlink_ops, NULL);
}
