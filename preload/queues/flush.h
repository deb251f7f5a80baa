#pragma once

#include "device/context.h"

// The library has found a CQ empty. If the daemon has gone, this flushes the work of that CQ's QPs, and reports true.
bool flush_if_lost(struct context *context, struct cq *cq);
