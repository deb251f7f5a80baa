// The IDs of a channel that has lost its daemon. Each gets one RDMA_CM_EVENT_DEVICE_REMOVAL, and can be destroyed.

#include "device/cm_ids.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

enum { EVENT_CONNECT_REQUEST = 4, EVENT_DEVICE_REMOVAL = 11 };

// The counts may be too low, but never too high: librdmacm waits until that many events are acknowledged.
struct cm_id {
	uint32_t handle;
	uint32_t events;
	uint64_t uid; // 0 until a request is accepted
	bool orphaned;
	struct cm_id *next, **link; // among the untold
};

static int compare(const void *left, const void *right)
{
	uint32_t a = ((const struct cm_id *)left)->handle;
	uint32_t b = ((const struct cm_id *)right)->handle;
	return (a > b) - (a < b);
}

static struct cm_id *find(const struct cm_ids *ids, uint32_t handle)
{
	struct cm_id **node = tfind(&(struct cm_id){.handle = handle}, &ids->tree, compare);
	return node ? *node : NULL;
}

static void unlink_id(struct cm_id *id)
{
	*id->link = id->next;
	if (id->next)
		id->next->link = id->link;
	id->next = NULL;
	id->link = &id->next;
}

uint64_t cm_ids_take(struct cm_ids *ids, uint32_t handle)
{
	struct cm_id *id = find(ids, handle);
	if (!id)
		return 0;
	uint64_t uid = id->uid;
	tdelete(id, &ids->tree, compare);
	unlink_id(id);
	free(id);
	return uid;
}

// Without memory, the ID only gets EIO when its daemon goes.
void cm_ids_add(struct cm_ids *ids, uint32_t handle, uint64_t uid)
{
	cm_ids_take(ids, handle);
	struct cm_id *id = malloc(sizeof(*id));
	if (!id)
		return;
	*id = (struct cm_id){.handle = handle, .uid = uid, .next = ids->untold, .link = &ids->untold};
	if (!tsearch(id, &ids->tree, compare)) {
		free(id);
		return;
	}
	if (id->next)
		id->next->link = &id->next;
	ids->untold = id;
}

void cm_ids_record(struct cm_ids *ids, uint32_t command, const void *request, const struct exchange *x)
{
	const struct rdma_ucm_event_resp *event = (const void *)x->data;
	const struct rdma_ucm_accept *accept = request;
	struct cm_id *id;
	switch (command) {
	case RDMA_USER_CM_CMD_CREATE_ID:
		cm_ids_add(ids, ((const struct rdma_ucm_create_id_resp *)x->data)->id, ((const struct rdma_ucm_create_id *)request)->uid);
		break;
	case RDMA_USER_CM_CMD_ACCEPT:
		id = find(ids, accept->id);
		if (id && id->uid == 0)
			id->uid = accept->uid;
		break;
	case RDMA_USER_CM_CMD_GET_EVENT:
		id = find(ids, event->id);
		if (event->event == EVENT_CONNECT_REQUEST)
			cm_ids_add(ids, event->id, 0);
		else if (id && id->uid == event->uid)
			id->events++;
		if (id && event->event == EVENT_DEVICE_REMOVAL)
			unlink_id(id);
		break;
	default:
		break;
	}
}

static void orphan(const void *node, VISIT visit, __attribute__((unused)) int depth)
{
	if (visit == postorder || visit == leaf)
		(*(struct cm_id *const *)node)->orphaned = true;
}

void cm_ids_orphan(struct cm_ids *ids)
{
	if (!ids->orphaned)
		twalk(ids->tree, orphan);
	ids->orphaned = true;
}

void cm_ids_adopt(struct cm_ids *ids)
{
	while (ids->untold)
		unlink_id(ids->untold);
	ids->orphaned = false;
}

static bool tell_removal(struct cm_ids *ids, struct exchange *x)
{
	while (ids->orphaned && ids->untold) {
		struct cm_id *id = ids->untold;
		unlink_id(id);
		if (id->uid == 0)
			continue;
		id->events++;
		x->data_len = sizeof(struct rdma_ucm_event_resp);
		memcpy(x->data, &(struct rdma_ucm_event_resp){.uid = id->uid, .id = id->handle, .event = EVENT_DEVICE_REMOVAL}, x->data_len);
		return true;
	}
	return false;
}

bool cm_ids_answer(struct cm_ids *ids, uint32_t command, const void *request, struct exchange *x)
{
	if (command == RDMA_USER_CM_CMD_GET_EVENT)
		return tell_removal(ids, x);
	const struct cm_id *id = command == RDMA_USER_CM_CMD_DESTROY_ID ? find(ids, ((const struct rdma_ucm_destroy_id *)request)->id) : NULL;
	if (!id || !id->orphaned)
		return false;
	x->data_len = sizeof(id->events);
	memcpy(x->data, &id->events, x->data_len);
	cm_ids_take(ids, id->handle);
	return true;
}

void cm_ids_release(struct cm_ids *ids)
{
	tdestroy(ids->tree, free);
}
