#pragma once

#include "connection.h"

// Serves the ioctl of ibv_advise_mr, and fails any other with ENOTTY.
int prefetch_ioctl(struct connection *c, const void *request);
