// A correct program, in which a developer's tool must find nothing, and one mistake for each tool to find.

#include "check.h"

#include <arpa/inet.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>

enum { ROUNDS = 20, SHORT = 64 };

struct run {
	struct device d;
	struct pair p;
	struct ibv_mr *mr;
	char *bytes;
};

// The completion is all that orders this store after the post.
static void *reap_and_reuse(void *argument)
{
	const struct run *r = argument;
	for (int i = 0; i < ROUNDS; i++) {
		next_success(r->d.cq, i);
		r->bytes[i * SHORT] = 'r';
	}
	return NULL;
}

static void verbs(void)
{
	struct run r = {.d = open_device(), .bytes = calloc(2, PAGE)};
	r.p = new_pair(&r.d, r.d.cq);
	MUST(r.mr = ibv_reg_mr(r.d.pd, r.bytes, 2 * PAGE, ALL_ACCESS));
	pthread_t reaper;
	MUST(pthread_create(&reaper, NULL, reap_and_reuse, &r) == 0);
	for (int i = 0; i < ROUNDS; i++) {
		struct ibv_sge sge = {(uintptr_t)r.bytes + i * SHORT, SHORT, r.mr->lkey};
		struct ibv_send_wr wr = {.wr_id = i, .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED,
					 .wr.rdma = {(uintptr_t)r.bytes + PAGE, r.mr->rkey}}, *bad;
		MUST(ibv_post_send(r.p.a, &wr, &bad) == 0);
	}
	MUST(pthread_join(reaper, NULL) == 0);
	MUST(transfer(r.p.a, IBV_WR_RDMA_READ, r.bytes + PAGE, r.mr->lkey, r.bytes, r.mr->rkey, PAGE) == IBV_WC_SUCCESS && r.bytes[PAGE] == 'r');
	pid_t child = fork();
	if (child == 0)
		_exit(ibv_dealloc_pd(ibv_alloc_pd(r.d.context)));
	await_child(child);
	destroy_pair(r.p);
	MUST(ibv_dereg_mr(r.mr) == 0);
	close_device(&r.d);
	free(r.bytes);
}

static void cm(void)
{
	struct rdma_cm_id *id = NULL;
	struct rdma_cm_event *event = NULL;
	struct sockaddr_in own = {.sin_family = AF_INET, .sin_addr.s_addr = inet_addr("192.0.2.1")};
	struct rdma_event_channel *channel = rdma_create_event_channel();
	MUST(channel && rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) == 0);
	MUST(rdma_resolve_addr(id, NULL, (struct sockaddr *)&own, 10000) == 0 && rdma_get_cm_event(channel, &event) == 0);
	MUST(event->event == RDMA_CM_EVENT_ADDR_RESOLVED && rdma_ack_cm_event(event) == 0 && rdma_destroy_id(id) == 0);
	rdma_destroy_event_channel(channel);
}

#ifdef OWN_DEFAULTS
const char *__asan_default_options(void)
{
	return "detect_leaks=1";
}
#endif

static volatile int sink;

// The library passes the call on to the tool, which checks the buffer.
static void overrun(void)
{
	volatile size_t too_many = 9;
	open_device();
	char *bytes = calloc(1, too_many - 1);
	sink = (int)write(open("/dev/null", O_WRONLY), bytes, too_many);
}

static void *store(void *nothing)
{
	sink++;
	return nothing;
}

static void race(void)
{
	pthread_t other;
	open_device();
	MUST(pthread_create(&other, NULL, store, NULL) == 0);
	usleep(10000);
	store(NULL);
	MUST(pthread_join(other, NULL) == 0);
}

static void leak(void)
{
	for (int i = 0; i < 10; i++)
		sink = strdup("lost")[0];
}

int main(int argc, char **argv)
{
	static const struct check checks[] = {{"verbs", verbs}, {"cm", cm}, {"overrun", overrun}, {"race", race}, {"leak", leak}};
	MUST(argc > 1);
	return run_checks(argv + 1, checks, COUNT(checks));
}
