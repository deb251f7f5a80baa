// What the cases on a process's life share.
#pragma once

#include "conformance.h"

#include <arpa/inet.h>
#include <grp.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <sys/prctl.h>
#include <sys/resource.h>

enum { NOBODY = 65534 };

#define IN_CHILD(...) \
	do { \
		pid_t child = fork(); \
		if (child == 0) { \
			alarm(CASE_SECONDS); \
			__VA_ARGS__; \
			_exit(0); \
		} \
		await_child(child); \
	} while (0)

static inline void become_nobody(void)
{
	MUST(setgroups(0, NULL) == 0 && setgid(NOBODY) == 0 && setuid(NOBODY) == 0);
}

// Copies within a region, by a WRITE that is too long to travel in the send queue, and by a short one.
static inline void copy_by(struct device *d, struct pair p)
{
	static char bytes[2][3 * PAGE]; // at one address in parent and child
	struct ibv_mr *mr = ibv_reg_mr(d->pd, bytes, sizeof(bytes), ALL_ACCESS);
	MUST(mr);
	for (size_t len = sizeof(bytes[0]); len > 0; len /= 1000) {
		memset(bytes[0], (int)((getpid() + len) % 255 + 1), len);
		memset(bytes[1], 0, len);
		EQUAL(transfer(p.a, IBV_WR_RDMA_WRITE, bytes[0], mr->lkey, bytes[1], mr->rkey, len), IBV_WC_SUCCESS);
		MUST(memcmp(bytes[0], bytes[1], len) == 0);
	}
	EQUAL(ibv_dereg_mr(mr), 0);
}

static inline void copy_on_new_qps(struct device *d)
{
	struct ibv_cq *cq = ibv_create_cq(d->context, 8, NULL, NULL, 0);
	MUST(cq);
	struct pair p = new_pair(d, cq);
	copy_by(d, p);
	destroy_pair(p);
	EQUAL(ibv_destroy_cq(cq), 0);
}

static inline void copy_on_new_device(void)
{
	struct device d = open_device();
	copy_on_new_qps(&d);
	close_device(&d);
}

// After a fork or a change of user, the kernel refuses write() on a device, by which rxe's provider posts.
static inline bool can_post(struct pair p)
{
	if (!DIFFERS(post_empty(p.a, IBV_WR_RDMA_WRITE, 0), 0, EACCES, "rxe posts by write(), which needs the credentials that opened the device"))
		return false;
	next_success(p.a->send_cq, 0);
	return true;
}

// Returns an errno.
static inline int bind_id(struct rdma_event_channel *channel, int port, struct rdma_cm_id **id)
{
	struct sockaddr_in own = {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = inet_addr(OWN_IPV4)};
	MUST(channel);
	int error = ERRNO_OF(rdma_create_id(channel, id, NULL, RDMA_PS_TCP));
	return error ? error : ERRNO_OF(rdma_bind_addr(*id, (struct sockaddr *)&own));
}
