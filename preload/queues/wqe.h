// What the entries of send and receive queues have in common.
#pragma once

#include <infiniband/verbs.h>
#include <rdma/rdma_user_rxe.h>

// Gives an entry its SGEs, for which the caller has checked the room.
static inline void entry_set_list(struct rxe_dma_info *dma, const struct ibv_sge *list, size_t count)
{
	uint64_t length = 0;
	for (size_t i = 0; i < count; i++) {
		dma->sge[i] = (struct rxe_sge){list[i].addr, list[i].length, list[i].lkey};
		length += list[i].length;
	}
	// A sum that does not fit must stay too long for a message, and not wrap around.
	dma->length = length < UINT32_MAX ? length : UINT32_MAX;
	dma->num_sge = count;
}
