// The framing of the commands that libibverbs writes.

#include "daemon/command.h"

#include <errno.h>
#include <rdma/rdma_user_rxe.h>
#include <string.h>

static enum queue_kind kind_if(uint32_t number, uint32_t of_qp, uint32_t of_srq, uint32_t of_cq)
{
	return number == of_qp ? QUEUE_QP : number == of_srq ? QUEUE_SRQ : number == of_cq ? QUEUE_CQ : NO_QUEUE;
}

int command_parse(struct command *cmd, const void *bytes, size_t len)
{
	enum { LONGEST_REQUEST = 256 };
	const struct ib_uverbs_cmd_hdr *header = (void *)cmd->bytes;
	if (len < sizeof(*header) || len > sizeof(cmd->bytes))
		return -EINVAL;
	memset(cmd->bytes, 0, LONGEST_REQUEST);
	memcpy(cmd->bytes, bytes, len);
	cmd->number = header->command & ~IB_USER_VERBS_CMD_FLAG_EXTENDED;
	cmd->extended = cmd->number != header->command;
	cmd->request = cmd->bytes + sizeof(*header);
	// Both forms have the response pointer right after the first header.
	const struct ib_uverbs_ex_cmd_hdr *ex = cmd->request;
	cmd->response = (char *)ex->response;
	cmd->room = (size_t)header->out_words * 4;
	cmd->driver_offset = 0;
	if (cmd->extended) {
		cmd->request = cmd->bytes + sizeof(*header) + sizeof(*ex);
		cmd->driver_offset = (size_t)header->out_words * 8;
		cmd->room = cmd->driver_offset + (size_t)ex->provider_out_words * 8;
	} else if (cmd->number == IB_USER_VERBS_CMD_MODIFY_SRQ) {
		const struct rxe_modify_srq_cmd *driver = (void *)((struct ib_uverbs_modify_srq *)cmd->request)->driver_data;
		cmd->response = (char *)driver->mmap_info_addr;
		cmd->room = cmd->response ? sizeof(struct mminfo) : 0;
	}
	cmd->makes = cmd->number == IB_USER_VERBS_CMD_CREATE_XSRQ
			     ? QUEUE_SRQ
			     : kind_if(cmd->number, IB_USER_VERBS_CMD_CREATE_QP, IB_USER_VERBS_CMD_CREATE_SRQ, IB_USER_VERBS_CMD_CREATE_CQ);
	cmd->destroys = kind_if(cmd->number, IB_USER_VERBS_CMD_DESTROY_QP, IB_USER_VERBS_CMD_DESTROY_SRQ, IB_USER_VERBS_CMD_DESTROY_CQ);
	cmd->parameters = (uint64_t *)cmd->request + !cmd->extended;
	cmd->handle = ((const struct ib_uverbs_destroy_qp *)cmd->request)->qp_handle; // the three requests are alike
	return cmd->room > 0 && !cmd->response ? -EFAULT : 0;
}
