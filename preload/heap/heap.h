// What libroced-heap.so tells the preload library.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "check/protocol.h"

struct heap_observer {
	// Reports whether the range holds registered memory. It leaves errno alone, as does the next.
	bool (*given_back)(const void *start, size_t length, enum giving_back how);
	void (*allocated)(const void *start, size_t length);
};

#define HEAP_OBSERVE "roced_heap_observe"
void roced_heap_observe(const struct heap_observer *observer);
