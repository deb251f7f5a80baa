// A map from the daemon's handles to the library's records.

#include "util/table.h"

#include <stdlib.h>

bool table_set(struct table *table, uint32_t handle, void *value)
{
	for (int shift = TABLE_TOP_SHIFT; shift > 0; shift -= TABLE_BITS) {
		void *_Atomic *entry = &table->entries[(handle >> shift) % TABLE_WIDTH];
		if (!*entry)
			*entry = calloc(1, sizeof(*table));
		table = *entry;
		if (!table)
			return false;
	}
	table->entries[handle % TABLE_WIDTH] = value;
	return true;
}

void *table_take(struct table *table, uint32_t handle)
{
	void *value = table_get(table, handle);
	if (value)
		table_set(table, handle, NULL);
	return value;
}

// Visits the entries that lie depth levels below a table.
static void each_at(struct table *table, int depth, void (*visit)(void *entry)) // NOLINT(misc-no-recursion): four levels
{
	for (int i = 0; i < TABLE_WIDTH; i++) {
		void *entry = table->entries[i];
		if (entry && depth > 0)
			each_at(entry, depth - 1, visit);
		else if (entry)
			visit(entry);
	}
}

void table_each(struct table *table, void (*visit)(void *value))
{
	each_at(table, TABLE_TOP_SHIFT / TABLE_BITS, visit);
}

void table_release(struct table *table)
{
	for (int depth = TABLE_TOP_SHIFT / TABLE_BITS - 1; depth >= 0; depth--)
		each_at(table, depth, free);
}
