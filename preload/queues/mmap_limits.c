// Names the limit when the provider cannot map a new ring. It then destroys the object, and says only ENOMEM.

#include "queues/mmap_limits.h"

#include <sys/mman.h>

#include "util/process.h"

static size_t bytes_of(const struct queue *queue)
{
	return queue && queue->ring.shared ? sizeof(*queue->ring.shared) + (queue->ring.mask + 1UL) * ring_slot_bytes(&queue->ring) : 0;
}

// Returns the size of the rings that a command destroys, or 0.
static size_t bytes_destroyed(struct objects *objects, const struct command *cmd)
{
	uint32_t handle = ((const struct ib_uverbs_destroy_qp *)cmd->request)->qp_handle; // the three commands are alike
	const struct cq *cq = cmd->number == IB_USER_VERBS_CMD_DESTROY_CQ ? table_get(&objects->cqs, handle) : NULL;
	const struct qp *qp = cmd->number == IB_USER_VERBS_CMD_DESTROY_QP ? table_get(&objects->qps, handle) : NULL;
	if (cq)
		return bytes_of(&cq->queue);
	if (qp)
		return bytes_of(&qp->send) + bytes_of(&qp->recv);
	return cmd->number == IB_USER_VERBS_CMD_DESTROY_SRQ ? bytes_of(table_get(&objects->srqs, handle)) : 0;
}

// Tries for two mappings, as a QP needs. Their protections differ, so that they stay two.
static bool can_map(size_t bytes)
{
	void *first = mmap(NULL, bytes, PROT_NONE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (first == MAP_FAILED)
		return false;
	void *second = mmap(NULL, 1, PROT_READ, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	munmap(first, bytes);
	return second != MAP_FAILED && munmap(second, 1) == 0;
}

void mmap_limits_explain(struct objects *objects, const struct command *cmd, int writers_errno)
{
	size_t bytes = writers_errno == ENOMEM ? bytes_destroyed(objects, cmd) : 0;
	if (bytes > 0 && !can_map(bytes)) // an errno may be stale
		notice("cannot map a queue of %zu bytes; check ulimit -v and vm.max_map_count", bytes);
}
