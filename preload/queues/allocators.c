// The allocators of parent domains.
//
// A NIC's provider keeps its queues in the program's buffers. roced's lie in the ring file, so it asks for
// a buffer of each queue's size, and only holds that. The program's allocator is called, and can fail, as on a NIC.

#include "queues/allocators.h"

#include <rdma/ib_user_ioctl_verbs.h>

static uint64_t resource_type(enum queue_kind kind)
{
	return (uint64_t)RDMA_DRIVER_RXE << 32 | kind;
}

static uint32_t pd_of(const struct command *cmd, const struct ibv_pd *of_cq)
{
	if (cmd->makes == QUEUE_CQ)
		return of_cq ? of_cq->handle : 0;
	if (cmd->number == IB_USER_VERBS_CMD_CREATE_XSRQ)
		return ((const struct ib_uverbs_create_xsrq *)cmd->request)->pd_handle;
	return ((const struct ib_uverbs_ex_create_qp *)cmd->parameters)->pd_handle; // an SRQ's lies at the same place
}

int buffer_allocate(struct objects *objects, const struct command *cmd, struct queue *queue, const struct ibv_pd *of_cq)
{
	struct parent_domain *domain = table_get(&objects->parent_domains, pd_of(cmd, of_cq));
	queue->buffer = (struct queue_buffer){domain, IBV_ALLOCATOR_USE_DEFAULT, cmd->makes};
	if (domain && cmd->makes == QUEUE_CQ)
		domain->cqs++;
	if (!domain || !domain->alloc)
		return 0;
	void *memory = domain->alloc(&domain->pd, domain->pd_context, page_ceiling(queue_bytes(queue, cmd->makes)), getpagesize(), resource_type(cmd->makes));
	if (!memory)
		return -ENOMEM;
	queue->buffer.memory = memory;
	return 0;
}

void buffer_free(struct queue_buffer buffer)
{
	struct parent_domain *domain = buffer.domain;
	if (domain && buffer.memory != IBV_ALLOCATOR_USE_DEFAULT)
		domain->free(&domain->pd, domain->pd_context, buffer.memory, resource_type(buffer.kind));
	if (domain && buffer.kind == QUEUE_CQ)
		domain->cqs--;
}
