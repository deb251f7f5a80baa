// Follows each work request from its post until the program polls its completion, as a NIC's library does.

#include "check/work.h"

#include <string.h>
#include <sys/param.h>

#include "check/link.h"
#include "check/memory.h"
#include "check/refusals.h"
#include "check/sites.h"
#include "check/tracks.h"
#include "check/valgrind.h"
#include "queues/faults.h"

enum {
	// A process hashes this much in full. After that, most long buffers are hashed only at their two ends.
	FULL_HASH_BYTES = 128 << 20,
	FULL_HASH_EVERY = 32,
	SAMPLE_BYTES = 256,
	// The requests that get no hash after a change that the checker has excused.
	EXCUSED_REQUESTS = 4096,
};

_Atomic bool check_tracking;

static const void *locate(const struct context *context, const struct rxe_sge *sge)
{
	return region_locate(&context->regions, sge->lkey, sge->addr, sge->length);
}

// The library cannot locate what is in an on-demand region, whose IOVA is as a rule its address.
static const void *probable_address(const struct context *context, const struct rxe_sge *sge)
{
	const void *located = locate(context, sge);
	return located ? located : (const void *)sge->addr;
}

// Reports whether the first bytes of a request's memory are still the program's, and tells the checker if not.
static bool judge_memory(const struct context *context, uint32_t number, const struct posted *posted, uint64_t bytes)
{
	for (unsigned i = 0; i < posted->sges && bytes > 0; i++) {
		struct rxe_sge sge = posted->list[i];
		sge.length = MIN(sge.length, bytes);
		bytes -= sge.length;
		enum memory_state state = sge.length ? check_memory_state(context, &sge, probable_address(context, &sge)) : MEMORY_SOUND;
		if (state != MEMORY_SOUND) {
			check_ask((struct check_message){.kind = CHECK_STALE, .site = posted->site, .context = context, .qpn = number,
							 .stale = {.id = posted->id, .sge = sge, .poisoned = state == MEMORY_POISONED}});
			return false;
		}
	}
	return true;
}

// Data has arrived for a receive, a READ or an atomic.
static void take_data(const struct context *context, uint32_t number, const struct posted *posted, uint64_t bytes)
{
	if (!posted->stale)
		judge_memory(context, number, posted, bytes);
	for (unsigned i = 0; i < posted->sges && bytes > 0; i++) {
		uint64_t length = MIN(posted->list[i].length, bytes);
		valgrind_define(probable_address(context, &posted->list[i]), length);
		bytes -= length;
	}
}

// Each step is one-to-one, so a change within one word always shows.
__attribute__((no_sanitize("address", "thread"))) static uint64_t hash_bytes(uint64_t hash, const unsigned char *bytes, size_t length)
{
	typedef uint64_t unaligned __attribute__((aligned(1), may_alias));
	const uint64_t odd = 0x9e3779b97f4a7c15;
	uint64_t lanes[4] = {hash};
	for (; length >= sizeof(lanes); length -= sizeof(lanes), bytes += sizeof(lanes)) {
#pragma GCC unroll 4
		for (size_t i = 0; i < COUNT(lanes); i++)
			lanes[i] = ((lanes[i] << 29 | lanes[i] >> 35) ^ ((const unaligned *)bytes)[i]) * odd;
	}
	hash = 0;
	for (size_t i = 0; i < COUNT(lanes); i++)
		hash = (hash ^ lanes[i]) * odd;
	for (size_t i = 0; i < length; i++)
		hash = (hash ^ bytes[i]) * odd;
	return hash;
}

// Reports false if part of the payload cannot be read, as after its region is deregistered.
static bool hash_payload(const struct context *context, const struct posted *posted, uint64_t *hash)
{
	*hash = 0;
	for (unsigned i = 0; i < posted->sges; i++) {
		size_t length = posted->list[i].length;
		const unsigned char *bytes = locate(context, &posted->list[i]);
		if (length == 0)
			continue;
		if (!bytes)
			return false;
		if (posted->sampled && length / 2 > SAMPLE_BYTES)
			*hash = hash_bytes(hash_bytes(*hash, bytes, SAMPLE_BYTES), bytes + length - SAMPLE_BYTES, SAMPLE_BYTES);
		else
			*hash = hash_bytes(*hash, bytes, length);
	}
	valgrind_define(hash, sizeof(*hash));
	return true;
}

