// The commands as they are written to the channel: those that Debian 12's librdmacm does not
// give, and the mistakes that it does not make.

#include "conformance.h"

#include <arpa/inet.h>
#include <infiniband/ib.h>
#include <rdma/rdma_user_cm.h>

// From Linux 6.18.
enum { CMD_RESOLVE_IB_SERVICE = 23, CMD_WRITE_CM_EVENT = 24, QUERY_IB_SERVICE = 3, EVENT_USER = 18 };

#define OLDER_KERNEL "Linux 6.12 has neither services nor events of the program's own"

static int channel;

// Returns an errno, or 0.
#define COMMAND(number, request, room) command(number, &(request), sizeof(request), room)

static int command(uint32_t number, const void *request, uint16_t len, uint16_t room)
{
	struct {
		struct rdma_ucm_cmd_hdr header;
		char request[512];
	} message = {.header = {number, len, room}};
	memcpy(message.request, request, len);
	return ERRNO_OF(write(channel, &message, sizeof(message.header) + len));
}

static uint32_t create_id(void)
{
	if (!channel)
		MUST((channel = open("/dev/infiniband/rdma_cm", O_RDWR | O_NONBLOCK)) > 0);
	struct rdma_ucm_create_id_resp created;
	struct rdma_ucm_create_id create = {.uid = 77, .response = (uintptr_t)&created, .ps = RDMA_PS_UDP};
	EQUAL(COMMAND(RDMA_USER_CM_CMD_CREATE_ID, create, sizeof(created)), 0);
	return created.id;
}

static struct __kernel_sockaddr_storage storage(const char *ip, uint16_t port)
{
	struct __kernel_sockaddr_storage room = {0};
	struct sockaddr_in a = {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {inet_addr(ip)}};
	memcpy(&room, &a, sizeof(a));
	return room;
}

static uint32_t bound_id(void)
{
	struct rdma_ucm_bind bind = {.id = create_id(), .addr_size = sizeof(struct sockaddr_in), .addr = storage(OWN_IPV4, 7471)};
	EQUAL(COMMAND(RDMA_USER_CM_CMD_BIND, bind, 0), 0);
	return bind.id;
}

static int query(uint32_t id, uint32_t option, void *response, uint16_t room)
{
	struct rdma_ucm_query request = {(uintptr_t)response, id, option};
	return COMMAND(RDMA_USER_CM_CMD_QUERY, request, room);
}

CASE(unknown_commands_and_ids)
{
	struct rdma_ucm_listen listen = {.id = create_id() + 100000};
	EQUAL(COMMAND(RDMA_USER_CM_CMD_LISTEN, listen, 0), ENOENT);
	EQUAL(COMMAND(RDMA_USER_CM_CMD_GET_OPTION, listen, 0), ENOSYS);
	EQUAL(COMMAND(99, listen, 0), EINVAL);
	EQUAL(ERRNO_OF(write(channel, &listen, 4)), EINVAL);
	EQUAL(ERRNO_OF(write(channel, &(struct rdma_ucm_cmd_hdr){RDMA_USER_CM_CMD_LISTEN, 8, 0}, 8)), EINVAL);
}

