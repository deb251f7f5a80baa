// An interval tree, kept in balance as a treap whose priorities are hashes of the members' addresses.

#include "util/intervals.h"

#include <stdbool.h>
#include <sys/param.h>

// NOLINTBEGIN(misc-no-recursion): as deep as the tree

static bool precedes(const struct interval *a, const struct interval *b)
{
	return a->start != b->start ? a->start < b->start : (uintptr_t)a < (uintptr_t)b;
}

static uint64_t priority(const struct interval *node)
{
	const uint64_t golden_ratio = 0x9e3779b97f4a7c15;
	uint64_t mixed = (uintptr_t)node * golden_ratio;
	return (mixed ^ mixed >> 32) * golden_ratio;
}

static struct interval *summarized(struct interval *node)
{
	uint64_t below = MAX(node->left ? node->left->last_end : 0, node->right ? node->right->last_end : 0);
	node->last_end = MAX(node->end, below);
	return node;
}

// Every member of low precedes every member of high.
static struct interval *join(struct interval *low, struct interval *high)
{
	if (!low || !high)
		return low ? low : high;
	if (priority(low) > priority(high)) {
		low->right = join(low->right, high);
		return summarized(low);
	}
	high->left = join(low, high->left);
	return summarized(high);
}

// Divides a tree into the members before and after a place. The place itself is left out.
static void split(struct interval *tree, const struct interval *place, struct interval **low, struct interval **high)
{
	if (!tree || tree == place) {
		*low = tree ? tree->left : NULL;
		*high = tree ? tree->right : NULL;
	} else if (precedes(tree, place)) {
		split(tree->right, place, &tree->right, high);
		*low = summarized(tree);
	} else {
		split(tree->left, place, low, &tree->left);
		*high = summarized(tree);
	}
}

void interval_add(struct interval **set, struct interval *interval, uint64_t start, uint64_t end)
{
	struct interval *low;
	struct interval *high;
	*interval = (struct interval){.start = start, .end = end, .last_end = end};
	split(*set, interval, &low, &high);
	*set = join(join(low, interval), high);
}

void interval_remove(struct interval **set, struct interval *interval)
{
	struct interval *low;
	struct interval *high;
	split(*set, interval, &low, &high);
	*set = join(low, high);
}

struct interval *interval_find(struct interval *set, uint64_t start, uint64_t end, const struct interval *after)
{
	for (struct interval *node = set; node && node->last_end > start; node = node->right) {
		if (after && !precedes(after, node))
			continue;
		struct interval *found = interval_find(node->left, start, end, after);
		if (found || node->start >= end)
			return found;
		if (node->end > start)
			return node;
	}
	return NULL;
}

// NOLINTEND(misc-no-recursion)
