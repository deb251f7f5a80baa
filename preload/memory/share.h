#pragma once

#include "daemon/connection.h"

// A context's regions, by handle. Its connection's lock guards them.
struct shares {
	void *tree;
};

// Runs the REG_MR in x, with the region's whole pages shared if they can be.
int share_register(struct shares *shares, struct connection *c, struct exchange *x, const struct ib_uverbs_reg_mr *cmd);
// The call may fail, so the region counts as covering both ranges from now on.
void share_reregistering(struct shares *shares, const struct ib_uverbs_rereg_mr *cmd);
void share_deregistered(struct shares *shares, uint32_t handle);
void share_release(struct shares *shares);
