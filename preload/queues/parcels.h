#pragma once

#include "queues/doorbell.h"

// Some registered memory may no longer be writable, so from now on only the daemon writes to any.
void parcels_refuse(void);
// Reports whether this process can unpack the context's parcels.
bool parcels_welcome(const struct bells *bells);
// Makes the stores that wait, if it can, and reports whether all are made. No completion may be taken until they are.
// A daemon that has gone leaves its own share too.
bool parcels_unpack(const struct bells *bells, bool daemon_gone);
