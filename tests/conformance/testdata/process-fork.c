// Forking, daemonizing, and changing the user or the root.

#include "process.h"

CASE(fork_needs_no_protection)
{
	EQUAL(ibv_is_fork_initialized(), IBV_FORK_UNNEEDED);
	struct device d = open_device();
	struct pair p = new_pair(&d, d.cq);
	char *page = new_pages(PAGE);
	struct ibv_mr *mr = ibv_reg_mr(d.pd, page + 3000, 100, ALL_ACCESS);
	MUST(mr);
	page[3000] = 'p';
	IN_CHILD(EQUAL(page[3000], 'p'); page[3000] = 'c');
	EQUAL(transfer(p.a, IBV_WR_RDMA_READ, page + 3001, mr->lkey, page + 3000, mr->rkey, 1), IBV_WC_SUCCESS);
	EQUAL(page[3001], 'p');
}

static void use_inherited(struct device *d)
{
	struct ibv_cq *cq = ibv_create_cq(d->context, 8, NULL, NULL, 0);
	MUST(cq && ibv_reg_mr(d->pd, new_pages(PAGE), PAGE, ALL_ACCESS));
	struct pair p = new_pair(d, cq);
	for (int i = can_post(p) ? 0 : 20; i < 20; i++)
		copy_by(d, p);
}

CASE(children_share_a_context_but_not_their_memory)
{
	struct device d = open_device();
	pid_t children[3];
	for (size_t i = 0; i < COUNT(children); i++) {
		children[i] = fork();
		if (children[i] == 0) {
			use_inherited(&d);
			_exit(0);
		}
	}
	copy_on_new_qps(&d);
	for (size_t i = 0; i < COUNT(children); i++)
		await_child(children[i]);
	copy_on_new_qps(&d);
}

CASE(child_reaches_its_parents_region)
{
	struct device d = open_device();
	char *page = new_pages(PAGE);
	struct ibv_mr *parents = ibv_reg_mr(d.pd, page, PAGE, ALL_ACCESS);
	MUST(parents);
	IN_CHILD({
		page[0] = 'c';
		struct ibv_mr *own = ibv_reg_mr(d.pd, page, PAGE, ALL_ACCESS);
		struct pair p = new_pair(&d, d.cq);
		MUST(own);
		if (can_post(p))
			EQUAL(transfer(p.a, IBV_WR_RDMA_WRITE, page, own->lkey, page + 1, parents->rkey, 1), IBV_WC_SUCCESS);
		EQUAL(page[1], 0);
	});
	EQUAL(page[1], on_kernel_rxe ? 0 : 'c');
}

// Runs start, and then go_on in a daemon whose two ancestors have ended.
static void daemonize_between(void (*start)(void), void (*go_on)(void))
{
	int gone[2];
	MUST(pipe(gone) == 0 && prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
	IN_CHILD({
		start();
		MUST(daemon(0, 1) == 0);
		if (fork() != 0)
			_exit(0);
		alarm(CASE_SECONDS);
		char byte;
		MUST(read(gone[0], &byte, 1) == 1);
		go_on();
	});
	for (int generation = 0, status; generation < 2; generation++) {
		MUST(wait(&status) > 0 && status == 0);
		MUST(write(gone[1], "", 1) == 1);
	}
}

static struct device early;
static struct pair early_pair;

static void make_qps(void)
{
	early = open_device();
	early_pair = new_pair(&early, early.cq);
}

static void use_early_qps(void)
{
	EQUAL(ibv_req_notify_cq(early.cq, 0), 0);
	if (!can_post(early_pair))
		return;
	struct ibv_cq *cq;
	void *context;
	MUST(ibv_get_cq_event(early.channel, &cq, &context) == 0 && cq == early.cq);
	ibv_ack_cq_events(cq, 1);
	copy_by(&early, early_pair);
	destroy_pair(early_pair);
	close_device(&early);
}

CASE(daemon_keeps_its_objects)
{
	daemonize_between(make_qps, use_early_qps);
}

static void list_devices(void)
{
	rdma_free_devices(rdma_get_devices(NULL));
}

static void connect_as_nobody(void)
{
	struct rdma_cm_id *id;
	struct rdma_cm_event *event;
	struct sockaddr_in own = {.sin_family = AF_INET, .sin_port = htons(7000), .sin_addr.s_addr = inet_addr(OWN_IPV4)};
	become_nobody();
	struct rdma_event_channel *channel = rdma_create_event_channel();
	EQUAL(bind_id(channel, 0, &id), 0);
	EQUAL(rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){.qp_type = IBV_QPT_RC, .cap = {1, 1, 1, 1, 0}}), 0);
	MUST(rdma_resolve_addr(id, NULL, (struct sockaddr *)&own, PATIENCE_MS) == 0 && rdma_get_cm_event(channel, &event) == 0);
	MUST(rdma_resolve_route(id, PATIENCE_MS) == 0 && rdma_get_cm_event(channel, &event) == 0);
	EQUAL(ERRNO_OF(rdma_connect(id, NULL)), 0);
}

