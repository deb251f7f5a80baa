// A context's asynchronous event descriptor and its completion channels. Each is a socket that
// the daemon writes in the kernel's format, so only its end needs translating.

#include "device/event_channel.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "check/check.h"
#include "check/work.h"

struct events {
	struct context *context;
	enum event_kind kind;
	uint32_t handle;	 // of a completion channel
	pid_t creator;
	_Atomic bool fatal_seen; // among asynchronous events
	struct quiet_channel quiet;
};

// An event socket ends with its context. The kernel's files then give errors, after one fatal event
// unless it was the program that closed the context.
static ssize_t after_read(void *object, void *buffer, size_t len, size_t got)
{
	struct events *events = object;
	struct connection *c = &events->context->connection;
	struct ib_uverbs_async_event_desc event = {.event_type = IBV_EVENT_DEVICE_FATAL};
	bool async = events->kind == EVENTS_ASYNC && len >= sizeof(event);
	if (got > 0) {
		if (async) {
			memcpy(&event, buffer, sizeof(event));
			if (event.event_type == IBV_EVENT_DEVICE_FATAL)
				events->fatal_seen = true;
		}
		return (ssize_t)got;
	}
	connection_lose(c);
	if (!async || c->closed || atomic_exchange(&events->fatal_seen, true))
		return -EIO;
	memcpy(buffer, &event, sizeof(event));
	return sizeof(event);
}

static ssize_t take(void *object, int fd, void *buffer, size_t len)
{
	struct ib_uverbs_comp_event_desc event;
	uint64_t cq;
	if (check_tracking && ((struct events *)object)->kind == EVENTS_COMPLETION)
		check_reading_channel(((struct events *)object)->context);
	if (len < sizeof(event) || !quiet_take(&((struct events *)object)->quiet, fd, &cq))
		return 0;
	event.cq_handle = cq;
	memcpy(buffer, &event, sizeof(event));
	return sizeof(event);
}

static void watched(void *object, int epoll_fd, int operation, const struct epoll_event *event)
{
	struct events *events = object;
	if (events->kind == EVENTS_COMPLETION)
		quiet_note_epoll(&events->quiet, epoll_fd, operation, event);
}

static void release(void *object)
{
	struct events *events = object;
	quiet_forget_channel(&events->quiet);
	// A child closes what it has inherited without a thought for its parent, which may still use it.
	if (events->kind == EVENTS_COMPLETION && events->creator == getpid()) // if this fails, the channel goes with its context
		connection_exchange(&events->context->connection, &OWN_COMMAND(CMD_DESTROY_COMP_CHANNEL, &events->handle, sizeof(events->handle)));
	context_put(events->context);
	free(events);
}

static const struct file_ops event_ops = {.take = take, .watched = watched, .after_read = after_read, .release = release};

// Both responses that bring a descriptor have its number first, where the daemon put a handle.
int events_install(struct context *context, struct exchange *x, enum event_kind kind)
{
	if (x->receiving != 1 || x->data_len < sizeof(uint32_t))
		return -EPROTO;
	struct events *events = malloc(sizeof(*events));
	if (!events)
		return -ENOMEM;
	*events = (struct events){.context = context, .kind = kind, .creator = getpid(), .quiet.bells = context->bells};
	memcpy(&events->handle, x->data, sizeof(events->handle));
	context->refs++;
	x->receiving = 0;
	int fd = file_install(x->received[0], &event_ops, events);
	if (fd < 0) {
		release(events);
		return fd;
	}
	memcpy(x->data, &fd, sizeof(fd));
	return 0;
}

int events_name_channel(const struct context *context, int32_t *field)
{
	if (*field < 0)
		return 0;
	struct file *file = file_get(*field);
	if (!file)
		return -EBADF;
	const struct events *events = file->object;
	bool ours = file->ops == &event_ops && events->kind == EVENTS_COMPLETION && events->context == context;
	if (ours)
		*field = (int32_t)events->handle;
	file_put(file);
	return ours ? 0 : -EBADF;
}

uint32_t events_quiet_arming(const struct ibv_cq *ibcq, struct cq *cq)
{
	struct events *events = ibcq->channel ? file_object(ibcq->channel->fd, &event_ops) : NULL;
	return events ? quiet_arming(&events->quiet, &cq->quiet, (uintptr_t)ibcq, ibcq->handle) : 0;
}
