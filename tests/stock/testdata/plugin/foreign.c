// A libibverbs under another name, as a Python wheel carries one, whose device is not roced's.

#include <fcntl.h>
#include <infiniband/verbs.h>

static int post_send(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **)
{
	return EIO;
}

struct ibv_device **ibv_get_device_list(int *)
{
	static struct ibv_device device, *list[] = {&device, NULL};
	return list;
}

void ibv_free_device_list(struct ibv_device **)
{
}

struct ibv_context *ibv_open_device(struct ibv_device *)
{
	static struct verbs_context extended = {
		.sz = sizeof(extended), .context = {.ops.post_send = post_send, .abi_compat = __VERBS_ABI_IS_EXTENDED}};
	extended.context.cmd_fd = open("/dev/null", O_RDWR);
	return &extended.context;
}
