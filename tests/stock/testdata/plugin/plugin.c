// Opens the first device, in two ways.

#include <infiniband/verbs.h>

struct ibv_context *open_by_call(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	struct ibv_context *context = ibv_open_device(list[0]);
	ibv_free_device_list(list);
	return context;
}

// With optimisation, ibv_open_device returns straight to the host.
struct ibv_context *open_by_tail_call(void)
{
	return ibv_open_device(ibv_get_device_list(NULL)[0]);
}
