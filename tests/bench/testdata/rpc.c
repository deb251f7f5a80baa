// usage: rpc rdma|tcp CONNECTIONS [SERVER SECONDS]
//
// Request and reply from one epoll thread, the way a key-value store uses RDMA, or the same over TCP.
// Each connection has its own CQ and channel, and one 64-byte WRITE with immediate data under way.
// Nothing spins. The client prints the requests per second.

#include "../../stock/testdata/check.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <time.h>

enum { PORT = 7000, SIZE = 64, DEPTH = 128, SIGNAL_EVERY = 32, BATCH = 64, SILENCE_MS = 10000 };

struct endpoint {
	union ibv_gid gid;
	uint32_t qpn, rkey;
	uint64_t addr;
};

struct connection {
	int fd; // the socket, or the channel's descriptor
	uint64_t sent, received, *out, *in;
	struct ibv_comp_channel *channel;
	struct ibv_qp *qp; // NULL over TCP
	struct ibv_mr *mr;
	struct endpoint peer;
};

static double now(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec + t.tv_nsec / 1e9;
}

// Connects to the server or, with none, accepts the client's next connection.
static int open_socket(const char *server)
{
	static int listener = -1;
	struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(PORT)};
	int fd, on = 1;
	if (server) {
		MUST(inet_pton(AF_INET, server, &address.sin_addr) == 1);
		fd = socket(AF_INET, SOCK_STREAM, 0);
		MUST(connect(fd, (struct sockaddr *)&address, sizeof address) == 0);
	} else {
		if (listener < 0) {
			listener = socket(AF_INET, SOCK_STREAM, 0);
			MUST(bind(listener, (struct sockaddr *)&address, sizeof address) == 0 && listen(listener, SOMAXCONN) == 0);
			fputs("listening\n", stderr);
		}
		fd = accept(listener, NULL, NULL);
	}
	MUST(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0);
	return fd;
}

static void exchange(int fd, const void *ours, void *theirs, ssize_t len)
{
	MUST(send(fd, ours, len, MSG_NOSIGNAL) == len && recv(fd, theirs, len, MSG_WAITALL) == len);
}

static void open_rdma(struct connection *c, struct device *d, int control)
{
	MUST(c->mr = ibv_reg_mr(d->pd, c->in, 2 * PAGE, ALL_ACCESS));
	MUST(c->channel = ibv_create_comp_channel(d->context));
	c->fd = c->channel->fd;
	struct ibv_cq *cq = ibv_create_cq(d->context, 2 * DEPTH, NULL, c->channel, 0);
	MUST(cq && ibv_req_notify_cq(cq, 0) == 0);
	struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {DEPTH, DEPTH, 1, 1, 0}};
	MUST(c->qp = ibv_create_qp(d->pd, &init));
	struct endpoint ours = {d->gid, c->qp->qp_num, c->mr->rkey, (uintptr_t)c->in};
	exchange(control, &ours, &c->peer, sizeof ours);
	connect_qp(c->qp, c->peer.gid, c->peer.qpn, ALL_ACCESS);
	for (int i = 0; i < DEPTH; i++)
		post_receive(c->qp, 0);
}

static void send_message(struct connection *c)
{
	*c->out = ++c->sent;
	if (!c->qp) {
		MUST(write(c->fd, c->out, SIZE) == SIZE);
		return;
	}
	struct ibv_sge sge = {(uintptr_t)c->out, SIZE, c->mr->lkey};
	struct ibv_send_wr *bad, wr = {
		.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE_WITH_IMM, .wr.rdma = {c->peer.addr, c->peer.rkey},
		.send_flags = c->sent % SIGNAL_EVERY ? 0 : IBV_SEND_SIGNALED,
	};
	MUST(ibv_post_send(c->qp, &wr, &bad) == 0);
}

// Returns how many messages have come, or -1 if the peer has gone.
static int receive_messages(struct connection *c)
{
	if (!c->qp)
		return read(c->fd, c->in, SIZE) == SIZE ? 1 : -1;
	struct ibv_cq *cq;
	void *context;
	MUST(ibv_get_cq_event(c->channel, &cq, &context) == 0);
	ibv_ack_cq_events(cq, 1);
	MUST(ibv_req_notify_cq(cq, 0) == 0);
	int n = 0;
	for (struct ibv_wc wc; ibv_poll_cq(cq, 1, &wc) > 0;) {
		if (wc.status != IBV_WC_SUCCESS)
			return -1;
		if (wc.opcode & IBV_WC_RECV) {
			n++;
			post_receive(c->qp, 0);
		}
	}
	return n;
}

// Waits for messages, and answers each. Returns their number, or -1 if the peer has gone.
static int serve(int epoll)
{
	struct epoll_event ready[BATCH];
	int count = epoll_wait(epoll, ready, BATCH, SILENCE_MS), total = 0;
	MUST(count > 0);
	for (int i = 0; i < count; i++) {
		struct connection *c = ready[i].data.ptr;
		int messages = c ? receive_messages(c) : -1;
		if (messages < 0)
			return -1;
		for (total += messages; messages > 0; messages--) {
			c->received++;
			MUST(*c->in == c->received);
			send_message(c);
		}
	}
	return total;
}

static void watch(int epoll, int fd, struct connection *c)
{
	struct epoll_event event = {.events = EPOLLIN, .data.ptr = c};
	MUST(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event) == 0);
}

int main(int argc, char **argv)
{
	if (argc != 3 && argc != 5) {
		fputs("usage: rpc rdma|tcp CONNECTIONS [SERVER SECONDS]\n", stderr);
		return 2;
	}
	const char *server = argv[3];
	bool rdma = strcmp(argv[1], "rdma") == 0;
	int n = atoi(argv[2]), epoll = epoll_create1(0), control = open_socket(server);
	struct device d = rdma ? open_device() : (struct device){0};
	struct connection *all = calloc(n, sizeof *all);
	MUST(all);
	for (struct connection *c = all; c < all + n; c++) {
		c->in = (uint64_t *)new_pages(2 * PAGE);
		c->out = c->in + PAGE / sizeof *c->in;
		if (rdma)
			open_rdma(c, &d, control);
		else
			c->fd = open_socket(server);
		watch(epoll, c->fd, c);
	}
	char ready = 0;
	exchange(control, &ready, &ready, 1);

	if (!server) {
		watch(epoll, control, NULL);
		while (serve(epoll) >= 0)
			continue;
		return 0;
	}
	for (int i = 0; i < n; i++)
		send_message(&all[i]);
	long done = 0;
	double start = now(), seconds = atof(argv[4]);
	while (now() - start < seconds) {
		int replies = serve(epoll);
		MUST(replies >= 0);
		done += replies;
	}
	printf("%.0f per second\n", done / (now() - start));
	return 0;
}
