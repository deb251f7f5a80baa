// The framing of the commands that libibverbs writes.

#include "daemon/command.h"

#include <errno.h>
#include <rdma/rdma_user_rxe.h>
#include <string.h>

int command_parse(struct command *cmd, const void *bytes, size_t len)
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
