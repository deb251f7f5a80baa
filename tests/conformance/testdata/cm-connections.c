// Setting connections up and ending them, datagram lookups, and multicast.

#include "cm.h"

#include <infiniband/sa.h>
#include <pthread.h>
#include <rdma/rdma_verbs.h>

static struct rdma_conn_param with_data(uint8_t len)
{
	static unsigned char data[255];
	for (size_t i = 0; i < sizeof(data); i++)
		data[i] = i + 1;
	return (struct rdma_conn_param){.private_data = data, .private_data_len = len};
}

#define DATA(len) ((struct rdma_conn_param[]){with_data(len)})

// The data arrives padded with zeros to the room that its message has.
static void must_have_data(struct seen seen, uint8_t sent, uint8_t room)
{
	EQUAL(seen.event.param.conn.private_data_len, room);
	for (int i = 0; i < room; i++)
		EQUAL(seen.data[i], i < sent ? i + 1 : 0);
}

CASE(both_ends_see_one_connection)
{
	const char *addresses[] = {OWN_IPV4, OWN_IPV6};
	for (size_t i = 0; i < COUNT(addresses); i++) {
		struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, addresses[i]), *client = new_client(RDMA_PS_TCP, addresses[i]);
		struct rdma_cm_id *server = establish(client, listener);
		MUST(same_address(rdma_get_local_addr(server), rdma_get_peer_addr(client)));
		MUST(same_address(rdma_get_peer_addr(server), rdma_get_local_addr(client)));
		MUST(is_gid_of(&server->route.addr.addr.ibaddr.sgid, addresses[i]) && is_gid_of(&server->route.addr.addr.ibaddr.dgid, addresses[i]));
		MUST(server->route.num_paths == 1 && server->route.path_rec->mtu == IBV_MTU_1024);
		must_carry_a_send(client, server);
		must_carry_a_send(server, client);
	}
}

CASE(parameters_reach_the_peer)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, OWN_IPV4), *client = new_client(RDMA_PS_TCP, OWN_IPV4);
	struct rdma_conn_param offer = with_data(20), answer = with_data(30);
	offer.responder_resources = 2, offer.initiator_depth = 3, offer.retry_count = 200, offer.rnr_retry_count = 4, offer.flow_control = 1;
	MUST(rdma_connect(client, &offer) == 0);
	struct seen request = next_cm_event(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	const struct rdma_conn_param *p = &request.event.param.conn;
	must_have_data(request, 20, 56);
	MUST(request.event.listen_id == listener && p->qp_num == client->qp->qp_num && p->flow_control == 1 && p->srq == 0);
	MUST(p->responder_resources == 3 && p->initiator_depth == 2 && p->retry_count == 7 && p->rnr_retry_count == 4);

	struct rdma_cm_id *server = with_qp(request.event.id);
	answer.responder_resources = 3, answer.initiator_depth = 1, answer.rnr_retry_count = 5;
	MUST(rdma_accept(server, &answer) == 0);
	struct seen reply = next_cm_event(client->channel, RDMA_CM_EVENT_ESTABLISHED);
	p = &reply.event.param.conn;
	must_have_data(reply, 30, 196);
	MUST(p->qp_num == server->qp->qp_num && p->responder_resources == 1 && p->initiator_depth == 3 && p->rnr_retry_count == 5);
	must_have_data(next_cm_event(server->channel, RDMA_CM_EVENT_ESTABLISHED), 0, 0);
}

CASE(private_data_has_limits)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, OWN_IPV4), *client = new_client(RDMA_PS_TCP, OWN_IPV4);
	EQUAL(ERRNO_OF(rdma_connect(client, DATA(57))), EINVAL);
	MUST(rdma_connect(client, DATA(56)) == 0);
	struct rdma_cm_id *server = next_request(listener);
	EQUAL(ERRNO_OF(rdma_reject(server, DATA(149)->private_data, 149)), EINVAL);
	MUST(rdma_reject(server, DATA(148)->private_data, 148) == 0);
	struct seen rejection = next_cm_event(client->channel, RDMA_CM_EVENT_REJECTED);
	EQUAL(rejection.event.status, REJECT_BY_PROGRAM);
	must_have_data(rejection, 148, 148);
	EQUAL(attributes_of(client).qp_state, IBV_QPS_ERR);

	MUST(rdma_connect(new_client(RDMA_PS_TCP, OWN_IPV4), NULL) == 0);
	EQUAL(ERRNO_OF(rdma_accept(with_qp(next_request(listener)), DATA(197))), EINVAL);
}

