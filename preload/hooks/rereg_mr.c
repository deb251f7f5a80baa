// ibv_rereg_mr, which the rxe provider lacks.

#include "device/uverbs.h"
#include "util/symbols.h"

typedef int rereg_function(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *addr, size_t length, int access);
typedef int range_function(void *addr, size_t length);

HOOK rereg_function rereg_mr_hook;
__asm__(".symver rereg_mr_hook, ibv_rereg_mr@" VERBS_VERSION);

static bool send_command(struct ibv_mr *mr, int flags, const struct ibv_pd *pd, void *addr, size_t length, int access)
{
	struct ib_uverbs_rereg_mr_resp resp = {0};
	struct {
		struct ib_uverbs_cmd_hdr header;
		struct ib_uverbs_rereg_mr rereg;
	} cmd = {
		{IB_USER_VERBS_CMD_REREG_MR, sizeof(cmd) / 4, sizeof(resp) / 4},
		{.response = (uintptr_t)&resp, .mr_handle = mr->handle, .flags = flags, .start = (uintptr_t)addr, .length = length,
		 .hca_va = (uintptr_t)addr, .pd_handle = pd->handle, .access_flags = access},
	};
	return write(mr->context->cmd_fd, &cmd, sizeof(cmd)) == sizeof(cmd); // the keys stay
}

int rereg_mr_hook(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *addr, size_t length, int access)
{
	const void *caller = __builtin_return_address(0);
	rereg_function *real = real_verb("ibv_rereg_mr", rereg_mr_hook, caller);
	// After ibv_fork_init, libibverbs counts the regions on each page.
	range_function *hold = real_verb("ibv_dontfork_range", NULL, caller);
	range_function *let_go = real_verb("ibv_dofork_range", NULL, caller);
	if (!real || !hold || !let_go) {
		errno = ENOSYS;
		return IBV_REREG_MR_ERR_INPUT;
	}
	// libibverbs checks the arguments, and serves every other device.
	int result = real(mr, flags, pd, addr, length, access);
	if (result != IBV_REREG_MR_ERR_CMD || errno != EOPNOTSUPP || !verbs_context_of(mr->context))
		return result;

	bool moves = flags & IBV_REREG_MR_CHANGE_TRANSLATION;
	if (!(flags & IBV_REREG_MR_CHANGE_PD))
		pd = mr->pd;
	if (moves && hold(addr, length) != 0)
		return IBV_REREG_MR_ERR_DONT_FORK_NEW;
	if (!send_command(mr, flags, pd, addr, length, access))
		return moves && let_go(addr, length) != 0 ? IBV_REREG_MR_ERR_CMD_AND_DO_FORK_NEW : IBV_REREG_MR_ERR_CMD;
	mr->pd = pd;
	if (!moves)
		return 0;
	result = let_go(mr->addr, mr->length) != 0 ? IBV_REREG_MR_ERR_DO_FORK_OLD : 0;
	mr->addr = addr;
	mr->length = length;
	return result;
}