static void hash_request(const struct context *context, struct track *track, struct posted *posted, uint32_t length)
{
	static _Atomic uint64_t hashed_in_full;
	if (track->unhashed > 0) {
		track->unhashed--;
		return;
	}
	if (hashed_in_full < FULL_HASH_BYTES)
		hashed_in_full += length;
	else
		posted->sampled = track->ring.tail % FULL_HASH_EVERY != 0;
	posted->hashed = hash_payload(context, posted, &posted->hash);
}

static void note_target(struct track *track, struct posted *posted, const struct rxe_send_wr *wr)
{
	uint64_t target = wr->opcode == IBV_WR_RDMA_WRITE ? wr->wr.rdma.remote_addr : 0;
	posted->repeated = target != 0 && target == track->target && track->ring.tail - track->ring.head > 1;
	if (posted->repeated)
		track_at(track, track->ring.tail - 2)->repeated = true;
	track->target = target;
}

static bool overlap(const struct posted *a, const struct posted *b)
{
	for (const struct rxe_sge *x = a->list; x < a->list + a->sges; x++)
		for (const struct rxe_sge *y = b->list; y < b->list + b->sges; y++)
			if (x->addr < y->addr + y->length && y->addr < x->addr + x->length)
				return true;
	return false;
}

// Compares the buffers of the sends before end with their hashes, once each. It is called whenever the
// program is about to learn that they may be done. A receive that has just been filled may share a buffer.
static void verify(const struct context *context, struct track *track, uint32_t end, const struct posted *filled)
{
	for (; (int32_t)(end - track->unverified) > 0; track->unverified++) {
		const struct posted *posted = track_at(track, track->unverified);
		if (!posted->hashed || track->failed || track->unhashed > 0 || (filled && overlap(posted, filled)))
			continue;
		bool lost = false;
		for (unsigned i = 0; i < posted->sges; i++)
			lost |= check_memory_state(context, &posted->list[i], locate(context, &posted->list[i])) != MEMORY_SOUND;
		uint64_t hash;
		if (!lost && (!hash_payload(context, posted, &hash) || hash == posted->hash))
			continue;
		const struct rxe_sge *sge = &posted->list[0];
		if (!check_ask((struct check_message){.kind = CHECK_CHANGED, .site = posted->site, .context = context, .qpn = track->number,
						      .changed = {.id = posted->id, .addr = sge->addr, .length = sge->length,
						      		  .received = track->received, .given_back = lost, .repeated = posted->repeated}}))
			track->unhashed = EXCUSED_REQUESTS;
	}
}

