#pragma once

#include <stddef.h>
#include <stdint.h>

// A member of a set of half-open ranges, which may overlap. The set is a pointer to one of its members, or NULL.
// It allocates nothing, and each operation takes logarithmic time.
struct interval {
	uint64_t start, end; // these must not change while it is in a set
	uint64_t last_end;   // the highest end in its subtree
	struct interval *left, *right;
};

// Returns the structure of which an interval is a field, or NULL for NULL.
#define OWNER_OF(interval, type, field) ((type *)interval_owner(interval, offsetof(type, field)))
static inline void *interval_owner(struct interval *interval, size_t offset)
{
	return interval ? (char *)interval - offset : NULL;
}

void interval_add(struct interval **set, struct interval *interval, uint64_t start, uint64_t end);
void interval_remove(struct interval **set, struct interval *interval);
// Returns the first member that begins before end and ends after start, or NULL. With after, it returns the next such member.
struct interval *interval_find(struct interval *set, uint64_t start, uint64_t end, const struct interval *after);
