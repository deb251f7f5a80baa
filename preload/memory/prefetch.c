// ibv_advise_mr. The daemon reads and writes a region through the process's page tables, so to
// prefetch is to fill those.

#include "memory/prefetch.h"

#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <string.h>

#include "memory/regions.h"

struct advice {
	uint32_t pd_handle;
	uint64_t kind;
	uint32_t flags;
	const struct ib_uverbs_sge *list;
	size_t entries;
};

static struct advice parse(const struct ib_uverbs_ioctl_hdr *header)
{
	struct advice advice = {0};
	for (unsigned i = 0; i < header->num_attrs; i++) {
		const struct ib_uverbs_attr *attr = &header->attrs[i];
		switch (attr->attr_id) {
		case UVERBS_ATTR_ADVISE_MR_PD_HANDLE:
			advice.pd_handle = (uint32_t)attr->data;
			break;
		case UVERBS_ATTR_ADVISE_MR_ADVICE:
			advice.kind = attr->data;
			break;
		case UVERBS_ATTR_ADVISE_MR_FLAGS:
			memcpy(&advice.flags, &attr->data, sizeof(advice.flags));
			break;
		case UVERBS_ATTR_ADVISE_MR_SGE_LIST:
			advice.list = (void *)attr->data;
			advice.entries = attr->len / sizeof(*advice.list);
			break;
		default:
			break;
		}
	}
	return advice;
}

static int prefetch(struct connection *c, const struct advice *advice, const struct ib_uverbs_sge *sge)
{
	bool writing = advice->kind == IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE;
	uint64_t addr;
	struct {
		struct ib_uverbs_cmd_hdr header;
		struct locate_range_cmd range;
	} cmd = {
		{CMD_LOCATE_RANGE, sizeof(cmd) / 4, sizeof(addr) / 4},
		{sge->addr, sge->length, sge->lkey, advice->pd_handle, writing ? IB_UVERBS_ACCESS_LOCAL_WRITE : 0},
	};
	struct exchange x = {.command = &cmd, .command_len = sizeof(cmd)};
	int result = connection_exchange(c, &x);
	if (result < 0 || advice->kind == IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT)
		return result;

	memcpy(&addr, x.data, sizeof(addr));
	// Only a caller who waits for the pages hears that some are missing.
	return !fault_in(addr, sge->length, writing) && (advice->flags & IB_UVERBS_ADVISE_MR_FLAG_FLUSH) ? -EFAULT : 0;
}

int prefetch_ioctl(struct connection *c, const struct ib_uverbs_ioctl_hdr *header)
{
	struct advice advice = parse(header);
	if (advice.kind > IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT)
		return -EOPNOTSUPP;
	if (advice.entries == 0 || (advice.flags & ~IB_UVERBS_ADVISE_MR_FLAG_FLUSH))
		return -EINVAL;
	int result = 0;
	for (size_t i = 0; i < advice.entries && result == 0; i++)
		result = prefetch(c, &advice, &advice.list[i]);
	return result;
}
