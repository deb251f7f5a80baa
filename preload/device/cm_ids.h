#pragma once

#include <rdma/rdma_user_cm.h>

#include "daemon/connection.h"

// What the library knows of a channel's IDs, to answer for them once their daemon has gone.
// The connection's lock guards it.
struct cm_ids {
	void *tree;
	struct cm_id *untold; // those that have had no DEVICE_REMOVAL
	bool orphaned;
};

// Follows a command that succeeded. request is what follows its header.
void cm_ids_record(struct cm_ids *ids, uint32_t command, const void *request, const struct exchange *x);
// Forgets an ID, and returns its uid or 0.
uint64_t cm_ids_take(struct cm_ids *ids, uint32_t handle);
void cm_ids_add(struct cm_ids *ids, uint32_t handle, uint64_t uid);
// The daemon of all the IDs has gone.
void cm_ids_orphan(struct cm_ids *ids);
// The channel has a new daemon. The old IDs can still be destroyed, but get no more events.
void cm_ids_adopt(struct cm_ids *ids);
// Answers a command as the kernel does after a device's removal, if it is the library's to answer.
bool cm_ids_answer(struct cm_ids *ids, uint32_t command, const void *request, struct exchange *x);
void cm_ids_release(struct cm_ids *ids);
