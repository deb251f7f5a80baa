// Setting up a connection through rdma_cm, between two IDs of one process.

#include "check.h"

#include <rdma/rdma_cma.h>

static struct rdma_cm_id *await_cm_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	MUST(rdma_get_cm_event(channel, &event) == 0 && event->event == type);
	struct rdma_cm_id *id = event->id;
	MUST(rdma_ack_cm_event(event) == 0);
	return id;
}

static struct rdma_cm_id *new_id(void)
{
	struct rdma_cm_id *id;
	struct rdma_event_channel *channel = rdma_create_event_channel();
	MUST(channel && rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) == 0);
	return id;
}

static bool get_attributes(struct rdma_cm_id *id, enum ibv_qp_state state, struct ibv_qp_attr *attr)
{
	int mask;
	*attr = (struct ibv_qp_attr){.qp_state = state};
	return rdma_init_qp_attr(id, attr, &mask) == 0;
}

// Returns the passive ID of a request from a new ID and QP.
static struct rdma_cm_id *request(struct rdma_cm_id *listener, uint32_t *qpn)
{
	struct rdma_cm_id *id = new_id();
	MUST(rdma_resolve_addr(id, NULL, rdma_get_local_addr(listener), 10000) == 0);
	await_cm_event(id->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
	MUST(rdma_resolve_route(id, 10000) == 0);
	await_cm_event(id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
	MUST(rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){.qp_type = IBV_QPT_RC, .cap = {1, 1, 1, 1, 0}}) == 0);
	MUST(rdma_connect(id, NULL) == 0);
	*qpn = id->qp->qp_num;
	return await_cm_event(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
}

// QP attributes are never another ID's or out of date.
static void qp_attributes(void)
{
	struct rdma_cm_id *listener = new_id();
	struct sockaddr_in address = {.sin_family = AF_INET};
	memcpy(&address.sin_addr, open_device().gid.raw + 12, sizeof(address.sin_addr));
	MUST(rdma_bind_addr(listener, (struct sockaddr *)&address) == 0 && rdma_listen(listener, 2) == 0);
	uint32_t qpns[2];
	struct rdma_cm_id *ids[] = {request(listener, &qpns[0]), request(listener, &qpns[1])};

	struct ibv_qp_attr attr;
	for (size_t i = 0; i < COUNT(ids); i++)
		MUST(get_attributes(ids[i], IBV_QPS_RTR, &attr) && attr.dest_qp_num == qpns[i]);
	for (uint8_t timeout = 15; timeout < 20; timeout++) {
		MUST(get_attributes(ids[0], IBV_QPS_INIT, &attr));
		MUST(rdma_set_option(ids[0], RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, sizeof(timeout)) == 0);
		MUST(get_attributes(ids[0], IBV_QPS_RTS, &attr) && attr.timeout == timeout);
	}
	MUST(get_attributes(ids[1], IBV_QPS_INIT, &attr) && rdma_reject(ids[1], NULL, 0) == 0);
	MUST(!get_attributes(ids[1], IBV_QPS_RTR, &attr) && errno == EINVAL);
}

int main(int, char **argv)
{
	static const struct check checks[] = {{"qp-attributes", qp_attributes}};
	return run_checks(argv + 1, checks, COUNT(checks));
}
