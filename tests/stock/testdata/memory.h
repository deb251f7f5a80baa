// What the checks of registered memory share: a pair of QPs, of which p.a plays the peer, with a buffer of its own.
#pragma once

#include "check.h"

#include <stdint.h>
#include <sys/shm.h>
#include <sys/syscall.h>

enum { SIZE = 16 * PAGE, RW = PROT_READ | PROT_WRITE, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS, SHORT = 32 };

static struct device d;
static struct pair p;
static char *mine;
static struct ibv_mr *my_mr;

static inline struct ibv_mr *must_register(void *start, size_t length, int access)
{
	struct ibv_mr *mr = ibv_reg_mr(d.pd, start, length, access);
	MUST(mr);
	return mr;
}

static inline void start(void)
{
	d = open_device();
	p = new_pair(&d, d.cq);
	mine = mmap(NULL, SIZE, RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	my_mr = must_register(mine, SIZE, ALL_ACCESS);
}

static inline bool all_are(const char *bytes, char value, size_t length)
{
	return bytes[0] == value && memcmp(bytes, bytes + 1, length - 1) == 0;
}

static inline char *map_at(void *place, size_t length, int flags)
{
	MUST(mmap(place, length, RW, PRIVATE | flags, -1, 0) == place);
	return place;
}

static inline char *page_of(const void *byte)
{
	return (char *)((uintptr_t)byte / PAGE * PAGE);
}

static inline void peer_reads(uint32_t key, char *from, size_t length)
{
	MUST(transfer(p.a, IBV_WR_RDMA_READ, mine, my_mr->lkey, from, key, length) == IBV_WC_SUCCESS);
}

static inline void peer_writes(uint32_t key, char *to, char value, size_t length)
{
	MUST(transfer(p.a, IBV_WR_RDMA_WRITE, memset(mine, value, length), my_mr->lkey, to, key, length) == IBV_WC_SUCCESS);
}

static inline void post_receive_into(uint32_t key, char *to, size_t length)
{
	struct ibv_recv_wr wr = {.sg_list = &(struct ibv_sge){(uintptr_t)to, length, key}, .num_sge = 1}, *bad;
	MUST(ibv_post_recv(p.b, &wr, &bad) == 0);
}

static inline void peer_sends(uint32_t key, char *to, char value, size_t length)
{
	post_receive_into(key, to, length);
	MUST(transfer(p.a, IBV_WR_SEND, memset(mine, value, length), my_mr->lkey, NULL, 0, length) == IBV_WC_SUCCESS);
	next_success(d.cq, 0);
}

static inline void post_addition(struct ibv_qp *qp, uint32_t key, void *word)
{
	struct ibv_send_wr wr = {
		.sg_list = &(struct ibv_sge){(uintptr_t)mine, 8, my_mr->lkey}, .num_sge = 1, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
		.send_flags = IBV_SEND_SIGNALED, .wr.atomic = {(uintptr_t)word, 1, 0, key}}, *bad;
	MUST(ibv_post_send(qp, &wr, &bad) == 0);
}

static inline char *shared_pages(void) { return mmap(NULL, SIZE, RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0); }

static inline char *attach(void *place, int flags)
{
	int id = shmget(IPC_PRIVATE, SIZE, 0600);
	char *pages = shmat(id, place, flags);
	MUST(pages != (void *)-1 && shmctl(id, IPC_RMID, NULL) == 0);
	return pages;
}

static inline char *segment(void) { return attach(NULL, 0); }