CASE(nothing_listens)
{
	struct rdma_cm_id *client = new_client(RDMA_PS_TCP, OWN_IPV4);
	MUST(rdma_connect(client, NULL) == 0);
	EQUAL(next_cm_event(client->channel, RDMA_CM_EVENT_REJECTED).event.status, REJECT_NO_LISTENER);
	EQUAL(ERRNO_OF(rdma_connect(client, NULL)), EINVAL);

	client = new_client(RDMA_PS_UDP, OWN_IPV4);
	MUST(rdma_connect(client, NULL) == 0);
	EQUAL(next_cm_event(client->channel, RDMA_CM_EVENT_UNREACHABLE).event.status, 1);
}

CASE(destroying_a_request_rejects_it)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, OWN_IPV4), *client = new_client(RDMA_PS_TCP, OWN_IPV4);
	MUST(rdma_connect(client, NULL) == 0 && rdma_destroy_id(next_request(listener)) == 0);
	EQUAL(next_cm_event(client->channel, RDMA_CM_EVENT_REJECTED).event.status, REJECT_BY_PROGRAM);

	client = new_client(RDMA_PS_TCP, OWN_IPV4);
	MUST(rdma_connect(client, NULL) == 0 && readable(listener->channel->fd, PATIENCE_MS) && rdma_destroy_id(listener) == 0);
	EQUAL(next_cm_event(client->channel, RDMA_CM_EVENT_REJECTED).event.status, REJECT_BY_PROGRAM);
}

CASE(calls_out_of_order)
{
	struct rdma_cm_id *id = resolve_address(new_id(RDMA_PS_TCP), OWN_IPV4);
	EQUAL(ERRNO_OF(rdma_connect(id, DATA(0))), EINVAL);
	EQUAL(ERRNO_OF(rdma_accept(resolve_route(id), DATA(0))), EINVAL);
	EQUAL(ERRNO_OF(rdma_reject(id, NULL, 0)), EINVAL);
	EQUAL(ERRNO_OF(rdma_establish(id)), EINVAL);
	EQUAL(ERRNO_OF(rdma_disconnect(id)), EINVAL);
	EQUAL(ERRNO_OF(rdma_notify(id, IBV_EVENT_COMM_EST)), EINVAL);

	struct rdma_cm_id *server = establish(with_qp(id), new_listener(RDMA_PS_TCP, OWN_IPV4));
	EQUAL(ERRNO_OF(rdma_connect(id, NULL)), EINVAL);
	EQUAL(ERRNO_OF(rdma_reject(server, NULL, 0)), EINVAL);
	EQUAL(ERRNO_OF(rdma_notify(server, IBV_EVENT_COMM_EST)), EISCONN);
	EQUAL(ERRNO_OF(rdma_notify(server, IBV_EVENT_PATH_MIG)), 0);
	EQUAL(ERRNO_OF(rdma_notify(server, IBV_EVENT_QP_FATAL)), EINVAL);
	must_carry_a_send(id, server);
}

CASE(disconnecting_flushes_both_ends)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, OWN_IPV4), *client = new_client(RDMA_PS_TCP, OWN_IPV4);
	struct rdma_cm_id *server = establish(client, listener);
	post_receive(server->qp, 1);
	MUST(rdma_disconnect(client) == 0);
	EQUAL(next_cm_event(server->channel, RDMA_CM_EVENT_DISCONNECTED).event.status, 0);
	EQUAL(attributes_of(server).qp_state, IBV_QPS_RTS);
	MUST(rdma_disconnect(server) == 0);
	EQUAL(next_completion(server->recv_cq).status, IBV_WC_WR_FLUSH_ERR);
	EQUAL(next_cm_event(client->channel, RDMA_CM_EVENT_DISCONNECTED).event.status, 0);
	MUST(rdma_disconnect(client) == 0);
	next_cm_event(client->channel, RDMA_CM_EVENT_TIMEWAIT_EXIT);
	next_cm_event(server->channel, RDMA_CM_EVENT_TIMEWAIT_EXIT);
}

