// What happens to a context whose daemon has gone.
//
// A program that spins on ibv_poll_cq makes no call in which it could be told, and would spin for
// ever. So each context has a thread that sleeps until the connection ends, and from then on does
// the one thing that a failed device must: it completes all work with a flush error.

#include <poll.h>
#include <rdma/rdma_user_rxe.h>
#include <search.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "preload.h"

enum {
	WC_FLUSH_ERROR = 5,
	WC_RECV = 128,
	// Posting a receive tells nobody, so the rings are looked at this often.
	FLUSH_INTERVAL_MS = 100,
};

enum object_kind { OBJECT_CQ, OBJECT_QP };

// The nodes of connection.objects, a tsearch tree.
struct object {
	enum object_kind kind;
	uint32_t handle;
	struct mminfo ring; // a CQ's own, or a QP's send queue
	struct mminfo recv_ring;
	uint32_t qpn, send_cq, recv_cq;
};

struct flush {
	struct connection *connection;
	char *file; // the whole ring file
	size_t size;
};

static _Atomic unsigned threads;
static _Atomic pid_t threads_of;

static int compare(const void *left, const void *right)
{
	const struct object *a = left;
	const struct object *b = right;
	if (a->kind != b->kind)
		return a->kind < b->kind ? -1 : 1;
	return (a->handle > b->handle) - (a->handle < b->handle);
}

static struct object *find(struct connection *c, enum object_kind kind, uint32_t handle)
{
	struct object key = {.kind = kind, .handle = handle};
	struct object **node = tfind(&key, &c->objects, compare);
	return node ? *node : NULL;
}

static void forget(struct connection *c, enum object_kind kind, uint32_t handle)
{
	struct object *object = find(c, kind, handle);
	if (object)
		tdelete(object, &c->objects, compare);
	free(object);
}

// Without memory an object goes unrecorded, and works as long as the daemon does.
static void remember(struct connection *c, struct object object)
{
	forget(c, object.kind, object.handle);
	struct object *copy = malloc(sizeof(*copy));
	if (!copy)
		return;
	*copy = object;
	if (!tsearch(copy, &c->objects, compare))
		free(copy);
}

static void remember_cq(struct connection *c, uint32_t handle, const void *ring)
{
	remember(c, (struct object){.kind = OBJECT_CQ, .handle = handle, .ring = *(const struct mminfo *)ring});
}

static void remember_qp(struct connection *c, const struct ib_uverbs_create_qp_resp *qp,
			const struct rxe_create_qp_resp *rings, uint32_t send_cq, uint32_t recv_cq)
{
	remember(c, (struct object){OBJECT_QP, qp->qp_handle, rings->sq_mi, rings->rq_mi, qp->qpn, send_cq, recv_cq});
}

void orphan_record(struct connection *c, uint32_t command, const void *request, const void *response,
		   const void *driver_response)
{
	const struct ib_uverbs_create_cq_resp *cq = response;
	const struct ib_uverbs_create_qp_resp *qp = response;
	const struct ib_uverbs_create_qp *plain = request;
	const struct ib_uverbs_ex_create_qp *extended = request;
	switch (command) {
	case IB_USER_VERBS_CMD_CREATE_CQ:
		remember_cq(c, cq->cq_handle, cq + 1);
		break;
	case IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_CREATE_CQ:
		remember_cq(c, cq->cq_handle, driver_response);
		break;
	case IB_USER_VERBS_CMD_RESIZE_CQ:
		remember_cq(c, ((const struct ib_uverbs_resize_cq *)request)->cq_handle,
			    (const struct ib_uverbs_resize_cq_resp *)response + 1);
		break;
	case IB_USER_VERBS_CMD_DESTROY_CQ:
		forget(c, OBJECT_CQ, ((const struct ib_uverbs_destroy_cq *)request)->cq_handle);
		break;
	case IB_USER_VERBS_CMD_CREATE_QP:
		remember_qp(c, qp, (const void *)(qp + 1), plain->send_cq_handle, plain->recv_cq_handle);
		break;
	case IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_CREATE_QP:
		remember_qp(c, qp, driver_response, extended->send_cq_handle, extended->recv_cq_handle);
		break;
	case IB_USER_VERBS_CMD_DESTROY_QP:
		forget(c, OBJECT_QP, ((const struct ib_uverbs_destroy_qp *)request)->qp_handle);
		break;
	default:
		break;
	}
}

// Returns NULL unless the ring is there, whole, with room in each slot for an entry.
static struct rxe_queue_buf *ring_at(const struct flush *f, struct mminfo place, size_t entry)
{
	if (place.size < sizeof(struct rxe_queue_buf) || place.offset > f->size || place.size > f->size - place.offset)
		return NULL;
	struct rxe_queue_buf *ring = (void *)(f->file + place.offset);
	if (ring->log2_elem_size > 16 || (size_t)1 << ring->log2_elem_size < entry)
		return NULL;
	return ((size_t)ring->index_mask + 1) << ring->log2_elem_size <= place.size - sizeof(*ring) ? ring : NULL;
}