CASE(daemon_uses_the_context_that_librdmacm_kept)
{
	daemonize_between(list_devices, connect_as_nobody);
}

CASE(child_uses_an_inherited_channel)
{
	struct rdma_cm_id *id;
	struct rdma_event_channel *channel = rdma_create_event_channel();
	IN_CHILD(DIFFERS(bind_id(channel, 7000, &id), 0, EACCES, "rdma_cm takes commands only with the credentials that opened the channel"));
	EQUAL(bind_id(channel, 7001, &id), 0);
}

CASE(file_lasts_until_its_last_process_closes_it)
{
	struct rdma_cm_id *id;
	struct rdma_event_channel *other = rdma_create_event_channel();
	for (int round = 0; round < 10; round++) {
		int hold[2];
		struct rdma_event_channel *channel = rdma_create_event_channel();
		EQUAL(bind_id(channel, 7000, &id), 0);
		MUST(pipe(hold) == 0);
		pid_t child = fork();
		if (child == 0)
			_exit(read(hold[0], &round, 1) != 1);
		int copy = dup(channel->fd);
		rdma_destroy_event_channel(channel);
		EQUAL(bind_id(other, 7000, &id), EADDRINUSE);
		MUST(write(hold[1], "", 1) == 1);
		await_child(child);
		EQUAL(bind_id(other, 7000, &id), EADDRINUSE);
		MUST(close(copy) == 0); // and the next round finds the port free
	}
}

CASE(child_closes_what_it_inherited)
{
	struct device d = open_device();
	struct ibv_comp_channel *unused = ibv_create_comp_channel(d.context);
	IN_CHILD(closefrom(3); copy_on_new_device());
	MUST(unused && ibv_create_cq(d.context, 1, NULL, unused, 0));
	copy_on_new_qps(&d);
}

static _Atomic bool stop;

static void *query_until_stopped(void *context)
{
	for (struct ibv_port_attr port; !stop;)
		EQUAL(ibv_query_port(context, 1, &port), 0);
	return NULL;
}

CASE(fork_beside_a_thread_in_a_verb)
{
	struct device d = open_device();
	pthread_t other;
	EQUAL(pthread_create(&other, NULL, query_until_stopped, d.context), 0);
	for (int i = 0; i < 10; i++)
		IN_CHILD(MUST(ibv_alloc_pd(d.context)));
	stop = true;
	EQUAL(pthread_join(other, NULL), 0);
}

CASE(open_after_changing_the_user)
{
	become_nobody();
	EQUAL(prctl(PR_GET_DUMPABLE), 0);
	copy_on_new_device();
	EQUAL(prctl(PR_GET_DUMPABLE), 0);
}

CASE(change_the_user_after_opening)
{
	struct device d = open_device();
	become_nobody();
	use_inherited(&d);
}

static void enter_empty_root(void)
{
	char root[] = "/dev/shm/empty-XXXXXX";
	MUST(mkdtemp(root) && chdir(root) == 0 && rmdir(root) == 0 && chroot(".") == 0);
}

CASE(change_the_root_after_opening)
{
	struct device d = open_device();
	union ibv_gid gid;
	IN_CHILD(enter_empty_root(); become_nobody(); use_inherited(&d));
	enter_empty_root();
	MUST(ibv_query_gid(d.context, 1, GID_INDEX, &gid) == 0 && memcmp(&gid, &d.gid, sizeof(gid)) == 0);
	copy_on_new_qps(&d);
}
