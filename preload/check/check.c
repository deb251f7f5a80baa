// Passes a context's commands on to the checker, and keeps the tracks and regions in step with them.

#include "check/check.h"

#include <linux/capability.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/rdma_user_cm.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "check/link.h"
#include "check/memory.h"
#include "check/refusals.h"
#include "check/sites.h"
#include "check/tracks.h"
#include "check/valgrind.h"
#include "check/work.h"

bool check_start(void)
{
	if (check_connect())
		check_sites_start();
	return check_connected();
}

void check_open(struct context *context, const char *device)
{
	if (definedness_is_tracked())
		check_tracking = true;
	if (!check_start())
		return;
	check_tracking = true;
	check_memory_start();
	struct exchange x = OWN_COMMAND(CMD_WATCH, NULL, 0);
	bool watched = connection_exchange(&context->connection, &x) == 0 && x.receiving == 1;
	check_send((struct check_message){.kind = CHECK_OPEN, .site = check_site(), .context = context}, device, strlen(device), watched ? x.received[0] : -1);
	close_received(&x);
}

void check_close(struct context *context)
{
	if (!check_tracking)
		return;
	check_ask((struct check_message){.kind = CHECK_CLOSE, .site = check_site(), .context = context});
	check_memory_remove(context, 0, UINT64_MAX);
	tracks_free_all(context);
}

void check_before(void)
{
	if (check_tracking)
		check_inside++;
}

static void track_srq(struct context *context, uint32_t handle)
{
	struct queue *srq = table_get(&context->objects.srqs, handle);
	srq->track = track_new(context, srq->xrc_cq ? TRACK_OF_XRC_SRQ | srq->xrc_number : TRACK_OF_SRQ | handle, srq->max_sge);
	if (srq->track)
		track_list(srq->track);
}

static void track_qp(struct context *context, uint32_t handle, const struct ib_uverbs_ex_create_qp *params)
{
	struct qp *qp = table_get(&context->objects.qps, handle);
	const struct queue *srq = params->is_srq ? table_get(&context->objects.srqs, params->srq_handle) : NULL;
	struct track *sends = qp ? track_new(context, qp->number, qp->send.max_sge) : NULL;
	if (!sends)
		return;
	sends->receives = srq ? srq->track : track_new(context, qp->number, qp->recv.max_sge);
	sends->owns_receives = !srq && sends->receives;
	sends->signal_all = params->sq_sig_all;
	sends->datagrams = params->qp_type == IBV_QPT_UD;
	if (params->qp_type == IBV_QPT_XRC_SEND) // a reply, which frees a buffer, comes on another QP
		sends->unhashed = UINT32_MAX;
	track_list(sends);
	if (!sends->receives) {
		track_free(sends);
		return;
	}
	qp->send.track = sends;
	qp->recv.track = srq ? NULL : sends->receives;
	check_tell((struct check_message){.kind = CHECK_TRACKS, .context = context, .qpn = qp->number,
					  .tracks = {.sends = (uintptr_t)&sends->ring, .receives = (uintptr_t)&sends->receives->ring}});
}

static void follow_state(struct context *context, const struct ib_uverbs_modify_qp *modify)
{
	const struct qp *qp = table_get(&context->objects.qps, modify->qp_handle);
	if (!qp || !qp->send.track || !(modify->attr_mask & IBV_QP_STATE) || modify->qp_state != IBV_QPS_RESET)
		return;
	track_clear(qp->send.track);
	if (qp->recv.track)
		track_clear(qp->recv.track);
}

// Nothing tells of a peer's WRITE, so such memory counts as initialised from the start.
static void add_region(struct context *context, uint32_t handle, uint32_t key, const struct ib_uverbs_reg_mr *region)
{
	uint32_t unseen = IB_UVERBS_ACCESS_REMOTE_WRITE | IB_UVERBS_ACCESS_REMOTE_ATOMIC | IB_UVERBS_ACCESS_MW_BIND;
	if ((region->access_flags & unseen) && region->length != UINT64_MAX)
		valgrind_define((const void *)region->start, region->length);
	check_memory_add(context, handle, key, region);
}

static void change_region(struct context *context, const struct ib_uverbs_rereg_mr *change, uint32_t key)
{
	struct followed_region old = check_memory_remove(context, change->mr_handle, change->mr_handle + UINT64_C(1));
	struct ib_uverbs_reg_mr region = {.start = old.start, .length = old.length, .hca_va = old.iova, .access_flags = old.access};
	if (change->flags & IBV_REREG_MR_CHANGE_TRANSLATION)
		region = (struct ib_uverbs_reg_mr){.start = change->start, .length = change->length, .hca_va = change->hca_va, .access_flags = old.access};
	if (change->flags & IBV_REREG_MR_CHANGE_ACCESS)
		region.access_flags = change->access_flags;
	add_region(context, change->mr_handle, key, &region);
}

