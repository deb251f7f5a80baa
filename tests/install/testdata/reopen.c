// Holds a QP until the daemon goes, and then opens the same device again.

#include <assert.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <unistd.h>

int main(void)
{
	struct ibv_device *device = ibv_get_device_list(NULL)[0];
	struct ibv_context *context = ibv_open_device(device);
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
	struct ibv_qp_init_attr attr = {.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
	printf("holding QP %u\n", ibv_create_qp(ibv_alloc_pd(context), &attr)->qp_num);
	fflush(stdout);

	struct ibv_async_event event;
	while (ibv_get_async_event(context, &event) == 0 && event.event_type != IBV_EVENT_DEVICE_FATAL)
		ibv_ack_async_event(&event);
	for (int tries = 0; !(context = ibv_open_device(device)); tries++) {
		assert(tries < 1200);
		usleep(100000);
	}
	assert(ibv_alloc_pd(context));
	puts("opened again");
}
