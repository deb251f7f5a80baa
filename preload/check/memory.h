#pragma once

#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_rxe.h>
#include <stdbool.h>
#include <stdint.h>

#include "heap/heap.h"
#include "util/intervals.h"

// Begins to follow what the program does with its memory. The process must have a checker.
void check_memory_start(void);
void check_memory_add(const void *context, uint32_t handle, uint32_t key, const struct ib_uverbs_reg_mr *region);
// Forgets a context's regions whose handles are from first up to end, and returns the last one's record, or zeros.
struct followed_region {
	struct interval range, handle;
	uint64_t start, length, iova;
	const void *context;
	uint32_t key, access;
} check_memory_remove(const void *context, uint64_t first, uint64_t end);
// Serves heap_observer.given_back.
bool check_memory_given_back(const void *address, size_t length, enum giving_back how);

enum memory_state { MEMORY_SOUND, MEMORY_LOST, MEMORY_POISONED };
// Says whether the program has given back the memory of an SGE, or AddressSanitizer holds it as freed.
// located is where it lies, or NULL if that is unknown.
enum memory_state check_memory_state(const void *context, const struct rxe_sge *sge, const void *located);
