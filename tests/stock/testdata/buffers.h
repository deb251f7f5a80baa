// Traffic on a region whose memory the program has no address for.
#pragma once

#include "check.h"

enum { FIRST_WORD = 40, BUFFER_WORDS = 4, FILE_BYTES = 4 * PAGE };

// The region has a page from iova on, which begins with FIRST_WORD. check_buffer says what this leaves there.
static inline void use_buffer(struct device *d, struct ibv_mr *mr, uint64_t iova)
{
	struct pair p = connect_pair(d, new_qp(d, d->cq, NULL), new_qp(d, ibv_create_cq(d->context, 8, NULL, NULL, 0), NULL));
	uint64_t *local = (void *)new_pages(PAGE), *buffer = (void *)iova;
	struct ibv_mr *local_mr = ibv_reg_mr(d->pd, local, PAGE, ALL_ACCESS);
	struct ibv_send_wr add = {.sg_list = &(struct ibv_sge){(uintptr_t)local, 8, local_mr->lkey}, .num_sge = 1, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
				  .send_flags = IBV_SEND_SIGNALED, .wr.atomic = {.remote_addr = iova, .compare_add = 2, .rkey = mr->rkey}}, *bad_send;
	MUST(ibv_post_send(p.a, &add, &bad_send) == 0 && next_completion(d->cq).status == IBV_WC_SUCCESS && local[0] == FIRST_WORD);
	MUST(transfer(p.a, IBV_WR_RDMA_WRITE, local, local_mr->lkey, (void *)(iova + 8), mr->rkey, 8) == IBV_WC_SUCCESS);
	MUST(transfer(p.a, IBV_WR_RDMA_READ, local, local_mr->lkey, buffer, mr->rkey, PAGE) == IBV_WC_SUCCESS && local[0] == FIRST_WORD + 2);

	struct ibv_recv_wr receive = {.sg_list = &(struct ibv_sge){iova + 16, 16, mr->lkey}, .num_sge = 1}, *bad_receive;
	MUST(ibv_post_recv(p.b, &receive, &bad_receive) == 0);
	MUST(transfer(p.a, IBV_WR_SEND, buffer, mr->lkey, NULL, 0, 16) == IBV_WC_SUCCESS && next_success(p.b->recv_cq, 0).byte_len == 16);
	MUST(transfer(p.a, IBV_WR_RDMA_WRITE, local, local_mr->lkey, (void *)(iova + PAGE - 4), mr->rkey, 8) == IBV_WC_REM_ACCESS_ERR);
}

static inline void check_buffer(const uint64_t *words)
{
	MUST(words[0] == FIRST_WORD + 2 && words[1] == FIRST_WORD && words[2] == words[0] && words[3] == words[1]);
}

// Registers part of a buffer whose pages are those of a file, and closes the buffer at once.
static inline void use_file(struct device *d, int file, int buffer)
{
	enum { OFFSET = PAGE + 64, IOVA = 0x70000040 };
	uint64_t words[BUFFER_WORDS] = {FIRST_WORD};
	MUST(pwrite(file, words, sizeof(words), OFFSET) == sizeof(words));
	struct ibv_mr *mr = ibv_reg_dmabuf_mr(d->pd, OFFSET, PAGE, IOVA, buffer, ALL_ACCESS);
	MUST(mr && close(buffer) == 0);
	use_buffer(d, mr, IOVA);
	MUST(pread(file, words, sizeof(words), OFFSET) == sizeof(words) && ibv_dereg_mr(mr) == 0);
	check_buffer(words);
}
