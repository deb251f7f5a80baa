// Alternate paths. The primary is over IPv4, and the alternate over IPv6.

#include "verbs-rig.h"

static struct ibv_qp_attr paths_of(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr;
	MUST(ibv_query_qp(qp, &attr, IBV_QP_AV | IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE, &(struct ibv_qp_init_attr){0}) == 0);
	return attr;
}

static int set_state(struct ibv_qp *qp, enum ibv_mig_state state)
{
	return ibv_modify_qp(qp, &(struct ibv_qp_attr){.path_mig_state = state}, IBV_QP_PATH_MIG_STATE);
}

static int load(struct ibv_qp *qp, int gid_index, uint8_t port, uint8_t timeout)
{
	struct ibv_qp_attr a = {.alt_ah_attr = {.is_global = 1, .port_num = 1, .grh.sgid_index = gid_index}, .alt_port_num = port,
				.alt_timeout = timeout, .path_mig_state = IBV_MIG_REARM};
	MUST(ibv_query_gid(qp->context, 1, gid_index, &a.alt_ah_attr.grh.dgid) == 0);
	return ibv_modify_qp(qp, &a, IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE);
}

static bool migrates(struct device *d)
{
	struct ibv_device_attr attr;
	MUST(ibv_query_device(d->context, &attr) == 0);
	if (on_kernel_rxe)
		puts("differs: Linux has no alternate paths on RoCE");
	MUST(on_kernel_rxe || (attr.device_cap_flags & IBV_DEVICE_AUTO_PATH_MIG));
	return !on_kernel_rxe;
}

static void must_carry(struct rig *r)
{
	EQUAL(status_of(r->requester, (struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
}

static void must_have_event(struct ibv_qp *qp, enum ibv_event_type type)
{
	struct ibv_async_event event;
	MUST(ibv_get_async_event(qp->context, &event) == 0 && event.event_type == type && event.element.qp == qp);
	ibv_ack_async_event(&event);
}

CASE(peer_follows_a_migration)
{
	struct rig r = new_rig();
	if (!migrates(&r.d))
		return;
	EQUAL(set_state(r.requester, IBV_MIG_REARM), EINVAL);
	MUST(load(r.requester, 2, 2, 14) == EINVAL && load(r.requester, 2, 1, 32) == EINVAL);
	for (int gid_index = 2; gid_index > 0; gid_index--) {
		EQUAL(load(r.requester, gid_index, 1, 15), 0);
		must_carry(&r);
		MUST(paths_of(r.requester).path_mig_state == IBV_MIG_REARM && load(r.responder, gid_index, 1, 15) == 0);
		must_carry(&r);
		MUST(paths_of(r.requester).path_mig_state == IBV_MIG_ARMED && paths_of(r.responder).path_mig_state == IBV_MIG_ARMED);
		MUST(paths_of(r.requester).alt_ah_attr.grh.sgid_index == gid_index && set_state(r.requester, 3) == EINVAL);
		EQUAL(set_state(r.requester, IBV_MIG_MIGRATED), 0);
		must_have_event(r.requester, IBV_EVENT_PATH_MIG);
		must_carry(&r);
		must_have_event(r.responder, IBV_EVENT_PATH_MIG);
		struct ibv_qp_attr now = paths_of(r.responder);
		MUST(now.path_mig_state == IBV_MIG_MIGRATED && now.ah_attr.grh.sgid_index == gid_index && now.timeout == 15 && !now.alt_ah_attr.is_global);
	}
}

CASE(migration_to_a_path_that_the_peer_lacks)
{
	struct rig r = new_rig();
	if (!migrates(&r.d))
		return;
	MUST(load(r.requester, GID_INDEX, 1, 14) == 0 && load(r.responder, 2, 1, 14) == 0);
	must_carry(&r);
	EQUAL(set_state(r.requester, IBV_MIG_MIGRATED), 0);
	must_have_event(r.requester, IBV_EVENT_PATH_MIG);
	EQUAL(status_of(r.requester, (struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE}), IBV_WC_RETRY_EXC_ERR);
	must_have_event(r.responder, IBV_EVENT_PATH_MIG_ERR);
}