static void follow(struct context *context, const struct command *cmd, const struct exchange *x)
{
	const uint32_t *words = (const void *)x->data; // a new object's handle is the first
	const struct ib_uverbs_dereg_mr *dereg = cmd->request;
	switch (cmd->number) {
	case IB_USER_VERBS_CMD_CREATE_QP:
		track_qp(context, words[0], cmd->parameters);
		break;
	case IB_USER_VERBS_CMD_CREATE_SRQ:
	case IB_USER_VERBS_CMD_CREATE_XSRQ:
		track_srq(context, words[0]);
		break;
	case IB_USER_VERBS_CMD_MODIFY_QP:
		follow_state(context, cmd->request);
		break;
	case IB_USER_VERBS_CMD_REG_MR:
		add_region(context, words[0], words[1], cmd->request);
		break;
	case IB_USER_VERBS_CMD_REREG_MR:
		change_region(context, cmd->request, words[0]);
		break;
	case IB_USER_VERBS_CMD_DEREG_MR:
		check_memory_remove(context, dereg->mr_handle, dereg->mr_handle + UINT64_C(1));
		break;
	default:
		break;
	}
}

// The kernel heeds CAP_IPC_LOCK only in the first user namespace.
static bool may_lock_any_memory(void)
{
	const ino_t first_user_namespace = 0xeffffffd;
	struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
	struct __user_cap_data_struct caps[_LINUX_CAPABILITY_U32S_3] = {0};
	struct stat space;
	return syscall(SYS_capget, &header, caps) == 0 && (caps[0].effective & CAP_TO_MASK(CAP_IPC_LOCK)) &&
	       REAL(stat)("/proc/self/ns/user", &space) == 0 && space.st_ino == first_user_namespace;
}

// Completes a message with a command and its reply, and sends it.
static void send_exchange(struct check_message message, const void *command, size_t len, const struct exchange *x, int result)
{
	message.site = check_site();
	message.command.errno_ = -result;
	message.command.command_length = len;
	message.command.data_length = x->data_len;
	char payload[MAX_COMMAND_BYTES + sizeof(x->data)];
	size_t reply = x->data_len + (result < 0 ? strnlen(x->data + x->data_len, sizeof(x->data) - x->data_len) : 0);
	memcpy(mempcpy(payload, command, len), x->data, reply);
	check_send(message, payload, len + reply, -1);
	if (result < 0)
		check_refusal_told();
}

static void pass_on(const struct context *context, const struct command *cmd, const struct exchange *x, int result, bool waits)
{
	struct check_message message = {.kind = CHECK_COMMAND, .waits = waits, .context = context};
	if (cmd->number == IB_USER_VERBS_CMD_REG_MR || cmd->number == IB_USER_VERBS_CMD_REREG_MR) {
		struct rlimit limit = {.rlim_cur = RLIM_INFINITY};
		getrlimit(RLIMIT_MEMLOCK, &limit);
		message.command.memlock = limit.rlim_cur;
		message.command.may_lock = limit.rlim_cur == RLIM_INFINITY || may_lock_any_memory();
	}
	send_exchange(message, cmd->bytes, x->command_len, x, result);
}

// The program waits until a failure is explained.
void check_cm_command(const struct exchange *x, const void *command, size_t len, int result)
{
	uint32_t number = ((const struct rdma_ucm_cmd_hdr *)command)->cmd;
	if (!check_connected() || result == -EAGAIN || number == RDMA_USER_CM_CMD_QUERY || number == RDMA_USER_CM_CMD_INIT_QP_ATTR)
		return;
	bool failed = result < 0 || (number == RDMA_USER_CM_CMD_GET_EVENT && ((const struct rdma_ucm_event_resp *)x->data)->status != 0);
	send_exchange((struct check_message){.kind = CHECK_CM_COMMAND, .waits = failed}, command, len, x, result);
}

void check_reading_channel(const struct context *context)
{
	static PER_THREAD uint32_t last;
	uint32_t site = check_site();
	if (site != last)
		check_tell((struct check_message){.kind = CHECK_READING, .site = site, .context = context});
	last = site;
}

void check_after(struct context *context, const struct command *cmd, const struct exchange *x, int result, struct track *destroyed)
{
	if (check_inside == 0)
		return;
	// The checker may still want to read which requests a QP had under way.
	if (check_connected())
		pass_on(context, cmd, x, result, result < 0 || (destroyed && destroyed->ring.head != destroyed->ring.tail));
	if (result == 0 && destroyed)
		track_free(destroyed);
	if (result == 0)
		follow(context, cmd, x);
	check_forget_destinations();
	check_inside--;
}