CASE(closing_the_channel_disconnects)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, OWN_IPV4), *client = new_client(RDMA_PS_TCP, OWN_IPV4);
	struct rdma_cm_id *server = establish(client, listener);
	rdma_destroy_event_channel(client->channel);
	next_cm_event(server->channel, RDMA_CM_EVENT_DISCONNECTED);
}

// A program that keeps its QP from the ID answers the reply itself, and may trade vendor's options.
CASE(options_of_vendors_are_relayed)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, OWN_IPV4);
	struct rdma_cm_id *client = resolve_route(resolve_address(new_id(RDMA_PS_TCP), OWN_IPV4));
	struct ibv_ece ece = {.vendor_id = 0x123456, .options = 0xcafe};
	MUST(rdma_set_local_ece(client, &ece) == 0 && rdma_connect(client, &(struct rdma_conn_param){.qp_num = 0x4001}) == 0);
	struct rdma_cm_id *server = next_request(listener);
	MUST(rdma_get_remote_ece(server, &ece) == 0 && ece.vendor_id == 0x123456 && ece.options == 0xcafe);
	ece.options = 0xfe;
	MUST(rdma_set_local_ece(server, &ece) == 0 && rdma_accept(server, &(struct rdma_conn_param){.qp_num = 0x4002}) == 0);
	EQUAL(next_cm_event(client->channel, RDMA_CM_EVENT_CONNECT_RESPONSE).event.param.conn.qp_num, 0x4002);
	MUST(rdma_get_remote_ece(client, &ece) == 0 && ece.vendor_id == 0x123456 && ece.options == 0xfe);
	MUST(!readable(server->channel->fd, 0) && rdma_establish(client) == 0);
	next_cm_event(server->channel, RDMA_CM_EVENT_ESTABLISHED);

	client = new_client(RDMA_PS_TCP, OWN_IPV4);
	MUST(rdma_connect(client, NULL) == 0 && rdma_reject_ece(next_request(listener), NULL, 0) == 0);
	EQUAL(next_cm_event(client->channel, RDMA_CM_EVENT_REJECTED).event.status, 35);
}

CASE(notify_stands_in_for_the_last_message)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, OWN_IPV4), *client = new_client(RDMA_PS_TCP, OWN_IPV4);
	MUST(rdma_connect(client, NULL) == 0);
	struct rdma_cm_id *server = with_qp(next_request(listener));
	MUST(rdma_accept(server, NULL) == 0 && rdma_notify(server, IBV_EVENT_COMM_EST) == 0);
	next_cm_event(server->channel, RDMA_CM_EVENT_ESTABLISHED);
}

CASE(options_shape_the_path)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, OWN_IPV4), *client = new_id(RDMA_PS_TCP);
	MUST(set_byte(client, RDMA_OPTION_ID_TOS, 0x68) == 0 && set_byte(client, RDMA_OPTION_ID_ACK_TIMEOUT, 20) == 0);
	with_qp(resolve_route(resolve_address(client, OWN_IPV4)));
	MUST(client->route.path_rec->traffic_class == 0x68 && client->route.path_rec->packet_life_time == 19);
	struct rdma_cm_id *server = establish(client, listener);
	EQUAL(attributes_of(client).timeout, 20);
	EQUAL(attributes_of(client).ah_attr.grh.traffic_class, 0x68);
	EQUAL(attributes_of(server).ah_attr.grh.traffic_class, 0x68);
}

static int set_path(struct rdma_cm_id *id, struct ibv_path_data *paths, size_t len)
{
	return ERRNO_OF(rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, paths, len));
}

