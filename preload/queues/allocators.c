// The allocators of parent domains.
//
// A NIC's provider keeps its queues in the program's buffers. roced's lie in the ring file, so it asks for
// a buffer of each queue's size, and only holds that. The program's allocator is called, and can fail, as on a NIC.

#include "queues/allocators.h"

#include <rdma/ib_user_ioctl_verbs.h>

enum { RESOURCE_QP = 1, RESOURCE_SRQ, RESOURCE_CQ };

static uint64_t resource_type(uint32_t resource)
{
	return (uint64_t)RDMA_DRIVER_RXE << 32 | resource;
}

static struct queue *queue_of(struct objects *objects, uint32_t resource, uint32_t handle)
{
	// A QP's and a CQ's records begin with a queue.
	return table_get(resource == RESOURCE_QP ? &objects->qps : resource == RESOURCE_CQ ? &objects->cqs : &objects->srqs, handle);
}

static size_t ring_bytes(const struct ring *ring)
{
	return ring->shared ? ((size_t)ring->mask + 1) << ring->shift : 0;
}

static int allocate(struct objects *objects, uint32_t resource, uint32_t handle, uint32_t pd_handle)
{
	struct parent_domain *domain = table_get(&objects->parent_domains, pd_handle);
	struct queue *queue = queue_of(objects, resource, handle);
	if (!queue)
		return 0;
	queue->buffer = (struct queue_buffer){domain, IBV_ALLOCATOR_USE_DEFAULT, resource};
	if (domain && resource == RESOURCE_CQ)
		domain->cqs++;
	if (!domain || !domain->alloc)
		return 0;
	size_t bytes = ring_bytes(&queue->ring) + (resource == RESOURCE_QP ? ring_bytes(&((struct qp *)queue)->recv.ring) : 0);
	void *memory = domain->alloc(&domain->pd, domain->pd_context, page_ceiling(bytes), getpagesize(), resource_type(resource));
	if (!memory)
		return -ENOMEM;
	queue->buffer.memory = memory;
	return 0;
}

int buffer_allocate(struct objects *objects, const struct command *cmd, uint32_t handle, const struct ibv_pd *of_cq)
{
	switch (cmd->number) {
	case IB_USER_VERBS_CMD_CREATE_QP:
		return allocate(objects, RESOURCE_QP, handle, ((const struct ib_uverbs_create_qp *)cmd->request)->pd_handle);
	case EXTENDED(IB_USER_VERBS_EX_CMD_CREATE_QP):
		return allocate(objects, RESOURCE_QP, handle, ((const struct ib_uverbs_ex_create_qp *)cmd->request)->pd_handle);
	case IB_USER_VERBS_CMD_CREATE_SRQ:
		return allocate(objects, RESOURCE_SRQ, handle, ((const struct ib_uverbs_create_srq *)cmd->request)->pd_handle);
	case IB_USER_VERBS_CMD_CREATE_XSRQ:
		return allocate(objects, RESOURCE_SRQ, handle, ((const struct ib_uverbs_create_xsrq *)cmd->request)->pd_handle);
	case IB_USER_VERBS_CMD_CREATE_CQ:
	case EXTENDED(IB_USER_VERBS_EX_CMD_CREATE_CQ):
		return allocate(objects, RESOURCE_CQ, handle, of_cq ? of_cq->handle : 0);
	default:
		return 0;
	}
}

struct queue_buffer buffer_at_stake(struct objects *objects, const struct command *cmd)
{
	uint32_t resource = cmd->number == IB_USER_VERBS_CMD_DESTROY_QP	 ? RESOURCE_QP
			    : cmd->number == IB_USER_VERBS_CMD_DESTROY_SRQ ? RESOURCE_SRQ
			    : cmd->number == IB_USER_VERBS_CMD_DESTROY_CQ  ? RESOURCE_CQ
									   : 0;
	// The three requests have their handle at the same place.
	const struct queue *queue = resource ? queue_of(objects, resource, ((const struct ib_uverbs_destroy_qp *)cmd->request)->qp_handle) : NULL;
	return queue ? queue->buffer : (struct queue_buffer){0};
}

void buffer_free(struct queue_buffer buffer)
{
	struct parent_domain *domain = buffer.domain;
	if (domain && buffer.memory != IBV_ALLOCATOR_USE_DEFAULT)
		domain->free(&domain->pd, domain->pd_context, buffer.memory, resource_type(buffer.resource));
	if (domain && buffer.resource == RESOURCE_CQ)
		domain->cqs--;
}
