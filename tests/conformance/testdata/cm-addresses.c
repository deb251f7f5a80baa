// Binding, resolving and listening, and the options that bear on them.

#include "cm.h"

#include <infiniband/ib.h>
#include <pthread.h>

static int bind_error(struct rdma_cm_id *id, const char *ip, uint16_t port)
{
	return ERRNO_OF(rdma_bind_addr(id, AT(ip, port)));
}

static void *resolve_first_thing(void *delay_us)
{
	usleep((uintptr_t)delay_us);
	resolve_route(resolve_address(new_id(RDMA_PS_TCP), OWN_IPV4));
	return NULL;
}

// Threads go on while one of them tries the newer commands, and they use those meanwhile.
CASE(threads_start_together)
{
	for (int round = 0; round < 8; round++) {
		pid_t child = fork();
		if (child == 0) {
			pthread_t threads[16];
			for (uintptr_t i = 0; i < COUNT(threads); i++)
				MUST(pthread_create(&threads[i], NULL, resolve_first_thing, (void *)(i * 300)) == 0);
			for (size_t i = 0; i < COUNT(threads); i++)
				MUST(pthread_join(threads[i], NULL) == 0);
			_exit(0);
		}
		await_child(child);
	}
}

CASE(bind_tells_device_and_port)
{
	const char *addresses[] = {OWN_IPV4, OWN_IPV6};
	for (size_t i = 0; i < COUNT(addresses); i++) {
		struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
		EQUAL(bind_error(id, addresses[i], 0), 0);
		uint16_t port = ntohs(rdma_get_src_port(id));
		MUST(id->verbs && id->port_num == 1 && port >= 32768 && port <= 60999);
		MUST(same_address(rdma_get_local_addr(id), AT(addresses[i], port)));
		MUST(same_address(rdma_get_peer_addr(id), AT(i == 0 ? "0.0.0.0" : "::", 0)));
		MUST(is_gid_of(&id->route.addr.addr.ibaddr.sgid, addresses[i]));
		DIFFERS(id->route.addr.addr.ibaddr.pkey, 0xffff, 0, "Linux reads the P_Key from an IPoIB address, which Ethernet lacks");
		EQUAL(bind_error(id, addresses[i], 0), EINVAL);
	}
}

CASE(wildcard_has_no_device)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	EQUAL(bind_error(id, "0.0.0.0", CM_PORT), 0);
	MUST(!id->verbs && same_address(rdma_get_local_addr(id), AT("0.0.0.0", CM_PORT)));
}

CASE(bind_refuses_other_addresses)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	EQUAL(bind_error(id, ABSENT_IPV4, 0), EADDRNOTAVAIL);
	EQUAL(bind_error(id, "2001:db8::99", 0), EADDRNOTAVAIL);
	EQUAL(bind_error(id, "fe80::1", 0), EINVAL);
	EQUAL(ERRNO_OF(rdma_bind_addr(id, &(struct sockaddr){.sa_family = AF_UNIX})), EINVAL);
	EQUAL(bind_error(id, OWN_IPV4, 0), 0);
}

CASE(link_local_address_takes_its_zone)
{
	union address a = parse_address("::", 0);
	MUST(ibv_query_gid(open_device().context, 1, 0, (union ibv_gid *)&a.v6.sin6_addr) == 0);
	a.v6.sin6_scope_id = if_nametoindex("eth0");
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	MUST(rdma_bind_addr(id, &a.any) == 0 && id->verbs);
	EQUAL(id->route.addr.src_sin6.sin6_scope_id, a.v6.sin6_scope_id);
}

CASE(native_addresses)
{
	struct sockaddr_ib a = {.sib_family = AF_IB, .sib_sid = htobe64(RDMA_IB_IP_PS_TCP), .sib_sid_mask = htobe64(RDMA_IB_IP_PS_MASK)};
	struct rdma_cm_id *id = new_id(RDMA_PS_IB);
	MUST(rdma_bind_addr(id, (struct sockaddr *)&a) == 0);
	EQUAL(rdma_get_local_addr(id)->sa_family, AF_IB);
	DIFFERS(ERRNO_OF(rdma_listen(id, 1)), EINVAL, 0, "roced takes the AF_IB wildcard only for librdmacm's probe");
}

CASE(ports_are_exclusive)
{
	struct rdma_cm_id *first = new_id(RDMA_PS_TCP), *second = new_id(RDMA_PS_TCP);
	EQUAL(bind_error(first, OWN_IPV4, CM_PORT), 0);
	EQUAL(bind_error(second, OWN_IPV4, CM_PORT), EADDRINUSE);
	EQUAL(bind_error(second, "0.0.0.0", CM_PORT), EADDRNOTAVAIL); // as for any clash with a wildcard
	EQUAL(bind_error(new_id(RDMA_PS_UDP), OWN_IPV4, CM_PORT), 0);
	EQUAL(bind_error(new_id(RDMA_PS_IB), OWN_IPV4, CM_PORT), 0);
	EQUAL(bind_error(new_id(RDMA_PS_TCP), OWN_IPV6, CM_PORT), 0);
	MUST(rdma_destroy_id(first) == 0);
	EQUAL(bind_error(new_id(RDMA_PS_TCP), OWN_IPV4, CM_PORT), 0);
}

CASE(reused_port_cannot_listen)
{
	struct rdma_cm_id *ids[] = {new_id(RDMA_PS_TCP), new_id(RDMA_PS_TCP)};
	for (size_t i = 0; i < COUNT(ids); i++)
		MUST(set_flag(ids[i], RDMA_OPTION_ID_REUSEADDR, 1) == 0 && bind_error(ids[i], OWN_IPV4, CM_PORT) == 0);
	EQUAL(set_flag(ids[0], RDMA_OPTION_ID_REUSEADDR, 0), EINVAL);
	EQUAL(ERRNO_OF(rdma_listen(ids[0], 1)), EADDRINUSE);
	MUST(rdma_destroy_id(ids[1]) == 0 && rdma_listen(ids[0], 1) == 0);
	EQUAL(set_flag(ids[0], RDMA_OPTION_ID_REUSEADDR, 1), EINVAL);
}

