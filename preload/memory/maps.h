#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct mapping {
	uintptr_t start, end, offset;
	int protection;
	bool shared;
	dev_t dev;
	ino_t ino;
	const char *name; // long ones are cut
};

// Visits the process's mappings in order, for as long as visit returns true. It reports false if they cannot
// be listed. It allocates nothing, so a hook that malloc has called can use it.
bool maps_each(bool (*visit)(const struct mapping *m, void *argument), void *argument);
