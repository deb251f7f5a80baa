#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { TABLE_BITS = 8, TABLE_WIDTH = 1 << TABLE_BITS, TABLE_TOP_SHIFT = 32 - TABLE_BITS };

// A map from handles to pointers, with a level for each byte of the handle. It has one writer at
// a time. Readers take no lock, since no level is freed before the table.
struct table {
	void *_Atomic entries[TABLE_WIDTH];
};

// Returns NULL for a handle that has no value.
static inline void *table_get(struct table *table, uint32_t handle)
{
	void *entry = table;
	for (int shift = TABLE_TOP_SHIFT; entry && shift >= 0; shift -= TABLE_BITS)
		entry = atomic_load_explicit(&((struct table *)entry)->entries[(handle >> shift) % TABLE_WIDTH], memory_order_acquire);
	return entry;
}

// Reports false if there is no memory.
bool table_set(struct table *table, uint32_t handle, void *value);
// Removes a handle's value, and returns it.
void *table_take(struct table *table, uint32_t handle);
typedef void table_visitor(void *value, void *argument);
void table_each(struct table *table, table_visitor *visit, void *argument);
void table_release(struct table *table, bool with_values);
