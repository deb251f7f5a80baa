#pragma once

#include <rdma/rdma_user_cm.h>

#include "daemon/connection.h"

// An ID's addresses, GIDs and path, and its QP attributes for INIT, RTR and RTS.
enum { LOOKAHEAD_STEPS = 6 };

// Answers about one ID, fetched before librdmacm asks. The connection's lock guards them.
struct lookahead {
	uint32_t id;
	uint64_t expiry_ns;
	struct answer {
		size_t len;					    // 0 if it is not known
		char data[sizeof(struct rdma_ucm_query_addr_resp)]; // the longest
	} answers[LOOKAHEAD_STEPS];
};

// Is connection_exchange_locked for an rdma_cm channel, with fewer round trips.
int lookahead_exchange(struct lookahead *ahead, struct connection *c, struct exchange *x);