CASE(ipv6_wildcard_takes_ipv4_unless_told)
{
	struct rdma_cm_id *both = new_listener(RDMA_PS_TCP, "::");
	EQUAL(bind_error(new_id(RDMA_PS_TCP), "0.0.0.0", CM_PORT), EADDRNOTAVAIL);
	EQUAL(set_flag(both, RDMA_OPTION_ID_AFONLY, 1), EINVAL);
	MUST(rdma_connect(new_client(RDMA_PS_TCP, OWN_IPV4), NULL) == 0);
	MUST(same_address(rdma_get_local_addr(next_request(both)), AT(OWN_IPV4, CM_PORT)));

	struct rdma_cm_id *only = new_id(RDMA_PS_TCP);
	MUST(set_flag(only, RDMA_OPTION_ID_AFONLY, 1) == 0 && bind_error(only, "::", CM_PORT + 1) == 0);
	EQUAL(bind_error(new_id(RDMA_PS_TCP), "0.0.0.0", CM_PORT + 1), 0);
}

CASE(listen_binds_and_works_once)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	MUST(rdma_listen(id, 0) == 0 && rdma_get_local_addr(id)->sa_family == AF_INET && rdma_get_src_port(id) != 0);
	EQUAL(ERRNO_OF(rdma_listen(id, 1)), EINVAL);
	EQUAL(ERRNO_OF(rdma_resolve_addr(id, NULL, AT(OWN_IPV4, CM_PORT), PATIENCE_MS)), EINVAL);
	EQUAL(ERRNO_OF(rdma_listen(resolve_address(new_id(RDMA_PS_TCP), OWN_IPV4), 1)), EINVAL);
}

CASE(resolving_fills_in_the_route)
{
	const char *addresses[] = {OWN_IPV4, OWN_IPV6};
	for (size_t i = 0; i < COUNT(addresses); i++) {
		struct rdma_cm_id *id = resolve_address(new_id(RDMA_PS_TCP), addresses[i]);
		MUST(id->verbs && same_address(rdma_get_peer_addr(id), AT(addresses[i], CM_PORT)));
		MUST(is_gid_of(&id->route.addr.addr.ibaddr.dgid, addresses[i]) && id->route.num_paths == 0);
		resolve_route(id);
		EQUAL(id->route.num_paths, 1);
		const struct ibv_sa_path_rec *path = id->route.path_rec;
		MUST(is_gid_of(&path->sgid, addresses[i]) && is_gid_of(&path->dgid, addresses[i]));
		MUST(path->mtu == IBV_MTU_1024 && path->pkey == 0xffff && path->reversible && path->sl == 0);
		EQUAL(path->packet_life_time, 16);
		EQUAL(ERRNO_OF(rdma_resolve_route(id, PATIENCE_MS)), EINVAL);
	}
}

CASE(resolving_is_refused_at_once)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	EQUAL(ERRNO_OF(rdma_resolve_addr(id, AT(ABSENT_IPV4, 0), AT(OWN_IPV4, CM_PORT), PATIENCE_MS)), EADDRNOTAVAIL);
	EQUAL(ERRNO_OF(rdma_resolve_addr(id, NULL, AT(UNROUTED_IPV4, CM_PORT), PATIENCE_MS)), ENETUNREACH);
	EQUAL(ERRNO_OF(rdma_resolve_addr(id, NULL, AT(OWN_IPV6, CM_PORT), PATIENCE_MS)), EINVAL); // it is bound to IPv4 now
	MUST(!readable(id->channel->fd, 0));
	MUST(rdma_resolve_addr(id, NULL, AT(OWN_IPV4, CM_PORT), PATIENCE_MS) == 0);
	next_cm_event(id->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
}

CASE(silent_neighbour_times_out)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	MUST(rdma_resolve_addr(id, NULL, AT(ABSENT_IPV4, CM_PORT), 500) == 0);
	EQUAL(ERRNO_OF(rdma_resolve_addr(id, NULL, AT(ABSENT_IPV4, CM_PORT), 500)), EINVAL);
	EQUAL(next_cm_event(id->channel, RDMA_CM_EVENT_ADDR_ERROR).event.status, -ETIMEDOUT);
}

CASE(options_are_checked)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	EQUAL(set_flag(id, RDMA_OPTION_ID_TOS, 0), EINVAL);
	EQUAL(set_flag(id, RDMA_OPTION_ID_ACK_TIMEOUT, 14), EINVAL);
	EQUAL(set_byte(id, RDMA_OPTION_ID_REUSEADDR, 1), EINVAL);
	EQUAL(set_byte(id, RDMA_OPTION_ID_AFONLY, 1), EINVAL);
	EQUAL(set_byte(id, 99, 1), ENOSYS);
	EQUAL(ERRNO_OF(rdma_set_option(id, RDMA_OPTION_IB, 99, &(int){0}, sizeof(int))), ENOSYS);
	EQUAL(ERRNO_OF(rdma_set_option(id, 99, 0, &(int){0}, sizeof(int))), ENOSYS);
	EQUAL(set_byte(new_id(RDMA_PS_UDP), RDMA_OPTION_ID_ACK_TIMEOUT, 14), EINVAL);
	DIFFERS(set_byte(id, RDMA_OPTION_ID_ACK_TIMEOUT, 32), EINVAL, 0, "Linux takes an ACK timeout that its 5 bits cannot hold");
}
