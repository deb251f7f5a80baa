#pragma once

#include "daemon/connection.h"

// Runs the REG_MR in x, with the region's whole pages shared if they can be. pages.h must know of them already.
int share_register(struct connection *c, struct exchange *x, const struct ib_uverbs_reg_mr *cmd);
// Makes the pages private again that no region uses any more.
void share_collect(void);
// Follows MADV_DONTNEED, which leaves shared pages as they are, while the program expects zeros.
void share_discard(uintptr_t start, uintptr_t end);
