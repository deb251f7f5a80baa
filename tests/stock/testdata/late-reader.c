// Preloaded into rping, this picks one order in which its two threads may run: the one that reads
// events loses its core after the last of them, and gets it back once the first has closed the channel.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/rdma_cma.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <unistd.h>

static atomic_bool disconnected, closed;

int rdma_ack_cm_event(struct rdma_cm_event *event)
{
	__typeof__(&rdma_ack_cm_event) real = dlsym(RTLD_NEXT, "rdma_ack_cm_event");
	bool last = event->event == RDMA_CM_EVENT_DISCONNECTED;
	disconnected |= last;
	int result = real(event);
	while (last && !closed)
		usleep(1000);
	return result;
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel)
{
	__typeof__(&rdma_destroy_event_channel) real = dlsym(RTLD_NEXT, "rdma_destroy_event_channel");
	if (!disconnected) // librdmacm has channels of its own
		return real(channel);
	close(channel->fd);
	closed = true;
	sleep(60);
}
