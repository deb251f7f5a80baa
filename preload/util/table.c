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
static void each_at(struct table *table, int depth, table_visitor *visit, void *argument) // NOLINT(misc-no-recursion): four levels
{
	for (int i = 0; i < TABLE_WIDTH; i++) {
		void *entry = table->entries[i];
		if (entry && depth > 0)
			each_at(entry, depth - 1, visit, argument);
		else if (entry)
			visit(entry, argument);
	}
}

void table_each(struct table *table, table_visitor *visit, void *argument)
{
	each_at(table, TABLE_TOP_SHIFT / TABLE_BITS, visit, argument);
}

static void free_entry(void *entry, __attribute__((unused)) void *argument)
{
	free(entry);
}

void table_release(struct table *table, bool with_values)
{
	for (int depth = TABLE_TOP_SHIFT / TABLE_BITS - !with_values; depth >= 0; depth--)
		each_at(table, depth, free_entry, NULL);
}
