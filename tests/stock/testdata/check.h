// What the check programs share. Each takes the names of the checks to run, and prints "ok NAME" after each.
#pragma once

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

#ifndef PAGE_BYTES
#define PAGE_BYTES 4096
#endif

enum {
	GID_INDEX = 1,
	ALL_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
	PAGE = PAGE_BYTES,
};

__attribute__((noreturn)) static inline void fail(const char *file, int line, const char *what)
{
	fprintf(stderr, "%s:%d: not true: %s (errno: %s)\n", file, line, what, strerror(errno));
	_exit(1);
}

struct device {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	union ibv_gid gid;
};

static inline struct device open_device(void)
{
	struct device d;
	struct ibv_device **list = ibv_get_device_list(NULL);
	MUST(list && list[0]);
	MUST(d.context = ibv_open_device(list[0]));
	ibv_free_device_list(list);
	MUST(d.pd = ibv_alloc_pd(d.context));
	MUST(d.channel = ibv_create_comp_channel(d.context));
	MUST(d.cq = ibv_create_cq(d.context, 1000, NULL, d.channel, 0));
	MUST(ibv_query_gid(d.context, 1, GID_INDEX, &d.gid) == 0);
	return d;
}

static inline void close_device(struct device *d)
{
	MUST(ibv_destroy_cq(d->cq) == 0 && ibv_destroy_comp_channel(d->channel) == 0);
	MUST(ibv_dealloc_pd(d->pd) == 0 && ibv_close_device(d->context) == 0);
}

static inline struct ibv_qp *new_qp(struct device *d, struct ibv_cq *cq, struct ibv_srq *srq)
{
	struct ibv_qp_init_attr init = {
		.send_cq = cq, .recv_cq = cq, .srq = srq, .qp_type = IBV_QPT_RC, .cap = {256, 256, 1, 1, 0}};
	struct ibv_qp *qp = ibv_create_qp(d->pd, &init);
	MUST(qp);
	return qp;
}

static inline void connect_qp_by(__typeof__(&ibv_modify_qp) modify, struct ibv_qp *qp, union ibv_gid gid, uint32_t peer, int access)
{
	struct ibv_qp_attr a = {
		.port_num = 1, .qp_access_flags = access, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer,
		.max_dest_rd_atomic = 4, .max_rd_atomic = 4, .min_rnr_timer = 12, .timeout = 18, .retry_cnt = 7, .rnr_retry = 7,
		.ah_attr = {.is_global = 1, .port_num = 1, .grh = {.dgid = gid, .sgid_index = GID_INDEX, .hop_limit = 64}},
	};
	a.qp_state = IBV_QPS_INIT;
	MUST(modify(qp, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) == 0);
	a.qp_state = IBV_QPS_RTR;
	MUST(modify(qp, &a, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					   IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) == 0);
	a.qp_state = IBV_QPS_RTS;
	MUST(modify(qp, &a, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
					   IBV_QP_MAX_QP_RD_ATOMIC) == 0);
}

static inline void connect_qp(struct ibv_qp *qp, union ibv_gid gid, uint32_t peer, int access)
{
	connect_qp_by(ibv_modify_qp, qp, gid, peer, access);
}

// Two connected QPs of one process.
struct pair {
	struct ibv_qp *a, *b;
};

static inline struct pair connect_pair(struct device *d, struct ibv_qp *a, struct ibv_qp *b)
{
	connect_qp(a, d->gid, b->qp_num, ALL_ACCESS);
	connect_qp(b, d->gid, a->qp_num, ALL_ACCESS);
	return (struct pair){a, b};
}

static inline struct pair new_pair(struct device *d, struct ibv_cq *cq)
{
	return connect_pair(d, new_qp(d, cq, NULL), new_qp(d, cq, NULL));
}

static inline void destroy_pair(struct pair p)
{
	MUST(ibv_destroy_qp(p.a) == 0 && ibv_destroy_qp(p.b) == 0);
}

static inline char *new_pages(size_t len)
{
	char *pages = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	MUST(pages != MAP_FAILED);
	return pages;
}

// Posts a signalled request with no data.
static inline int post_empty(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint64_t id)
{
	struct ibv_send_wr wr = {.wr_id = id, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED}, *bad;
	return ibv_post_send(qp, &wr, &bad);
}

static inline void post_receive(struct ibv_qp *qp, uint64_t id)
{
	struct ibv_recv_wr wr = {.wr_id = id}, *bad;
	MUST((qp->srq ? ibv_post_srq_recv(qp->srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad)) == 0);
}

static inline struct ibv_wc next_completion(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int n;
	while ((n = ibv_poll_cq(cq, 1, &wc)) == 0)
		usleep(50);
	MUST(n == 1);
	return wc;
}

static inline struct ibv_wc next_success(struct ibv_cq *cq, uint64_t id)
{
	struct ibv_wc wc = next_completion(cq);
	MUST(wc.status == IBV_WC_SUCCESS && wc.wr_id == id);
	return wc;
}

// Runs one READ or WRITE, and returns its status.
static inline enum ibv_wc_status transfer(struct ibv_qp *qp, enum ibv_wr_opcode opcode, void *local, uint32_t lkey,
					  void *remote, uint32_t rkey, uint32_t len)
{
	struct ibv_sge sge = {(uintptr_t)local, len, lkey};
	struct ibv_send_wr wr = {.sg_list = &sge, .num_sge = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED,
				 .wr.rdma = {(uintptr_t)remote, rkey}}, *bad;
	MUST(ibv_post_send(qp, &wr, &bad) == 0);
	return next_completion(qp->send_cq).status;
}

static inline struct ibv_async_event await_event(struct device *d, enum ibv_event_type type)
{
	struct ibv_async_event event;
	do {
		MUST(ibv_get_async_event(d->context, &event) == 0);
		ibv_ack_async_event(&event);
	} while (event.event_type != type);
	return event;
}

static inline bool readable(int fd, int timeout_ms)
{
	struct pollfd p = {.fd = fd, .events = POLLIN};
	return poll(&p, 1, timeout_ms) == 1;
}

static inline void await_child(pid_t pid)
{
	int status;
	MUST(pid > 0 && waitpid(pid, &status, 0) == pid && status == 0);
}

// The test stops the daemon after "ready", and then sends SIGUSR1.
static inline void await_stopped_daemon(void)
{
	sigset_t go;
	sigemptyset(&go);
	sigaddset(&go, SIGUSR1);
	MUST(sigprocmask(SIG_BLOCK, &go, NULL) == 0);
	puts("ready");
	MUST(sigwaitinfo(&go, NULL) == SIGUSR1);
}

struct check {
	const char *name;
	void (*run)(void);
};

static inline int run_checks(char **names, const struct check *checks, size_t n)
{
	setlinebuf(stdout);
	for (; *names; names++) {
		size_t i = 0;
		while (i < n && strcmp(checks[i].name, *names) != 0)
			i++;
		MUST(i < n);
		checks[i].run();
		printf("ok %s\n", *names);
	}
	return 0;
}
