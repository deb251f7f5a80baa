// Makes as many QPs and regions as its argument says, on one PD and one CQ, and holds them until its input ends.
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
	static char memory[1000];
	struct ibv_pd *pd = ibv_alloc_pd(ibv_open_device(ibv_get_device_list(NULL)[0]));
	struct ibv_cq *cq = ibv_create_cq(pd->context, 63, NULL, NULL, 0);
	for (int i = 0; i < atoi(argv[argc - 1]); i++) {
		struct ibv_qp_init_attr attr = {.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
		if (!ibv_create_qp(pd, &attr) || !ibv_reg_mr(pd, memory, sizeof(memory), 0))
			return perror("cannot make an object"), 1;
	}
	puts("made");
	fflush(stdout);
	return getchar() != EOF;
}
