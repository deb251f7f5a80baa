// The life of a verbs context.

#include "device/context.h"

#include <stdlib.h>

#include "util/process.h"

int context_open(const char *device, struct context **out)
{
	struct context *context = calloc(1, sizeof(*context));
	struct bells *bells = calloc(1, sizeof(*bells));
	struct exchange x = {0};
	int result = context && bells ? connection_open(&context->connection, FILE_VERBS, device, &x) : -ENOMEM;
	if (result < 0) {
		free(bells);
		free(context);
		return result;
	}
	struct connection *c = &context->connection;
	context->bells = bells;
	context->refs = 1;
	regions_init(&context->regions, c);
	context->withheld_async_fd = -1;
	context->objects.file.fd = &c->twin;
	// At the last offset there is, a stray write, as to a closed standard error, fails and leaves the rings alone.
	lseek(c->twin, INT64_MAX, SEEK_SET);
	result = bells_open(context->bells, c->twin, x.received + 1, x.receiving - 1);
	if (result == 0)
		result = regions_open(&context->regions);
	if (result < 0) {
		REAL(close)(x.received[0]);
		context_end(context);
		context_put(context);
		return result;
	}
	*out = context;
	return x.received[0];
}

// The regions so far are of the parent's memory, of which the child has only a copy.
void context_forked(void *context)
{
	connection_forked(context);
	regions_init(&((struct context *)context)->regions, context);
}

void context_end(struct context *context)
{
	connection_end(&context->connection);
	regions_release(&context->regions);
	objects_release(&context->objects);
	bells_close(context->bells);
}

void context_put(struct context *context)
{
	if (atomic_fetch_sub(&context->refs, 1) > 1)
		return;
	bells_put(context->bells);
	connection_release(&context->connection);
	free(context);
}