CASE(sizes_of_addresses_are_checked)
{
	struct rdma_ucm_bind bind = {.id = create_id(), .addr = storage(OWN_IPV4, 0)};
	EQUAL(COMMAND(RDMA_USER_CM_CMD_BIND, bind, 0), EINVAL);
	bind.addr_size = sizeof(struct sockaddr_in6);
	EQUAL(COMMAND(RDMA_USER_CM_CMD_BIND, bind, 0), EINVAL);
	bind.addr_size = sizeof(struct sockaddr_in), bind.reserved = 1;
	EQUAL(COMMAND(RDMA_USER_CM_CMD_BIND, bind, 0), EINVAL);

	struct rdma_ucm_resolve_addr resolve = {.id = bind.id, .dst_addr = bind.addr};
	EQUAL(COMMAND(RDMA_USER_CM_CMD_RESOLVE_ADDR, resolve, 0), EINVAL);
	resolve.dst_size = resolve.src_size = bind.addr_size;
	EQUAL(COMMAND(RDMA_USER_CM_CMD_RESOLVE_ADDR, resolve, 0), EINVAL);

	struct rdma_ucm_create_id_resp joined;
	struct rdma_ucm_join_mcast join = {.response = (uintptr_t)&joined, .id = bound_id(), .addr = storage("239.1.2.3", 0)};
	EQUAL(COMMAND(RDMA_USER_CM_CMD_JOIN_MCAST, join, sizeof(joined)), EINVAL);
	join.addr_size = bind.addr_size, join.join_flags = RDMA_MC_JOIN_FLAG_RESERVED;
	EQUAL(COMMAND(RDMA_USER_CM_CMD_JOIN_MCAST, join, sizeof(joined)), EINVAL);
}

CASE(queries)
{
	struct rdma_ucm_query_addr_resp r;
	EQUAL(query(create_id(), RDMA_USER_CM_QUERY_ADDR, &r, sizeof(r)), 0);
	MUST(r.src_size == 0 && r.dst_size == 0 && r.node_guid == 0);

	uint32_t id = bound_id();
	EQUAL(query(id, RDMA_USER_CM_QUERY_GID, &r, sizeof(r)), 0);
	struct sockaddr_ib source;
	memcpy(&source, &r.src_addr, sizeof(source));
	MUST(r.src_size == sizeof(source) && r.dst_size == sizeof(source) && r.port_num == 1 && r.node_guid != 0);
	EQUAL(source.sib_family, AF_IB);
	EQUAL(be64toh(source.sib_sid), RDMA_PS_UDP << 16 | 7471);

	struct rdma_ucm_query_path_resp paths = {.num_paths = 9};
	MUST(query(id, RDMA_USER_CM_QUERY_PATH, &paths, sizeof(paths)) == 0 && paths.num_paths == 0);
	EQUAL(query(id, RDMA_USER_CM_QUERY_PATH, &paths, 4), ENOSPC);
	EQUAL(query(id, RDMA_USER_CM_QUERY_ADDR, &r, 100), ENOSPC);
	EQUAL(query(id, 99, &r, sizeof(r)), ENOSYS);
}

CASE(there_are_no_services)
{
	struct rdma_ucm_query_addr_resp room;
	uint32_t request[22] = {bound_id()};
	DIFFERS(query(request[0], QUERY_IB_SERVICE, &room, sizeof(room)), ENODATA, ENOSYS, OLDER_KERNEL);
	DIFFERS(COMMAND(CMD_RESOLVE_IB_SERVICE, request, 0), EOPNOTSUPP, EINVAL, OLDER_KERNEL);
}

CASE(program_writes_an_event)
{
	struct {
		uint32_t id, reserved, event, status;
		uint64_t argument;
		char rest[sizeof(struct rdma_ucm_ud_param) - 8];
	} request = {.id = create_id(), .event = EVENT_USER, .status = 5, .argument = 0x1122334455667788};
	if (!DIFFERS(COMMAND(CMD_WRITE_CM_EVENT, request, 0), 0, EINVAL, OLDER_KERNEL))
		return;
	struct rdma_ucm_event_resp event;
	struct rdma_ucm_get_event get = {(uintptr_t)&event};
	MUST(readable(channel, 0) && COMMAND(RDMA_USER_CM_CMD_GET_EVENT, get, sizeof(event)) == 0);
	MUST(event.uid == 77 && event.id == request.id && event.event == EVENT_USER && event.status == 5);
	MUST(memcmp(&event.param, &request.argument, sizeof(request.argument)) == 0);
	request.event = 0;
	EQUAL(COMMAND(CMD_WRITE_CM_EVENT, request, 0), EINVAL);
}
