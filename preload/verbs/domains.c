// Thread and parent domains. To the daemon a parent domain is a PD, so the provider takes it for one, and frees it.

#include "verbs/domains.h"

#include <stdlib.h>

#include "device/uverbs.h"
#include "queues/allocators.h"

struct thread_domain {
	struct ibv_td td;
	uint32_t handle;
};

struct ibv_td *alloc_td(struct ibv_context *ibcontext, struct ibv_td_init_attr *attr)
{
	if (attr->comp_mask)
		return verbs_object(NULL, -EINVAL);
	struct thread_domain *domain = malloc(sizeof(*domain));
	if (!domain)
		return NULL;
	domain->td.context = ibcontext;
	uint64_t cmd = 0;
	return verbs_object(domain, VERBS_ASK(ibcontext, CMD_ALLOC_TD, &cmd, &domain->handle));
}

int dealloc_td(struct ibv_td *td)
{
	int result = VERBS_TELL(td->context, CMD_DEALLOC_TD, &((struct thread_domain *)td)->handle);
	if (result == 0)
		free(td);
	return verbs_result(result);
}

struct ibv_pd *alloc_parent_domain(struct ibv_context *ibcontext, struct ibv_parent_domain_init_attr *attr)
{
	bool allocates = attr->comp_mask & IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS;
	if (!attr->pd || attr->pd->context != ibcontext || (attr->td && attr->td->context != ibcontext) || (allocates && !(attr->alloc && attr->free)))
		return verbs_object(NULL, -EINVAL);
	struct parent_domain *domain = malloc(sizeof(*domain));
	if (!domain)
		return NULL;
	*domain = (struct parent_domain){
		.pd.context = ibcontext,
		.alloc = allocates ? attr->alloc : NULL,
		.free = allocates ? attr->free : NULL,
		.pd_context = attr->comp_mask & IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT ? attr->pd_context : NULL,
	};
	struct parent_domain_cmd cmd = {.user_handle = (uintptr_t)domain, .pd_handle = attr->pd->handle, .comp_mask = attr->comp_mask,
					.td_handle = attr->td ? ((struct thread_domain *)attr->td)->handle : 0};
	return verbs_object(domain, VERBS_ASK(ibcontext, CMD_ALLOC_PARENT_DOMAIN, &cmd, &domain->pd.handle));
}
