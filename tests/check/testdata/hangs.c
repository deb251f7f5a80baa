// Programs that wait for ever, and their neighbours that only seem to.

#include "rig.h"

#include <poll.h>
#include <rdma/rdma_cma.h>
#include <sys/epoll.h>
#include <sys/select.h>

static struct ibv_comp_channel *channel;

static void connect_with_channel(void)
{
	MUST(channel = ibv_create_comp_channel(context));
	MUST(a.cq = ibv_create_cq(context, 100, NULL, channel, 0)); // the CQ with a channel
	use_type(IBV_QPT_RC);
	connect_both();
}

static void get_event(void)
{
	struct ibv_cq *cq;
	void *unused;
	MUST(ibv_get_cq_event(channel, &cq, &unused) == 0); // the wait for an event
}

// The receive's completion shows that the send's has come, or soon will.
static void complete_a_send(void)
{
	RECEIVE(b.qp, receive_of(b.mr, 8));
	SEND(a.qp, send_of(a.mr, 8));
	SUCCEEDS(b);
}

PROGRAM(never_armed)
{
	connect_with_channel();
	get_event();
}

PROGRAM(not_armed_again)
{
	connect_with_channel();
	MUST(ibv_req_notify_cq(a.cq, 0) == 0);
	complete_a_send();
	get_event();
	SUCCEEDS(a);
	complete_a_send();
	get_event();
}

PROGRAM(not_armed_in_poll)
{
	connect_with_channel();
	complete_a_send();
	poll(&(struct pollfd){channel->fd, POLLIN, 0}, 1, -1);
}

PROGRAM(not_armed_in_select)
{
	connect_with_channel();
	complete_a_send();
	fd_set set;
	FD_ZERO(&set);
	FD_SET(channel->fd, &set);
	select(channel->fd + 1, &set, NULL, NULL, NULL);
}

PROGRAM(not_armed_in_epoll)
{
	connect_with_channel();
	complete_a_send();
	int set = epoll_create1(0);
	struct epoll_event event = {.events = EPOLLIN};
	MUST(epoll_ctl(set, EPOLL_CTL_ADD, channel->fd, &event) == 0);
	epoll_wait(set, &event, 1, -1);
}

// The receive has completed by the time that the send has.
PROGRAM(armed_too_late)
{
	connect_with_channel();
	RECEIVE(a.qp, receive_of(a.mr, 8));
	SEND(b.qp, send_of(b.mr, 8));
	SUCCEEDS(b);
	MUST(ibv_req_notify_cq(a.cq, 0) == 0);
	get_event();
}

// It sleeps, but not on its channel, so it may be computing.
PROGRAM(does_not_poll)
{
	connect_both();
	complete_a_send();
	pause();
}

PROGRAM(cq_event_not_acked)
{
	connect_with_channel();
	MUST(ibv_req_notify_cq(a.cq, 0) == 0);
	complete_a_send();
	get_event();
	MUST(ibv_destroy_qp(a.qp) == 0);
	MUST(ibv_destroy_cq(a.cq) == 0); // the destruction of the CQ
}

PROGRAM(async_event_not_acked)
{
	raise_to(&a, IBV_QPS_RTS);
	raise_to(&b, IBV_QPS_RTR);
	SEND(a.qp, WRITE(a.mr, b.mr, 8));
	SUCCEEDS(a);
	MUST(ibv_get_async_event(context, &(struct ibv_async_event){0}) == 0);
	ibv_destroy_qp(b.qp);
}

static void reset_a(void)
{
	MUST(ibv_modify_qp(a.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RESET}, IBV_QP_STATE) == 0); // the reset
}

PROGRAM(send_dropped_by_reset)
{
	connect_both();
	SEND(a.qp, WRITE(a.mr, b.mr, 8));
	reset_a();
	outcome(a.cq);
}

PROGRAM(receive_dropped_by_destruction)
{
	connect_both();
	RECEIVE(a.qp, receive_of(a.mr, 8));
	MUST(ibv_destroy_qp(a.qp) == 0);
	outcome(a.cq);
}

PROGRAM(peer_has_gone)
{
	connect_both();
	RECEIVE(a.qp, receive_of(a.mr, 8));
	MUST(ibv_destroy_qp(b.qp) == 0);
	outcome(a.cq);
}

// It drops a request and does not wait for it, and then waits rightly for an event.
PROGRAM(idles)
{
	connect_both();
	SEND(a.qp, WRITE(a.mr, b.mr, 8));
	reset_a();
	connect_with_channel();
	RECEIVE(a.qp, receive_of(a.mr, 8));
	MUST(ibv_req_notify_cq(a.cq, 0) == 0);
	puts("idle");
	fflush(stdout);
	get_event();
}

static struct rdma_cm_event *cm_event(struct rdma_cm_id *id, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	MUST(rdma_get_cm_event(id->channel, &event) == 0 && event->event == type);
	return event;
}

static struct rdma_cm_id *new_id(void)
{
	struct rdma_cm_id *id;
	MUST(rdma_create_id(rdma_create_event_channel(), &id, NULL, RDMA_PS_TCP) == 0);
	return id;
}

static struct sockaddr *address_of(int host, int port)
{
	static struct sockaddr_in address;
	address = (struct sockaddr_in){AF_INET, htons(port), {htonl(0xc0000200 + host)}, {0}};
	return (struct sockaddr *)&address;
}

static struct rdma_cm_id *listener_at(int port)
{
	struct rdma_cm_id *id = new_id();
	MUST(rdma_bind_addr(id, address_of(1, port)) == 0 && rdma_listen(id, 1) == 0); // the listener
	return id;
}

static struct rdma_cm_id *connect_to(int host, int port)
{
	struct rdma_cm_id *id = new_id();
	MUST(rdma_resolve_addr(id, NULL, address_of(host, port), 2000) == 0);
	rdma_ack_cm_event(cm_event(id, RDMA_CM_EVENT_ADDR_RESOLVED));
	MUST(rdma_resolve_route(id, 2000) == 0);
	rdma_ack_cm_event(cm_event(id, RDMA_CM_EVENT_ROUTE_RESOLVED));
	MUST(rdma_create_qp(id, NULL, qp_init(NULL, IBV_QPT_RC)) == 0);
	MUST(rdma_connect(id, NULL) == 0); // the request for a connection
	return id;
}

PROGRAM(request_not_read)
{
	listener_at(7001);
	connect_to(1, 7001);
	pause();
}

PROGRAM(request_not_answered)
{
	struct rdma_cm_id *listener = listener_at(7002);
	connect_to(1, 7002);
	cm_event(listener, RDMA_CM_EVENT_CONNECT_REQUEST);
	pause();
}

// The neighbour has no roced.
PROGRAM(host_does_not_answer)
{
	connect_to(2, 7003);
	pause();
}

PROGRAM(rejection_not_read)
{
	connect_to(1, 7004);
	pause();
}

PROGRAM(rejection_not_acked)
{
	struct rdma_cm_id *id = connect_to(1, 7005);
	cm_event(id, RDMA_CM_EVENT_REJECTED);
	rdma_destroy_qp(id);
	rdma_destroy_id(id);
}
