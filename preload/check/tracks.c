// The lists of work requests that a program may not yet take for done.

#include "check/tracks.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "check/link.h"

enum { BUCKETS = 1 << 14, FIRST_ROOM = 8, MAX_ROOM = 1 << 22 };

static pthread_rwlock_t lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
static struct track *buckets[BUCKETS];

static void in_child(void)
{
	lock = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
}

static void follow_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}

struct track *track_new(const void *context, uint32_t number, uint32_t max_sge)
{
	struct track *track = malloc(sizeof(*track));
	if (track)
		*track = (struct track){
			.ring.entry_bytes = sizeof(struct posted) + max_sge * sizeof(struct rxe_sge),
			.lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP, .context = context, .number = number, .max_sge = max_sge};
	return track;
}

void track_list(struct track *track)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, follow_forks);
	pthread_rwlock_wrlock(&lock);
	track->next = buckets[track->number % BUCKETS];
	buckets[track->number % BUCKETS] = track;
	pthread_rwlock_unlock(&lock);
}

// Frees those in a bucket that are the one, or of the context.
static void free_in(struct track **link, const struct track *one, const void *context)
{
	while (*link) {
		struct track *track = *link;
		if (track != one && track->context != context) {
			link = &track->next;
			continue;
		}
		*link = track->next;
		if (track->owns_receives) {
			free(track->receives->ring.entries);
			free(track->receives);
		}
		free(track->ring.entries);
		free(track);
	}
}

void track_free(struct track *track)
{
	pthread_rwlock_wrlock(&lock);
	free_in(&buckets[track->number % BUCKETS], track, NULL);
	pthread_rwlock_unlock(&lock);
}

void tracks_free_all(const void *context)
{
	pthread_rwlock_wrlock(&lock);
	for (size_t i = 0; i < BUCKETS; i++)
		free_in(&buckets[i], NULL, context);
	pthread_rwlock_unlock(&lock);
}

struct track *tracks_lock(const void *context, uint32_t number)
{
	pthread_rwlock_rdlock(&lock);
	struct track *track = buckets[number % BUCKETS];
	while (track && (track->number != number || track->context != context))
		track = track->next;
	return track;
}

void tracks_unlock(void)
{
	pthread_rwlock_unlock(&lock);
}

static bool grow(struct track *track)
{
	struct track larger = {.ring = {.entry_bytes = track->ring.entry_bytes, .room = MAX(FIRST_ROOM, 2 * track->ring.room)}};
	check_inside++; // a freed block that this takes is not the program's again
	larger.ring.entries = larger.ring.room <= MAX_ROOM ? calloc(larger.ring.room, larger.ring.entry_bytes) : NULL;
	check_inside--;
	if (!larger.ring.entries)
		return false;
	for (uint32_t i = track->ring.head; i != track->ring.tail; i++)
		memcpy(track_at(&larger, i), track_at(track, i), track->ring.entry_bytes);
	free(track->ring.entries);
	track->ring.entries = larger.ring.entries;
	track->ring.room = larger.ring.room;
	return true;
}

struct posted *track_add(struct track *track, uint64_t id, const struct rxe_sge *list, uint32_t count)
{
	if (track->ring.tail - track->ring.head == track->ring.room && !grow(track))
		return NULL;
	struct posted *posted = track_at(track, track->ring.tail++);
	*posted = (struct posted){.id = id, .sges = MIN(count, track->max_sge)};
	for (unsigned i = 0; i < posted->sges; i++)
		posted->list[i] = list[i];
	return posted;
}

void track_clear(struct track *track)
{
	pthread_mutex_lock(&track->lock);
	track->ring.head = track->unverified = track->ring.tail;
	track->signalled = track->reads = track->unfenced_reads = track->most_reads = 0;
	track->failed = false;
	pthread_mutex_unlock(&track->lock);
}
