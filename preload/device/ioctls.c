// The verbs that have no command to write: ibv_advise_mr, and the queries of the GID table. For those libibverbs
// would fall back on sysfs, which a process cannot read after chroot, or when it has no descriptor to spare.

#include "device/ioctls.h"

#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "memory/regions.h"

static struct ib_uverbs_attr *find(struct ib_uverbs_ioctl_hdr *request, unsigned id)
{
	for (unsigned i = 0; i < request->num_attrs; i++)
		if (request->attrs[i].attr_id == id)
			return &request->attrs[i];
	return NULL;
}

static uint32_t flags_of(struct ib_uverbs_ioctl_hdr *request, unsigned id)
{
	const struct ib_uverbs_attr *flags = find(request, id);
	return flags ? (uint32_t)flags->data : 0;
}

// Returns the place of an output, which libibverbs then declares to valgrind.
static void *output(struct ib_uverbs_attr *attr)
{
	attr->flags |= UVERBS_ATTR_F_VALID_OUTPUT;
	return memset((void *)attr->data, 0, attr->len);
}

// Returns how many entries the reply has.
static ssize_t ask_for_gids(struct connection *c, struct query_gids_cmd cmd, struct ib_uverbs_gid_entry *table, size_t room)
{
	struct exchange x = {.number = CMD_QUERY_GIDS, .command = &cmd, .command_len = sizeof(cmd), .long_data = {table, room}};
	int result = connection_exchange(c, &x);
	return result < 0 ? result : (ssize_t)(x.data_len / sizeof(*table));
}

static int query_gid(struct connection *c, struct ib_uverbs_ioctl_hdr *request)
{
	const struct ib_uverbs_attr *port = find(request, UVERBS_ATTR_QUERY_GID_ENTRY_PORT);
	const struct ib_uverbs_attr *index = find(request, UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX);
	struct ib_uverbs_attr *entry = find(request, UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY);
	if (!port || !index || !entry || flags_of(request, UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS) != 0)
		return -EINVAL;
	struct ib_uverbs_gid_entry reply[8]; // a refusal's text needs room too
	ssize_t count = ask_for_gids(c, (struct query_gids_cmd){port->data, index->data, 1}, reply, sizeof(reply));
	if (count <= 0)
		return count < 0 ? (int)count : -ENODATA;
	memcpy(output(entry), reply, MIN(entry->len, sizeof(*reply)));
	return 0;
}

static int query_gid_table(struct connection *c, struct ib_uverbs_ioctl_hdr *request)
{
	const struct ib_uverbs_attr *size = find(request, UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE);
	struct ib_uverbs_attr *entries = find(request, UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES);
	struct ib_uverbs_attr *number = find(request, UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES);
	if (!size || size->data == 0 || !entries || !number || flags_of(request, UVERBS_ATTR_QUERY_GID_TABLE_FLAGS) != 0)
		return -EINVAL;
	struct ib_uverbs_gid_entry *table = malloc(MAX_REPLY_BYTES);
	ssize_t count = table ? ask_for_gids(c, (struct query_gids_cmd){1, 0, UINT32_MAX}, table, MAX_REPLY_BYTES) : -ENOMEM;
	if (count > (ssize_t)(entries->len / size->data))
		count = -EINVAL;
	if (count >= 0) {
		char *to = output(entries);
		for (ssize_t i = 0; i < count; i++)
			memcpy(to + i * size->data, &table[i], MIN(size->data, sizeof(*table)));
		memcpy(output(number), &count, MIN(number->len, sizeof(count)));
	}
	free(table);
	return count < 0 ? (int)count : 0;
}

// The daemon reads and writes a region through the process's page tables, so to prefetch is to fill those.
static int prefetch(struct connection *c, uint32_t pd_handle, uint64_t advice, uint32_t flags, const struct ib_uverbs_sge *sge)
{
	bool writing = advice == IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE;
	struct locate_range_cmd cmd = {sge->addr, sge->length, sge->lkey, pd_handle, writing ? IB_UVERBS_ACCESS_LOCAL_WRITE : 0};
	struct exchange x = OWN_COMMAND(CMD_LOCATE_RANGE, &cmd, sizeof(cmd));
	int result = connection_exchange(c, &x);
	if (result < 0 || advice == IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT)
		return result;
	// Only a caller who waits for the pages hears that some are missing.
	return !fault_in(*(const uint64_t *)x.data, sge->length, writing) && (flags & IB_UVERBS_ADVISE_MR_FLAG_FLUSH) ? -EFAULT : 0;
}

static int advise_mr(struct connection *c, struct ib_uverbs_ioctl_hdr *request)
{
	const struct ib_uverbs_attr *pd = find(request, UVERBS_ATTR_ADVISE_MR_PD_HANDLE);
	const struct ib_uverbs_attr *advice = find(request, UVERBS_ATTR_ADVISE_MR_ADVICE);
	const struct ib_uverbs_attr *list = find(request, UVERBS_ATTR_ADVISE_MR_SGE_LIST);
	uint32_t flags = flags_of(request, UVERBS_ATTR_ADVISE_MR_FLAGS);
	if (advice && advice->data > IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT)
		return -EOPNOTSUPP;
	if (!pd || !advice || !list || list->len < sizeof(struct ib_uverbs_sge) || (flags & ~IB_UVERBS_ADVISE_MR_FLAG_FLUSH))
		return -EINVAL;
	int result = 0;
	for (size_t i = 0; i < list->len / sizeof(struct ib_uverbs_sge) && result == 0; i++)
		result = prefetch(c, (uint32_t)pd->data, advice->data, flags, (const struct ib_uverbs_sge *)list->data + i);
	return result;
}

int ioctl_serve(struct connection *c, struct ib_uverbs_ioctl_hdr *request)
{
	if (request->object_id == UVERBS_OBJECT_MR && request->method_id == UVERBS_METHOD_ADVISE_MR)
		return advise_mr(c, request);
	if (request->object_id == UVERBS_OBJECT_DEVICE && request->method_id == UVERBS_METHOD_QUERY_GID_ENTRY)
		return query_gid(c, request);
	if (request->object_id == UVERBS_OBJECT_DEVICE && request->method_id == UVERBS_METHOD_QUERY_GID_TABLE)
		return query_gid_table(c, request);
	return -EPROTONOSUPPORT;
}
