// A program outlives its daemon. The test restarts that after "ready", and then sends SIGUSR1.

#include "check.h"

#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <sys/epoll.h>

#include "../../../preload/daemon/protocol.h"

static struct rdma_cm_id *resolve_own_address(struct rdma_event_channel *channel, int set)
{
	struct rdma_cm_id *id;
	struct rdma_cm_event *event;
	struct epoll_event ready;
	struct sockaddr_in own = {.sin_family = AF_INET, .sin_addr.s_addr = inet_addr("192.0.2.1")};
	MUST(channel && rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) == 0);
	MUST(set < 0 || (epoll_wait(set, &ready, 1, 0) == 0 && rdma_get_cm_event(channel, &event) == -1 && errno == EAGAIN));
	MUST(rdma_resolve_addr(id, NULL, (struct sockaddr *)&own, 10000) == 0);
	MUST(set < 0 || (epoll_wait(set, &ready, 1, -1) == 1 && ready.data.ptr == channel));
	MUST(rdma_get_cm_event(channel, &event) == 0 && event->event == RDMA_CM_EVENT_ADDR_RESOLVED && rdma_ack_cm_event(event) == 0);
	MUST(rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){.qp_type = IBV_QPT_RC, .cap = {1, 1, 1, 1, 0}}) == 0);
	return id;
}

static void rdma_cm(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_event_channel *first = rdma_create_event_channel();
	int set = epoll_create1(0);
	MUST(channel && fcntl(channel->fd, F_SETFL, O_NONBLOCK) == 0);
	MUST(epoll_ctl(set, EPOLL_CTL_ADD, channel->fd, &(struct epoll_event){EPOLLIN, {.ptr = channel}}) == 0);
	struct rdma_cm_id *old[] = {resolve_own_address(channel, set), resolve_own_address(first, -1)};
	MUST(rdma_migrate_id(old[1], channel) == 0);
	await_stopped_daemon();

	struct rdma_cm_event *event;
	unsigned removed = 0;
	while (rdma_get_cm_event(channel, &event) == 0) {
		MUST(event->event == RDMA_CM_EVENT_DEVICE_REMOVAL);
		removed += event->id == old[0] ? 1 : event->id == old[1] ? 10 : 100;
		MUST(rdma_ack_cm_event(event) == 0);
	}
	MUST(errno == EIO && removed == 11 && rdma_destroy_id(old[0]) == 0);
	MUST(resolve_own_address(channel, set)->verbs != old[1]->verbs);
	MUST(rdma_destroy_id(old[1]) == 0);
	resolve_own_address(rdma_create_event_channel(), -1);
}

static void verbs(void)
{
	struct device d = open_device();
	struct ibv_device **list = ibv_get_device_list(NULL);
	struct ibv_srq *srq = ibv_create_srq(d.pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 4, .max_sge = 1}});
	MUST(list && srq);
	struct pair p = connect_pair(&d, new_qp(&d, d.cq, srq), new_qp(&d, d.cq, NULL));
	post_receive(p.a, 1);
	post_receive(p.b, 2);
	await_stopped_daemon();

	struct ibv_wc first = next_completion(d.cq), second = next_completion(d.cq);
	MUST(first.status == IBV_WC_WR_FLUSH_ERR && second.status == IBV_WC_WR_FLUSH_ERR && first.wr_id + second.wr_id == 3);
	MUST(ibv_close_device(d.context) == 0 && ibv_alloc_pd(ibv_open_device(list[0])));
	d = open_device();
	MUST(post_empty(new_pair(&d, d.cq).a, IBV_WR_RDMA_WRITE, 3) == 0);
	next_success(d.cq, 3);
}

// Returns the header of a device's one CQ that has had completions.
static struct ring_header *used_cq(struct device *d)
{
	enum { FIRST_RINGS = 1 << 20 };
	char *rings = mmap(NULL, FIRST_RINGS, PROT_READ | PROT_WRITE, MAP_SHARED, d->context->cmd_fd, DOORBELL_BYTES);
	MUST(rings != MAP_FAILED);
	struct ring_header *header = (void *)rings;
	while (1u << header->log2_slot_bytes != sizeof(struct completion) || header->announced == 0) {
		header = (void *)((char *)header + PAGE);
		MUST((char *)header < rings + FIRST_RINGS);
	}
	return header;
}

// The daemon is killed after it has freed a request's slot, and before it has published the completion.
static void unpublished(void)
{
	struct device d = open_device();
	struct pair p = new_pair(&d, d.cq);
	post_receive(p.b, 2);
	MUST(ibv_req_notify_cq(d.cq, 0) == 0 && post_empty(p.a, IBV_WR_RDMA_WRITE, 1) == 0 && readable(d.channel->fd, -1));
	used_cq(&d)->producer = 0;
	await_stopped_daemon();

	next_success(d.cq, 1);
	struct ibv_wc wc = next_completion(d.cq);
	MUST(wc.status == IBV_WC_WR_FLUSH_ERR && wc.wr_id == 2 && ibv_poll_cq(d.cq, 1, &wc) == 0);
}

// It is killed just before that: the request still has its slot, and must complete only once.
static void announced_only(void)
{
	struct device d = open_device();
	struct pair p = new_pair(&d, d.cq);
	MUST(post_empty(p.a, IBV_WR_RDMA_WRITE, 1) == 0);
	next_success(d.cq, 1);
	post_receive(p.b, 2);
	used_cq(&d)->announced++;
	await_stopped_daemon();

	struct ibv_wc wc = next_completion(d.cq);
	MUST(wc.status == IBV_WC_WR_FLUSH_ERR && wc.wr_id == 2 && ibv_poll_cq(d.cq, 1, &wc) == 0);
}

int main(int, char **argv)
{
	static const struct check checks[] = {{"rdma_cm", rdma_cm}, {"verbs", verbs}, {"unpublished", unpublished}, {"announced-only", announced_only}};
	return run_checks(argv + 1, checks, COUNT(checks));
}
