// Usage: migrate server|client SERVER OWN_IPV6 PEER_IPV6
//
// Sends numbered messages over IPv4, with an alternate path over IPv6, until well after the QP has migrated.

#include "check.h"

#include <arpa/inet.h>
#include <infiniband/sa.h>
#include <rdma/rdma_cma.h>

enum { DEPTH = 16, WORDS = 1500, AFTERWARDS = 2000 };

static uint64_t buffers[DEPTH][WORDS];
static struct ibv_mr *mr;

static struct rdma_cm_id *await(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	MUST(rdma_get_cm_event(channel, &event) == 0 && event->event == type);
	struct rdma_cm_id *id = event->id;
	MUST((event->status == 0 || type == RDMA_CM_EVENT_ROUTE_ERROR) && rdma_ack_cm_event(event) == 0);
	return id;
}

static void name_path(struct rdma_cm_id *id, const char *from, const char *to)
{
	struct ibv_path_data record = {.flags = IBV_PATH_FLAG_ALTERNATE | IBV_PATH_FLAG_BIDIRECTIONAL};
	record.path.flowlabel_hoplimit = htonl(0x12345 << 8);
	record.path.tclass = 0x68;
	record.path.packetlifetime = 16;
	MUST(inet_pton(AF_INET6, from, &record.path.sgid) == 1 && inet_pton(AF_INET6, to, &record.path.dgid) == 1);
	MUST(rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &record, sizeof(record)) == 0);
}

static void load_path(struct rdma_cm_id *id, const char *to)
{
	await(id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
	struct ibv_qp_attr a = {.alt_ah_attr = {.is_global = 1, .port_num = 1, .grh.sgid_index = 2}, .alt_port_num = 1, .alt_timeout = 17,
				.path_mig_state = IBV_MIG_REARM};
	MUST(inet_pton(AF_INET6, to, &a.alt_ah_attr.grh.dgid) == 1 && ibv_modify_qp(id->qp, &a, IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE) == 0);
}

static void make_qp(struct rdma_cm_id *id)
{
	MUST(rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){.qp_type = IBV_QPT_RC, .cap = {DEPTH, DEPTH, 1, 1, 0}, .sq_sig_all = 1}) == 0);
	MUST(mr = ibv_reg_mr(id->pd, buffers, sizeof(buffers), IBV_ACCESS_LOCAL_WRITE));
}

static struct ibv_sge buffer_for(uint64_t n)
{
	return (struct ibv_sge){(uintptr_t)buffers[n % DEPTH], sizeof(buffers[0]), mr->lkey};
}

static void receive(struct rdma_cm_id *id, uint64_t n)
{
	struct ibv_sge sge = buffer_for(n);
	struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;
	MUST(ibv_post_recv(id->qp, &wr, &bad) == 0);
}

static bool has_migrated(struct rdma_cm_id *id)
{
	struct ibv_async_event event;
	if (poll(&(struct pollfd){id->verbs->async_fd, POLLIN, 0}, 1, 0) != 1)
		return false;
	MUST(ibv_get_async_event(id->verbs, &event) == 0);
	ibv_ack_async_event(&event);
	return event.event_type == IBV_EVENT_PATH_MIG;
}

static void serve(struct rdma_cm_id *id, const char *own, const char *peer)
{
	make_qp(id);
	for (unsigned n = 0; n < DEPTH; n++)
		receive(id, n);
	name_path(id, own, peer);
	MUST(rdma_accept(id, NULL) == 0);
	await(id->channel, RDMA_CM_EVENT_ESTABLISHED);
	load_path(id, peer);
	for (uint64_t n = 0;; n++) {
		struct ibv_wc wc = next_completion(id->recv_cq);
		MUST(wc.status == IBV_WC_SUCCESS);
		if (wc.byte_len == 0) {
			printf("%lu messages\n", n);
			break;
		}
		for (unsigned i = 0; i < WORDS; i++)
			MUST(buffers[n % DEPTH][i] == n * WORDS + i);
		receive(id, n);
		if (n == 100)
			puts("flowing");
	}
	await(id->channel, RDMA_CM_EVENT_DISCONNECTED);
	MUST(rdma_disconnect(id) == 0);
}

static void send_all(struct rdma_cm_id *id, const char *own, const char *peer)
{
	make_qp(id);
	MUST(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){15}, 1) == 0 && rdma_connect(id, NULL) == 0);
	await(id->channel, RDMA_CM_EVENT_ESTABLISHED);
	name_path(id, own, own); // which the server has not named
	await(id->channel, RDMA_CM_EVENT_ROUTE_ERROR);
	name_path(id, own, peer);
	load_path(id, peer);
	uint64_t n = 0;
	for (uint64_t end = UINT64_MAX; n < end; n++) {
		MUST(n < DEPTH || next_completion(id->send_cq).status == IBV_WC_SUCCESS);
		for (unsigned i = 0; i < WORDS; i++)
			buffers[n % DEPTH][i] = n * WORDS + i;
		struct ibv_sge sge = buffer_for(n);
		struct ibv_send_wr wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad;
		MUST(ibv_post_send(id->qp, &wr, &bad) == 0);
		if (has_migrated(id))
			end = n + AFTERWARDS;
	}
	for (unsigned i = 0; i < DEPTH; i++)
		MUST(next_completion(id->send_cq).status == IBV_WC_SUCCESS);
	MUST(post_empty(id->qp, IBV_WR_SEND, 0) == 0 && next_completion(id->send_cq).status == IBV_WC_SUCCESS);
	MUST(rdma_notify(id, IBV_EVENT_PATH_MIG) == 0 && rdma_disconnect(id) == 0);
	await(id->channel, RDMA_CM_EVENT_DISCONNECTED);
	printf("%lu messages\n", n);
}

int main(int argc, char **argv)
{
	setlinebuf(stdout);
	struct rdma_cm_id *id;
	struct sockaddr_in server = {.sin_family = AF_INET, .sin_port = htons(7471)};
	MUST(argc == 5 && inet_pton(AF_INET, argv[2], &server.sin_addr) == 1 && rdma_create_id(rdma_create_event_channel(), &id, NULL, RDMA_PS_TCP) == 0);
	if (strcmp(argv[1], "server") == 0) {
		MUST(rdma_bind_addr(id, (void *)&server) == 0 && rdma_listen(id, 1) == 0);
		puts("listening");
		serve(await(id->channel, RDMA_CM_EVENT_CONNECT_REQUEST), argv[3], argv[4]);
		return 0;
	}
	MUST(rdma_resolve_addr(id, NULL, (void *)&server, 5000) == 0 && rdma_resolve_route(await(id->channel, RDMA_CM_EVENT_ADDR_RESOLVED), 5000) == 0);
	send_all(await(id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED), argv[3], argv[4]);
	return 0;
}
