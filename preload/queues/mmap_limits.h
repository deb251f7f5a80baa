#pragma once

#include "queues/objects.h"

// Tells the user if a command destroys an object because the provider could not map its ring.
// Call it with the errno that the command's writer had.
void mmap_limits_explain(struct objects *objects, const struct command *cmd, int writers_errno);