CASE(program_gives_the_path)
{
	enum { EXACTLY = 2 << 6 };
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, OWN_IPV4), *client = resolve_address(new_id(RDMA_PS_TCP), OWN_IPV4);
	const struct rdma_ib_addr *ends = &client->route.addr.addr.ibaddr;
	struct ibv_path_data paths[2] = {{.flags = IBV_PATH_FLAG_ALTERNATE}};
	paths[1].flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL;
	paths[1].path = (struct ibv_path_record){
		.sgid = ends->sgid, .dgid = ends->dgid, .pkey = 0xffff, .flowlabel_hoplimit = htobe32(0x12345 << 8 | 64), .tclass = 0x20,
		.reversible_numpath = IBV_PATH_RECORD_REVERSIBLE, .mtu = EXACTLY | IBV_MTU_512, .packetlifetime = EXACTLY | 18};
	EQUAL(set_path(client, paths, sizeof(paths[0])), EINVAL);
	EQUAL(set_path(client, paths, sizeof(paths) - 1), EINVAL);
	EQUAL(set_path(client, paths, sizeof(paths)), 0);
	next_cm_event(client->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
	EQUAL(set_path(client, paths, sizeof(paths)), EINVAL);
	const struct ibv_sa_path_rec *path = client->route.path_rec;
	MUST(path->mtu == IBV_MTU_512 && be32toh(path->flow_label) == 0x12345 && path->traffic_class == 0x20 && path->packet_life_time == 18);

	struct rdma_cm_id *server = establish(with_qp(client), listener);
	MUST(attributes_of(client).path_mtu == IBV_MTU_512 && attributes_of(server).path_mtu == IBV_MTU_512);
	must_carry_a_send(client, server);
}

CASE(migration_takes_unread_events_along)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, OWN_IPV4), *client = new_client(RDMA_PS_TCP, OWN_IPV4);
	struct rdma_event_channel *before = listener->channel, *after = rdma_create_event_channel();
	MUST(rdma_connect(client, NULL) == 0 && readable(before->fd, PATIENCE_MS));
	MUST(rdma_migrate_id(listener, after) == 0 && !readable(before->fd, 0) && readable(after->fd, 0));
	for (int i = 0; i < 100; i++) { // a descriptor that lags behind shows only now and then
		MUST(rdma_migrate_id(listener, before) == 0 && !readable(after->fd, 0) && readable(before->fd, 0));
		MUST(rdma_migrate_id(listener, after) == 0 && !readable(before->fd, 0) && readable(after->fd, 0));
	}
	struct rdma_event_channel *other = rdma_create_event_channel();
	MUST(rdma_migrate_id(client, other) == 0 && rdma_migrate_id(client, other) == 0);
	MUST(rdma_destroy_id(listener) == 0);
	next_cm_event(other, RDMA_CM_EVENT_REJECTED);
}

CASE(empty_channel_need_not_block)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	struct rdma_cm_event *event;
	struct rdma_event_channel *channel = id->channel;
	MUST(fcntl(channel->fd, F_SETFL, O_NONBLOCK) == 0);
	EQUAL(ERRNO_OF(rdma_get_cm_event(channel, &event)), EAGAIN);
	MUST(rdma_resolve_addr(id, NULL, AT(OWN_IPV4, CM_PORT), PATIENCE_MS) == 0 && readable(channel->fd, PATIENCE_MS));
	MUST(rdma_destroy_id(id) == 0 && !readable(channel->fd, 0));
	EQUAL(ERRNO_OF(rdma_get_cm_event(channel, &event)), EAGAIN);
}

static struct rdma_cm_id *new_endpoint(int flags)
{
	struct rdma_addrinfo *info;
	struct rdma_cm_id *id;
	MUST(rdma_getaddrinfo(OWN_IPV4, "7471", &(struct rdma_addrinfo){.ai_flags = flags, .ai_port_space = RDMA_PS_TCP}, &info) == 0);
	MUST(rdma_create_ep(&id, info, NULL, &(struct ibv_qp_init_attr){.cap = {4, 4, 1, 1, 0}}) == 0);
	rdma_freeaddrinfo(info);
	return id;
}

static void *accept_one(void *listener)
{
	struct rdma_cm_id *server;
	MUST(rdma_get_request(listener, &server) == 0 && rdma_accept(server, NULL) == 0);
	return server;
}

CASE(endpoints_wait_for_their_events)
{
	EQUAL(ERRNO_OF(rdma_connect(new_endpoint(0), NULL)), ECONNREFUSED);
	struct rdma_cm_id *listener = new_endpoint(RAI_PASSIVE), *client = new_endpoint(0);
	pthread_t thread;
	void *server;
	MUST(rdma_listen(listener, 1) == 0 && pthread_create(&thread, NULL, accept_one, listener) == 0);
	MUST(rdma_connect(client, NULL) == 0 && pthread_join(thread, &server) == 0);
	must_carry_a_send(client, server);
}