static bool fetches(uint32_t opcode)
{
	return opcode == IBV_WR_RDMA_READ || opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

static void retire_send(struct track *track)
{
	const struct posted *posted = track_at(track, track->ring.head++);
	track->signalled -= posted->signalled;
	track->reads -= fetches(posted->opcode);
	track->unfenced_reads = MIN(track->unfenced_reads, track->reads);
	if ((int32_t)(track->ring.head - track->unverified) > 0)
		track->unverified = track->ring.head;
}

static void count_read(const struct context *context, struct track *track, uint32_t site)
{
	track->reads++;
	if (++track->unfenced_reads > track->most_reads && track->most_reads < UINT8_MAX)
		check_tell((struct check_message){.kind = CHECK_READS, .site = site, .context = context, .qpn = track->number, .reads = ++track->most_reads});
}

// A NIC frees a slot only when the program polls the completion of that request, or of a later one.
static void judge_depth(const struct context *context, struct track *track, uint32_t depth, uint32_t site)
{
	uint32_t queued = track->ring.tail - track->ring.head;
	if (queued < depth || track->failed)
		return;
	check_tell((struct check_message){.kind = CHECK_OVERRUN, .site = site, .context = context, .qpn = track->number,
					  .overrun = {.queued = queued, .signalled = track->signalled, .depth = depth}});
	if (track->signalled == 0) // they would pile up for ever
		while (track->ring.head != track->ring.tail)
			retire_send(track);
}

static bool add_send(const struct context *context, struct track *track, const struct rxe_send_wqe *entry, uint32_t slot, uint32_t site)
{
	uint32_t flags = entry->wr.send_flags;
	struct posted *posted = track_add(track, entry->wr.wr_id, entry->dma.sge, flags & IBV_SEND_INLINE ? 0 : entry->dma.num_sge);
	if (!posted)
		return true;
	posted->site = site;
	posted->slot = slot;
	posted->opcode = entry->wr.opcode;
	posted->empty = entry->dma.length == 0;
	posted->signalled = track->signal_all || (flags & IBV_SEND_SIGNALED);
	posted->stale = !judge_memory(context, track->number, posted, UINT64_MAX);
	track->signalled += posted->signalled;
	if (flags & IBV_SEND_FENCE)
		track->unfenced_reads = 0;
	if (fetches(posted->opcode)) {
		verify(context, track, track->ring.tail, NULL); // it may rightly fill the buffer of an earlier send
		track->received += posted->opcode == IBV_WR_RDMA_READ ? entry->dma.length : 0;
		count_read(context, track, site);
	} else if (posted->sges > 0 && !posted->stale && check_connected() && !((flags & IBV_SEND_FENCE) && track->reads > 0)) {
		hash_request(context, track, posted, entry->dma.length);
	}
	note_target(track, posted, &entry->wr);
	return !posted->stale;
}

// Each verbs command may have changed a destination, and so ends an epoch.
static _Atomic uint32_t epoch;

void check_forget_destinations(void)
{
	epoch++;
}

// Nothing tells the sender of a datagram that it was dropped, so the checker looks at each destination now and then.
static void judge_destination(const struct context *context, uint32_t number, const struct rxe_send_wr *wr, uint32_t site)
{
	enum { REMEMBERED = 1024, PERIOD_BITS = 27 }; // 134 ms
	static _Atomic uint64_t judged[REMEMBERED];
	struct ud_args to;
	memcpy(&to, &wr->wr, sizeof(to));
	const uint32_t destination[] = {number, to.ah, to.qpn};
	uint64_t hash = hash_bytes(0, (const void *)destination, sizeof(destination));
	uint64_t mark = hash + (now_ns() >> PERIOD_BITS) + ((uint64_t)epoch << 32);
	if (atomic_exchange(&judged[(hash >> 32) % REMEMBERED], mark) != mark)
		check_ask((struct check_message){.kind = CHECK_DATAGRAM, .site = site, .context = context, .qpn = number,
						 .datagram = {.id = wr->wr_id, .ah = to.ah, .qpn = to.qpn}});
}

bool check_sends(const struct context *context, const struct qp *qp, uint32_t first, uint32_t end)
{
	const struct ring *ring = &qp->send.ring;
	struct track *track = qp->send.track;
	uint32_t site = check_site();
	bool sound = true;
	pthread_mutex_lock(&track->lock);
	for (uint32_t slot = first; slot != end; slot = ring_next(ring, slot)) {
		if (qp->state != IBV_QPS_ERR)
			judge_depth(context, track, ring->mask, site);
		if (track->datagrams && check_connected())
			judge_destination(context, track->number, ring_slot(ring, slot), site);
		sound &= add_send(context, track, ring_slot(ring, slot), slot, site);
	}
	pthread_mutex_unlock(&track->lock);
	return sound;
}

void check_receives(const struct context *context, const struct queue *queue, uint32_t first, uint32_t end)
{
	struct track *track = queue->track;
	uint32_t site = check_site();
	pthread_mutex_lock(&track->lock);
	for (uint32_t slot = first; slot != end; slot = ring_next(&queue->ring, slot)) {
		const struct rxe_recv_wqe *entry = ring_slot(&queue->ring, slot);
		struct posted *posted = track_add(track, entry->wr_id, entry->dma.sge, entry->dma.num_sge);
		if (!posted)
			break;
		posted->site = site;
		posted->slot = slot;
		posted->stale = !judge_memory(context, track->number & TRACK_OF_SRQ ? 0 : track->number, posted, UINT64_MAX);
	}
	pthread_mutex_unlock(&track->lock);
}

// Returns the oldest request that a completion can be of, or the tail.
static uint32_t find(const struct track *track, uint64_t id, bool signalled)
{
	uint32_t i = track->ring.head;
	while (i != track->ring.tail && (track_at(track, i)->id != id || track_at(track, i)->done || (signalled && !track_at(track, i)->signalled)))
		i++;
	return i;
}

// The program waits until the failure is explained, so that the finding comes before whatever it does about it.
static void report_failure(const struct context *context, const struct track *track, uint32_t index, const struct ib_uverbs_wc *wc)
{
	if (wc->status != IBV_WC_SUCCESS && wc->status != IBV_WC_WR_FLUSH_ERR)
		check_ask((struct check_message){.kind = CHECK_FAILED, .site = index == track->ring.tail ? 0 : track_at(track, index)->site,
						 .context = context, .qpn = wc->qp_num, .failed = {.id = wc->wr_id, .status = wc->status}});
}

static void complete_send(const struct context *context, struct track *track, const struct ib_uverbs_wc *wc)
{
	bool success = wc->status == IBV_WC_SUCCESS;
	uint32_t index = find(track, wc->wr_id, success);
	track->failed = !success;
	report_failure(context, track, index, wc);
	if (index == track->ring.tail)
		return;
	verify(context, track, index + 1, NULL);
	while (track->ring.head != index + 1) {
		const struct posted *posted = track_at(track, track->ring.head);
		if (success && fetches(posted->opcode))
			take_data(context, track->number, posted, UINT64_MAX);
		retire_send(track);
	}
}

static void complete_receive(const struct context *context, struct track *sends, const struct ib_uverbs_wc *wc)
{
	struct track *track = sends->receives;
	pthread_mutex_lock(&track->lock);
	uint32_t index = find(track, wc->wr_id, false);
	struct posted *posted = index == track->ring.tail ? NULL : track_at(track, index);
	report_failure(context, track, index, wc);
	if (wc->status == IBV_WC_SUCCESS) {
		sends->received += wc->byte_len;
		verify(context, sends, sends->ring.tail, posted); // it may be the reply to them
		if (posted && wc->opcode == IBV_WC_RECV)
			take_data(context, sends->number, posted, wc->byte_len);
	}
	if (posted)
		posted->done = true;
	while (track->ring.head != track->ring.tail && track_at(track, track->ring.head)->done)
		track->ring.head++;
	pthread_mutex_unlock(&track->lock);
}

static void complete(const struct context *context, const struct ib_uverbs_wc *wc)
{
	struct track *track = tracks_lock(context, wc->qp_num);
	if (track) {
		pthread_mutex_lock(&track->lock);
		if (wc->opcode & IBV_WC_RECV)
			complete_receive(context, track, wc);
		else
			complete_send(context, track, wc);
		pthread_mutex_unlock(&track->lock);
	}
	tracks_unlock();
	if (track || !(wc->opcode & IBV_WC_RECV))
		return;
	// An XRC receive QP has no track, and its completions name their SRQ.
	struct track no_sends = {.number = wc->qp_num, .receives = tracks_lock(context, TRACK_OF_XRC_SRQ | wc->src_qp)};
	if (no_sends.receives)
		complete_receive(context, &no_sends, wc);
	tracks_unlock();
}

void check_completions(const struct context *context, const struct ib_uverbs_wc *wcs, int count)
{
	for (int i = 0; i < count; i++) {
		struct ib_uverbs_wc wc;
		memcpy(&wc, &wcs[i], sizeof(wc)); // the program's array has another type
		complete(context, &wc);
	}
}

// A program may meet a full queue a million times, so it does not wait for that one to be reported.
static void report_refusal(const struct context *context, struct refused_post post)
{
	if (!context || !check_connected())
		return;
	check_refusal_told();
	post.injected = (context->bells->shared->workers[0].faulty_verbs >> post.verb) & 1;
	check_tell((struct check_message){.kind = CHECK_REFUSED, .waits = post.errno_ != ENOMEM, .site = check_site(), .context = context, .refused = post});
}

void check_refused_send(const struct ibv_qp *qp, const struct context *context, const struct ibv_send_wr *wr, int result)
{
	struct refused_post post = {.verb = VERB_POST_SEND, .handle = qp->handle, .errno_ = -result, .built = !wr};
	if (wr) {
		post.id = wr->wr_id;
		post.opcode = wr->opcode;
		post.sges = wr->num_sge;
		for (int i = 0; check_connected() && (wr->send_flags & IBV_SEND_INLINE) && wr->num_sge <= UINT8_MAX && i < wr->num_sge; i++)
			post.inline_bytes += wr->sg_list[i].length;
	}
	report_refusal(context, post);
}

void check_refused_receive(const struct context *context, bool srq, uint32_t handle, const struct ibv_recv_wr *wr, int result)
{
	report_refusal(context, (struct refused_post){.verb = srq ? VERB_POST_SRQ_RECV : VERB_POST_RECV, .handle = handle, .errno_ = -result,
						      .id = wr ? wr->wr_id : 0, .sges = wr ? wr->num_sge : 0});
}
