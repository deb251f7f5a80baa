#pragma once

#include <pthread.h>

#include "daemon/command.h"
#include "daemon/connection.h"
#include "queues/rings.h"
#include "util/process.h"
#include "util/table.h"
#include "wait/epoll.h"
#include "wait/wait.h"

// What a queue has of its parent domain: see allocators.h.
struct queue_buffer {
	struct parent_domain *domain; // NULL if it has none
	void *memory;
	enum queue_kind kind;
};

// A ring, and the lock for the program's end of it. The lock sleeps after a short spin, since its
// holder may have lost its core to a worker. It is taken before the connection's lock, never after.
struct queue {
	pthread_mutex_t lock;
	struct ring ring; // a resize replaces it, under both locks
	// The ring's shared part, for a look without the lock. It is NULL during a resize, and until the ring is open.
	struct rxe_queue_buf *_Atomic settled;
	uint32_t max_sge;
	const void *verbs_object; // the ibv_cq, ibv_srq or, for a send queue, ibv_qp
	struct track *track; // of a work queue that is being checked
	struct queue_buffer buffer;
	struct cq *xrc_cq; // NULL unless it is an XRC SRQ
	uint32_t xrc_number;
};

struct cq {
	struct queue queue;
	// Held from ibv_start_poll to ibv_end_poll, for the next two. The queue's lock is free meanwhile, since the program may call other verbs.
	pthread_mutex_t polling;
	struct ib_uverbs_wc current;
	struct stamp current_stamp;
	struct empty_mark empty;
	struct quiet_cq quiet;
};

struct qp {
	struct queue send;
	struct queue recv; // has no ring if the QP uses an SRQ
	struct cq *send_cq, *recv_cq;
	struct queue *srq;
	uint32_t handle, number, max_inline;
	uint32_t missing_opcodes; // a bit for each that the NIC lacks, if the device stands in for one
	_Atomic uint8_t state; // as the last ibv_modify_qp left it
	uint32_t since_fence;  // the requests from the last fenced one on, while that is in the queue; else 0. Under send.lock

	// The sends that are written and not yet published, under send.lock.
	uint32_t cursor;	   // the slot after them
	struct rxe_send_wqe *last; // NULL if there is none
	int error;		   // the first fault among them
};

// The library's records of a context's objects, by handle. They change under the connection's lock.
// A record lives as long as its object, so a call that is given the object may use the record.
// A CQ's stays for the next CQ with that handle, with no ring meanwhile, so that any thread can go through them all.
struct objects {
	struct ring_file file;
	struct table cqs, qps; // an XRC receive QP has no record
	struct table srqs; // to struct queue
	struct table ahs;  // to the number by which a send names the AH
	struct table parent_domains;
};

// Returns the size of the entries of a CQ or an SRQ, or of both queues of a QP.
static inline size_t queue_bytes(const struct queue *queue, enum queue_kind kind)
{
	return ring_bytes(&queue->ring) + (kind == QUEUE_QP ? ring_bytes(&((const struct qp *)queue)->recv.ring) : 0);
}

// Returns the queue with which a record begins, or NULL.
struct queue *objects_queue(struct objects *objects, enum queue_kind kind, uint32_t handle);
// If a command replaces a ring, or destroys a CQ's, this locks its queue and returns it. objects_end_resize must follow.
struct queue *objects_begin_resize(struct objects *objects, const struct command *cmd);
void objects_end_resize(struct queue *queue);
// Records what a command that succeeded did. If a new object cannot be recorded, the caller has to destroy it.
int objects_record(struct objects *objects, const struct command *cmd, void *response);
// Runs the DESTROY_QP in x. While that waits, a new QP can get the same handle.
int objects_destroy_qp(struct objects *objects, struct connection *c, uint32_t handle, struct exchange *x);
void objects_release(struct objects *objects);
