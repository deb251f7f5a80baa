// usage: numbers [SERVER]
//
// The client sends the numbers below 100 over a UC QP, which repairs nothing. The server prints those that arrive, in their order.

#include "../../stock/testdata/check.h"

#include <netdb.h>
#include <sys/socket.h>
#include <time.h>

enum { NUMBERS = 100, END = NUMBERS, RECEIVES = 1000 };

struct endpoint {
	union ibv_gid gid;
	uint32_t qpn, psn;
};

static int open_socket(const char *server)
{
	struct addrinfo *to, hints = {.ai_family = AF_INET, .ai_socktype = SOCK_STREAM, .ai_flags = AI_PASSIVE};
	MUST(getaddrinfo(server, "18515", &hints, &to) == 0);
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	if (server) {
		MUST(connect(fd, to->ai_addr, to->ai_addrlen) == 0);
		return fd;
	}
	MUST(bind(fd, to->ai_addr, to->ai_addrlen) == 0 && listen(fd, 1) == 0);
	return accept(fd, NULL, NULL);
}

static void exchange(int fd, const void *ours, void *theirs, ssize_t len)
{
	MUST(send(fd, ours, len, 0) == len && recv(fd, theirs, len, MSG_WAITALL) == len);
}

static struct ibv_qp *connect_uc(struct device *d, int control)
{
	struct ibv_qp_init_attr init = {.send_cq = d->cq, .recv_cq = d->cq, .qp_type = IBV_QPT_UC, .cap = {2 * NUMBERS, RECEIVES, 1, 1, 0}};
	struct ibv_qp *qp = ibv_create_qp(d->pd, &init);
	MUST(qp);
	struct timespec now;
	clock_gettime(CLOCK_REALTIME, &now);
	struct endpoint peer, ours = {d->gid, qp->qp_num, now.tv_nsec & 0xffffff};
	exchange(control, &ours, &peer, sizeof ours);
	struct ibv_qp_attr a = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer.qpn, .rq_psn = peer.psn, .sq_psn = ours.psn,
		.ah_attr = {.is_global = 1, .port_num = 1, .grh = {.dgid = peer.gid, .sgid_index = GID_INDEX, .hop_limit = 64}},
	};
	MUST(ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) == 0);
	for (int i = 0; i < RECEIVES; i++)
		post_receive(qp, 0);
	a.qp_state = IBV_QPS_RTR;
	MUST(ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) == 0);
	a.qp_state = IBV_QPS_RTS;
	MUST(ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_SQ_PSN) == 0);
	char ready = 0;
	exchange(control, &ready, &ready, 1);
	return qp;
}

static void send_numbers(struct ibv_qp *qp, int first, int count)
{
	struct ibv_send_wr wrs[NUMBERS], *bad;
	for (int i = 0; i < count; i++)
		wrs[i] = (struct ibv_send_wr){.opcode = IBV_WR_SEND_WITH_IMM, .imm_data = first + i, .next = &wrs[i + 1]};
	wrs[count - 1].next = NULL;
	wrs[count - 1].send_flags = IBV_SEND_SIGNALED;
	MUST(ibv_post_send(qp, wrs, &bad) == 0);
	next_success(qp->send_cq, 0);
}

int main(int, char **argv)
{
	struct device d = open_device();
	int control = open_socket(argv[1]);
	struct ibv_qp *qp = connect_uc(&d, control);
	if (argv[1]) {
		send_numbers(qp, 0, NUMBERS);
		while (!readable(control, 10))
			send_numbers(qp, END, 1);
		return 0;
	}
	fputs("arrived:", stdout);
	for (uint32_t number; (number = next_success(d.cq, 0).imm_data) != END;)
		printf(" %u", number);
	puts("");
	return 0;
}
