// Queries of the GID table. libibverbs would fall back on sysfs, which a process cannot
// read after chroot, or when it has no descriptor to spare.

#include "device/gid_table.h"

#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

static struct ib_uverbs_attr *find(struct ib_uverbs_ioctl_hdr *request, unsigned id)
{
	for (unsigned i = 0; i < request->num_attrs; i++)
		if (request->attrs[i].attr_id == id)
			return &request->attrs[i];
	return NULL;
}

static bool has_flags(const struct ib_uverbs_attr *flags)
{
	return flags && (uint32_t)flags->data != 0;
}

// Returns the place of an output, which libibverbs then declares to valgrind.
static void *output(struct ib_uverbs_attr *attr)
{
	attr->flags |= UVERBS_ATTR_F_VALID_OUTPUT;
	return memset((void *)attr->data, 0, attr->len);
}

// Returns how many entries x has.
static ssize_t ask(struct connection *c, struct query_gids_cmd query, struct exchange *x)
{
	struct {
		struct ib_uverbs_cmd_hdr header;
		struct query_gids_cmd query;
	} cmd = {{.command = CMD_QUERY_GIDS, .in_words = sizeof(cmd) / 4}, query};
	x->command = &cmd;
	x->command_len = sizeof(cmd);
	int result = connection_exchange(c, x);
	x->command = NULL;
	return result < 0 ? result : (ssize_t)(x->data_len / sizeof(struct ib_uverbs_gid_entry));
}

int gids_query_entry(struct connection *c, struct ib_uverbs_ioctl_hdr *request)
{
	const struct ib_uverbs_attr *port = find(request, UVERBS_ATTR_QUERY_GID_ENTRY_PORT);
	const struct ib_uverbs_attr *index = find(request, UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX);
	struct ib_uverbs_attr *entry = find(request, UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY);
	if (!port || !index || !entry || has_flags(find(request, UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS)))
		return -EINVAL;
	struct exchange x = {0};
	ssize_t count = ask(c, (struct query_gids_cmd){port->data, index->data, 1}, &x);
	if (count <= 0)
		return count < 0 ? (int)count : -ENODATA;
	memcpy(output(entry), x.data, MIN(entry->len, x.data_len));
	return 0;
}

int gids_query_table(struct connection *c, struct ib_uverbs_ioctl_hdr *request)
{
	const struct ib_uverbs_attr *size = find(request, UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE);
	struct ib_uverbs_attr *entries = find(request, UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES);
	struct ib_uverbs_attr *number = find(request, UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES);
	if (!size || size->data == 0 || !entries || !number || has_flags(find(request, UVERBS_ATTR_QUERY_GID_TABLE_FLAGS)))
		return -EINVAL;
	struct ib_uverbs_gid_entry *table = malloc(MAX_REPLY_BYTES);
	struct exchange x = {.long_data = {table, MAX_REPLY_BYTES}};
	ssize_t count = table ? ask(c, (struct query_gids_cmd){1, 0, UINT32_MAX}, &x) : -ENOMEM;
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
