#pragma once

#include <rdma/rdma_user_cm.h>

#include "connection.h"

enum { LOOKAHEAD_STATES = 3 }; // INIT, RTR and RTS

// The QP attributes of one ID, fetched before librdmacm asks. The connection's lock guards them.
struct lookahead {
	uint32_t id;
	uint64_t expiry_ns;
	bool known[LOOKAHEAD_STATES];
	struct ib_uverbs_qp_attr attributes[LOOKAHEAD_STATES];
};

// Is connection_exchange_locked for an rdma_cm channel, with fewer round trips.
int lookahead_exchange(struct lookahead *ahead, struct connection *c, struct exchange *x);
