#pragma once

#include <infiniband/verbs.h>

#include "device/context.h"

enum event_kind { EVENTS_ASYNC, EVENTS_COMPLETION };

// Makes a file of the descriptor that came with a reply, and puts its number in the reply's data.
int events_install(struct context *context, struct exchange *x, enum event_kind kind);
// Puts a completion channel's handle in the place of its descriptor.
int events_name_channel(const struct context *context, int32_t *field);
// Returns the bits to add to the arming of a CQ, if its event can be quiet.
uint32_t events_quiet_arming(const struct ibv_cq *ibcq, struct cq *cq);
