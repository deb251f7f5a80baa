#include <infiniband/verbs.h>
#include <stdio.h>

int main(void)
{
	int count = 0;
	struct ibv_device **devices = ibv_get_device_list(&count);
	printf("%d devices\n", count);
	return count == 0 || !ibv_alloc_pd(ibv_open_device(devices[0]));
}
