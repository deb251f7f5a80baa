// What the cases of rdma_cm share. Both ends of a connection are IDs of the one process.
#pragma once

#include "conformance.h"

#include <arpa/inet.h>
#include <net/if.h>
#include <rdma/rdma_cma.h>

enum { CM_PORT = 7471, REJECT_NO_LISTENER = 8, REJECT_BY_PROGRAM = 28 };

union address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
	struct sockaddr_storage storage;
};

// The result lasts to the end of the block.
#define AT(ip, port) (&(union address[]){parse_address(ip, port)}->any)

static inline union address parse_address(const char *ip, uint16_t port)
{
	union address a = {.storage = {0}};
	a.v4.sin_port = htons(port);
	a.any.sa_family = strchr(ip, ':') ? AF_INET6 : AF_INET;
	MUST(inet_pton(a.any.sa_family, ip, a.any.sa_family == AF_INET ? (void *)&a.v4.sin_addr : &a.v6.sin6_addr) == 1);
	return a;
}

static inline bool same_address(const struct sockaddr *a, const struct sockaddr *b)
{
	return memcmp(a, b, a->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6)) == 0;
}

static inline bool is_gid_of(const union ibv_gid *gid, const char *ip)
{
	char text[INET6_ADDRSTRLEN];
	inet_ntop(AF_INET6, gid, text, sizeof(text));
	return strcmp(strchr(ip, ':') ? text : text + strlen("::ffff:"), ip) == 0;
}

// Each ID has a channel of its own.
static inline struct rdma_cm_id *new_id(enum rdma_port_space space)
{
	struct rdma_cm_id *id;
	struct rdma_event_channel *channel = rdma_create_event_channel();
	MUST(channel && rdma_create_id(channel, &id, NULL, space) == 0);
	return id;
}

// A copy of an event that has been acknowledged.
struct seen {
	struct rdma_cm_event event;
	unsigned char data[256];
};

static inline struct seen next_cm_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	MUST(readable(channel->fd, PATIENCE_MS) && rdma_get_cm_event(channel, &event) == 0);
	if (event->event != type)
		fprintf(stderr, "got %s with status %d, want %s\n", rdma_event_str(event->event), event->status, rdma_event_str(type));
	MUST(event->event == type);
	struct seen seen = {.event = *event};
	if (event->param.conn.private_data_len > 0)
		memcpy(seen.data, event->param.conn.private_data, event->param.conn.private_data_len);
	MUST(rdma_ack_cm_event(event) == 0);
	return seen;
}

static inline struct rdma_cm_id *new_listener(enum rdma_port_space space, const char *ip)
{
	struct rdma_cm_id *id = new_id(space);
	MUST(rdma_bind_addr(id, AT(ip, CM_PORT)) == 0 && rdma_listen(id, 8) == 0);
	return id;
}

static inline struct rdma_cm_id *resolve_address(struct rdma_cm_id *id, const char *ip)
{
	MUST(rdma_resolve_addr(id, AT(ip, 0), AT(ip, CM_PORT), PATIENCE_MS) == 0);
	next_cm_event(id->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
	return id;
}

static inline struct rdma_cm_id *resolve_route(struct rdma_cm_id *id)
{
	MUST(rdma_resolve_route(id, PATIENCE_MS) == 0);
	next_cm_event(id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
	return id;
}

static inline struct rdma_cm_id *with_qp(struct rdma_cm_id *id)
{
	MUST(rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){.qp_type = id->qp_type, .cap = {4, 4, 1, 1, 0}}) == 0);
	return id;
}

// Returns an ID with a QP, ready to connect.
static inline struct rdma_cm_id *new_client(enum rdma_port_space space, const char *ip)
{
	return with_qp(resolve_route(resolve_address(new_id(space), ip)));
}

static inline struct rdma_cm_id *next_request(struct rdma_cm_id *listener)
{
	return next_cm_event(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST).event.id;
}

// Returns the passive ID.
static inline struct rdma_cm_id *establish(struct rdma_cm_id *client, struct rdma_cm_id *listener)
{
	MUST(rdma_connect(client, NULL) == 0);
	struct rdma_cm_id *server = with_qp(next_request(listener));
	MUST(rdma_accept(server, NULL) == 0);
	next_cm_event(client->channel, RDMA_CM_EVENT_ESTABLISHED);
	next_cm_event(server->channel, RDMA_CM_EVENT_ESTABLISHED);
	return server;
}

static inline void must_carry_a_send(struct rdma_cm_id *from, struct rdma_cm_id *to)
{
	post_receive(to->qp, 1);
	MUST(post_empty(from->qp, IBV_WR_SEND, 2) == 0);
	next_success(to->recv_cq, 1);
	next_success(from->send_cq, 2);
}

static inline struct ibv_qp_attr attributes_of(struct rdma_cm_id *id)
{
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	MUST(ibv_query_qp(id->qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_TIMEOUT, &init) == 0);
	return attr;
}

// These two return an errno, or 0.
static inline int set_byte(struct rdma_cm_id *id, int name, uint8_t value)
{
	return ERRNO_OF(rdma_set_option(id, RDMA_OPTION_ID, name, &value, sizeof(value)));
}

static inline int set_flag(struct rdma_cm_id *id, int name, int value)
{
	return ERRNO_OF(rdma_set_option(id, RDMA_OPTION_ID, name, &value, sizeof(value)));
}
