// What the small programs share. Each is a function that main runs by name, with a device open.
//
// A comment "error KIND" or "warning KIND" marks the line of a finding, and may end with a pattern that its
// message must match. "place" marks a line that some finding must also name.
// "peer KIND" stands for an error at the responder, whose line is in rig.c, and "maybe KIND" for a true finding
// that depends on timing. A program with no mark is correct.
#pragma once

#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
__attribute__((noreturn)) void fail(const char *file, int line, const char *what);

#define PROGRAM(name)                                                                                                  \
	static void name(void);                                                                                        \
	__attribute__((constructor)) static void add_##name(void)                                                      \
	{                                                                                                              \
		add_program(#name, name);                                                                              \
	}                                                                                                              \
	static void name(void)
void add_program(const char *name, void (*run)(void));

enum {
	PAGE = 4096,
	GID_INDEX = 1,
	QKEY = 0x1234,
	LOCAL = IBV_ACCESS_LOCAL_WRITE,
	ALL = LOCAL | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
	TO_INIT = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
	TO_RTR = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
	TO_RTS = IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
};

// Two RC QPs in RESET, each with a CQ, a region of four pages, and the attributes that would connect it to the other.
extern struct end {
	struct ibv_qp *qp;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	struct ibv_qp_attr attr;
} a, b;
extern struct ibv_context *context;
extern struct ibv_pd *pd;
extern char **arguments; // after the program's name

struct ibv_qp_init_attr *qp_init(struct ibv_cq *cq, enum ibv_qp_type type);
// Gives both ends new QPs.
void use_type(enum ibv_qp_type type);
// Brings a QP from RESET to a state.
void raise_to(struct end *end, enum ibv_qp_state state);
void connect_both(void);
void *pages(size_t length);
enum ibv_wc_status outcome(struct ibv_cq *cq);
void await_event(enum ibv_event_type type);

// These return a request that stays valid for a while. It is signalled, and its wr_id is 7.
struct ibv_send_wr *send_of(struct ibv_mr *local, uint32_t length);
struct ibv_send_wr *rdma_of(enum ibv_wr_opcode opcode, struct ibv_mr *local, struct ibv_mr *remote, uint32_t length);
struct ibv_send_wr *datagram_of(uint32_t length, uint32_t qkey);
struct ibv_recv_wr *receive_of(struct ibv_mr *local, uint32_t length);

// Macros, so that the post is on the program's own line.
#define TRY_SEND(qp, wr) ibv_post_send(qp, wr, &(struct ibv_send_wr *){NULL})
#define SEND(qp, wr) MUST(TRY_SEND(qp, wr) == 0)
#define TRY_RECEIVE(qp, wr) ibv_post_recv(qp, wr, &(struct ibv_recv_wr *){NULL})
#define RECEIVE(qp, wr) MUST(TRY_RECEIVE(qp, wr) == 0)
#define WRITE(local, remote, length) rdma_of(IBV_WR_RDMA_WRITE, local, remote, length)
#define READ(local, remote, length) rdma_of(IBV_WR_RDMA_READ, local, remote, length)
#define SUCCEEDS(end) MUST(outcome((end).cq) == IBV_WC_SUCCESS)
#define FAILS(end, status) MUST(outcome((end).cq) == IBV_WC_##status)
