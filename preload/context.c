// The life of a verbs context.

#include "context.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "process.h"
#include "witness.h"

// The daemon reaches registered memory through these, with the rights of this process alone.
static void open_memory(struct exchange *x)
{
	x->send[0] = REAL(open)("/proc/self/mem", O_RDWR | O_CLOEXEC);
	x->send[1] = x->send[0] < 0 ? -1 : REAL(open)("/proc/self/maps", O_RDONLY | O_CLOEXEC);
	if (x->send[1] >= 0) {
		x->sending = 2;
		return;
	}
	notice("cannot open /proc/self/mem (%s), so no memory can be registered; %s", strerrordesc_np(errno),
	       errno == EACCES ? "a process that has changed its user must call prctl(PR_SET_DUMPABLE, 1) first"
			       : "check that /proc is mounted, and the limit on open files");
	if (x->send[0] >= 0)
		REAL(close)(x->send[0]);
}

static int greet(struct connection *c, const char *device, uint32_t features, struct exchange *x)
{
	struct greeting greeting = {.kind = HELLO_VERBS, .features = features, .device = device};
	open_memory(x);
	greeting.witness = x->sending > 0 ? witness_address() : 0;
	if (greeting.witness != 0)
		greeting.features |= FEATURE_WITNESS;
	int result = connection_open(c, &greeting, x);
	for (unsigned i = 0; i < x->sending; i++)
		REAL(close)(x->send[i]);
	return result;
}

int context_open(const char *device, uint32_t features, struct context **out)
{
	struct context *context = calloc(1, sizeof(*context));
	if (!context)
		return -ENOMEM;
	struct connection *c = &context->connection;
	struct exchange x = {0};
	int result = greet(c, device, features, &x);
	if (result < 0) {
		free(context);
		return result;
	}
	context->refs = 1;
	context->objects.file.fd = c->twin;
	result = bells_open(&context->bells, c->twin, x.received + 1, x.receiving - 1);
	if (result == 0)
		result = orphan_watch(&context->watcher, c, &context->objects);
	if (result < 0) {
		REAL(close)(x.received[0]);
		context_end(context);
		context_put(context);
		return result;
	}
	*out = context;
	return x.received[0];
}

void context_end(struct context *context)
{
	connection_end(&context->connection);
	orphan_stop(&context->watcher);
	share_release(&context->shares);
	regions_release(&context->regions);
	objects_release(&context->objects);
	bells_release(&context->bells);
}

void context_put(struct context *context)
{
	if (atomic_fetch_sub(&context->refs, 1) > 1)
		return;
	connection_release(&context->connection);
	free(context);
}
