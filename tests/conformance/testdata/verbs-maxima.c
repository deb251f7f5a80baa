// What ibv_query_device advertises can be had.

#include "verbs-rig.h"

#include <sys/resource.h>

#define TOO_MUCH "rxe advertises more than a guest's memory holds"

// Makes objects until that fails, which must be at the maximum. An emulated guest needs minutes, so each object gets the time of a case.
#define FILL(maximum, already, make) \
	do { \
		int made_ = (already); \
		for (; make; made_++) \
			alarm(CASE_SECONDS); \
		EQUAL(errno, ENOMEM); \
		EQUAL(made_, maximum); \
	} while (0)

static struct ibv_device_attr maxima(struct device *d)
{
	struct ibv_device_attr most;
	MUST(ibv_query_device(d->context, &most) == 0);
	return most;
}

// The provider maps each ring, and a process has fewer mappings than these maxima.
CASE(max_cq, .harms_rxe = TOO_MUCH)
{
	struct device d = open_device();
	FILL(maxima(&d).max_cq, 1, ibv_create_cq(d.context, 1, NULL, NULL, 0));
}

CASE(max_srq, .harms_rxe = TOO_MUCH)
{
	struct device d = open_device();
	FILL(maxima(&d).max_srq, 0, ibv_create_srq(d.pd, &(struct ibv_srq_init_attr){.attr = {1, 1, 0}}));
}

CASE(max_qp, .harms_rxe = TOO_MUCH)
{
	struct device d = open_device();
	// The limit on the memory of queues must not come first.
	struct ibv_qp_init_attr init = {.qp_type = IBV_QPT_RC, .cap = {200, 200, 1, 1, 0}};
	FILL(maxima(&d).max_qp, 0, (init.send_cq = init.recv_cq = ibv_create_cq(d.context, 400, NULL, NULL, 0)) && ibv_create_qp(d.pd, &init));
}

CASE(largest_queues, .harms_rxe = TOO_MUCH)
{
	struct device d = open_device();
	struct ibv_device_attr most = maxima(&d);
	struct ibv_qp_init_attr init = qp_init(ibv_create_cq(d.context, most.max_cqe, NULL, NULL, 0), IBV_QPT_RC);
	init.cap = (struct ibv_qp_cap){most.max_qp_wr, most.max_qp_wr, most.max_sge, most.max_sge, 0};
	MUST(init.send_cq && ibv_create_qp(d.pd, &init));
	MUST(ibv_create_srq(d.pd, &(struct ibv_srq_init_attr){.attr = {most.max_srq_wr, most.max_srq_sge, 0}}));
}

// The library maps a ring first, and then the provider does. Either may find no room.
CASE(limit_on_address_space_is_named, .harms_rxe = "only roced names the limit")
{
	enum { MIB = 1 << 20, DEPTH_OF_64_MIB = (1 << 20) - 1 };
	struct device d = open_device();
	for (size_t room = 32; room <= 96; room += 64) {
		size_t pages;
		FILE *statm = fopen("/proc/self/statm", "r");
		MUST(statm && fscanf(statm, "%zu", &pages) == 1);
		MUST(setrlimit(RLIMIT_AS, &(struct rlimit){pages * PAGE + room * MIB, RLIM_INFINITY}) == 0);
		char said[200] = "";
		int saved = dup(STDERR_FILENO), file = memfd_create("stderr", 0);
		dup2(file, STDERR_FILENO);
		int error = REFUSAL_OF(ibv_create_cq(d.context, DEPTH_OF_64_MIB, NULL, NULL, 0));
		dup2(saved, STDERR_FILENO);
		EQUAL(error, ENOMEM);
		MUST(pread(file, said, sizeof(said) - 1, 0) > 0 && strstr(said, "ulimit -v"));
	}
}