static void must_carry_a_datagram(struct rdma_cm_id *from, struct rdma_ud_param to, struct rdma_cm_id *receiver)
{
	char *buffer = new_pages(PAGE);
	struct ibv_ah *ah = ibv_create_ah(from->pd, &to.ah_attr);
	struct ibv_mr *mr = rdma_reg_msgs(receiver, buffer, PAGE);
	MUST(ah && mr && rdma_post_recv(receiver, (void *)1, buffer, PAGE, mr) == 0);
	struct ibv_send_wr wr = {.opcode = IBV_WR_SEND, .wr.ud = {ah, to.qp_num, to.qkey}}, *bad;
	MUST(ibv_post_send(from->qp, &wr, &bad) == 0);
	EQUAL(next_success(receiver->recv_cq, 1).src_qp, from->qp->qp_num);
}

CASE(datagram_lookup)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_UDP, OWN_IPV4), *client = new_client(RDMA_PS_UDP, OWN_IPV4);
	EQUAL(ERRNO_OF(rdma_connect(client, DATA(181))), EINVAL);
	MUST(rdma_connect(client, DATA(180)) == 0);
	struct seen request = next_cm_event(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	must_have_data(request, 180, 180);
	struct rdma_cm_id *server = with_qp(request.event.id);
	MUST(rdma_accept(server, DATA(100)) == 0);
	struct seen answer = next_cm_event(client->channel, RDMA_CM_EVENT_ESTABLISHED);
	must_have_data(answer, 100, 136);
	EQUAL(answer.event.param.ud.qkey, RDMA_UDP_QKEY);
	must_carry_a_datagram(client, answer.event.param.ud, server);

	client = new_client(RDMA_PS_UDP, OWN_IPV4);
	MUST(rdma_connect(client, NULL) == 0 && rdma_reject(next_request(listener), NULL, 0) == 0);
	EQUAL(next_cm_event(client->channel, RDMA_CM_EVENT_UNREACHABLE).event.status, 2);
}

#define GROUP "239.1.2.3"

static struct rdma_cm_id *bound_id(enum rdma_port_space space)
{
	struct rdma_cm_id *id = new_id(space);
	MUST(rdma_bind_addr(id, AT(OWN_IPV4, 0)) == 0);
	return id;
}

CASE(multicast_members)
{
	for (uint32_t way = RDMA_MC_JOIN_FLAG_FULLMEMBER; way <= RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER; way++) {
		struct rdma_cm_id *id = with_qp(bound_id(RDMA_PS_UDP));
		struct rdma_cm_join_mc_attr_ex how = {RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS, way, AT(GROUP, 0)};
		MUST(rdma_join_multicast_ex(id, &how, &how) == 0);
		struct rdma_ud_param group = next_cm_event(id->channel, RDMA_CM_EVENT_MULTICAST_JOIN).event.param.ud;
		MUST(group.private_data == &how && group.qp_num == 0xffffff && group.qkey == RDMA_UDP_QKEY);
		MUST(group.ah_attr.is_global && is_gid_of(&group.ah_attr.grh.dgid, GROUP) && group.ah_attr.grh.sgid_index == GID_INDEX);
		if (way == RDMA_MC_JOIN_FLAG_FULLMEMBER)
			EQUAL(ibv_destroy_qp(id->qp), EBUSY); // it is attached
		MUST(rdma_leave_multicast(id, AT(GROUP, 0)) == 0 && ibv_destroy_qp(id->qp) == 0);
		EQUAL(ERRNO_OF(rdma_leave_multicast(id, AT(GROUP, 0))), EADDRNOTAVAIL);
	}
}

CASE(joining_is_checked)
{
	EQUAL(ERRNO_OF(rdma_join_multicast(new_id(RDMA_PS_UDP), AT(GROUP, 0), NULL)), EINVAL);
	EQUAL(ERRNO_OF(rdma_join_multicast(bound_id(RDMA_PS_TCP), AT(GROUP, 0), NULL)), EINVAL);
	EQUAL(ERRNO_OF(rdma_join_multicast(bound_id(RDMA_PS_UDP), AT("0.0.0.0", 0), NULL)), EINVAL);
	DIFFERS(ERRNO_OF(rdma_join_multicast(bound_id(RDMA_PS_UDP), AT(ABSENT_IPV4, 0), NULL)), EINVAL, 0,
		"Linux joins an address that is no group's");
}
