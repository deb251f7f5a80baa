#pragma once

#include "daemon/protocol.h"

// Returns what the poll of a traced completion leaves in its entry: see WC_TRACED.
struct stamp trace_poll(void);