static uint32_t load_index(const struct rxe_queue_buf *ring, const uint32_t *index)
{
	return __atomic_load_n(index, __ATOMIC_ACQUIRE) & ring->index_mask;
}

// Completes as much of a work queue as its CQ has room for.
static void flush_queue(const struct flush *f, struct mminfo place, uint32_t cq_handle, struct ib_uverbs_wc wc)
{
	const struct object *owner = find(f->connection, OBJECT_CQ, cq_handle);
	struct rxe_queue_buf *cq = owner ? ring_at(f, owner->ring, sizeof(wc)) : NULL;
	struct rxe_queue_buf *wq = ring_at(f, place, sizeof(wc.wr_id));
	while (cq && wq) {
		uint32_t from = load_index(wq, &wq->consumer_index);
		uint32_t to = load_index(cq, &cq->producer_index);
		uint32_t next = (to + 1) & cq->index_mask;
		if (from == load_index(wq, &wq->producer_index) || next == load_index(cq, &cq->consumer_index))
			return;
		// Both kinds of work request begin with their ID.
		memcpy(&wc.wr_id, wq->data + ((size_t)from << wq->log2_elem_size), sizeof(wc.wr_id));
		memcpy(cq->data + ((size_t)to << cq->log2_elem_size), &wc, sizeof(wc));
		__atomic_store_n(&wq->consumer_index, (from + 1) & wq->index_mask, __ATOMIC_RELEASE);
		__atomic_store_n(&cq->producer_index, next, __ATOMIC_RELEASE);
	}
}

static void flush_qp(const void *node, VISIT visit, void *flush)
{
	const struct object *qp = *(const struct object *const *)node;
	if ((visit != postorder && visit != leaf) || qp->kind != OBJECT_QP)
		return;
	struct ib_uverbs_wc wc = {.status = WC_FLUSH_ERROR, .qp_num = qp->qpn, .port_num = 1};
	flush_queue(flush, qp->ring, qp->send_cq, wc);
	wc.opcode = WC_RECV;
	flush_queue(flush, qp->recv_ring, qp->recv_cq, wc);
}

// Flushes until the program closes the context. It is called, and returns, with the lock held.
static void flush_until_closed(struct connection *c)
{
	struct stat st;
	if (REAL(fstat)(c->twin, &st) < 0)
		return;
	struct flush flush = {.connection = c, .size = st.st_size};
	flush.file = mmap(NULL, flush.size, PROT_READ | PROT_WRITE, MAP_SHARED, c->twin, 0);
	if (flush.file == MAP_FAILED)
		return;
	while (c->socket >= 0) {
		twalk_r(c->objects, flush_qp, &flush);
		pthread_mutex_unlock(&c->lock);
		poll(NULL, 0, FLUSH_INTERVAL_MS);
		pthread_mutex_lock(&c->lock);
	}
	munmap(flush.file, flush.size);
}

static void *watch(void *connection)
{
	struct connection *c = connection;
	pthread_mutex_lock(&c->lock);
	struct pollfd socket = {.fd = c->socket, .events = POLLRDHUP};
	pthread_mutex_unlock(&c->lock);
	if (socket.fd < 0 || TEMP_FAILURE_RETRY(poll(&socket, 1, -1)) < 0 || (socket.revents & POLLNVAL))
		return NULL;
	pthread_mutex_lock(&c->lock);
	if (c->socket >= 0) {
		connection_lose(c);
		flush_until_closed(c);
	}
	pthread_mutex_unlock(&c->lock);
	return NULL;
}

int orphan_watch(struct connection *c)
{
	pthread_attr_t attr;
	sigset_t all;
	sigfillset(&all);
	pthread_attr_init(&attr);
	int error = pthread_attr_setsigmask_np(&attr, &all); // the program's signals are for its own threads
	if (error == 0)
		error = pthread_create(&c->watcher, &attr, watch, c);
	pthread_attr_destroy(&attr);
	if (error != 0) {
		notice("cannot start a thread (%s); check the limit on processes", strerrordesc_np(error));
		return -error;
	}
	pthread_setname_np(c->watcher, "roced-watch");
	c->watched = true;
	if (atomic_exchange(&threads_of, c->pid) != c->pid)
		threads = 0; // the count was a parent's
	threads++;
	return 0;
}

void orphan_stop(struct connection *c)
{
	if (!c->watched)
		return;
	threads--;
	pthread_join(c->watcher, NULL);
	tdestroy(c->objects, free);
}

unsigned orphan_threads(void)
{
	return threads;
}
