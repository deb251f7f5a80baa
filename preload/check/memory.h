#pragma once

#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_rxe.h>
#include <stdbool.h>
#include <stdint.h>

#include "heap/heap.h"

// Begins to follow what the program does with its memory. The process must have a checker.
void check_memory_start(void);
void check_memory_add(const void *context, uint32_t handle, uint32_t key, const struct ib_uverbs_reg_mr *region);
// Forgets a region, and returns its record. Its key is 0 if there was none.
struct followed_region {
	uint64_t start, length, iova;
	const void *context;
	uint32_t handle, key, access;
} check_memory_remove(const void *context, uint32_t handle);
void check_memory_remove_all(const void *context);
// Serves heap_observer.given_back.
bool check_memory_given_back(const void *address, size_t length, enum giving_back how);

enum memory_state { MEMORY_SOUND, MEMORY_LOST, MEMORY_POISONED };
// Says whether the program has given back the memory of an SGE, or AddressSanitizer holds it as freed.
// located is where it lies, or NULL if that is unknown.
enum memory_state check_memory_state(const void *context, const struct rxe_sge *sge, const void *located);
