// Programs for the tests that need more than one run of one program.

#include "rig.h"

PROGRAM(endless_rnr)
{
	connect_both();
	SEND(a.qp, send_of(a.mr, 8)); // endless RNR
	pause();
}

PROGRAM(endless_wait_for_rtr)
{
	a.attr.timeout = 0;
	raise_to(&a, IBV_QPS_RTS);
	SEND(a.qp, send_of(a.mr, 8)); // endless wait
	pause();
}

PROGRAM(repeats)
{
	for (int i = 0; i < 100; i++)
		MUST(TRY_SEND(a.qp, send_of(a.mr, 8)) == EINVAL);
	if (arguments[0])
		exit(atoi(arguments[0]));
}

// With an argument, it closes the device.
PROGRAM(leaks)
{
	for (struct end *end = &a; end; end = end == &a ? &b : NULL)
		MUST(ibv_destroy_qp(end->qp) == 0 && ibv_destroy_cq(end->cq) == 0 && ibv_dereg_mr(end->mr) == 0);
	MUST(ibv_dealloc_pd(pd) == 0);
	for (int i = 0; i < 3; i++)
		MUST(ibv_create_cq(context, 1, NULL, NULL, 0)); // the leaked CQs
	if (arguments[0])
		MUST(ibv_close_device(context) == 0);
}

static void branch_on(const char *byte)
{
	if (*(const volatile char *)byte == 42)
		puts("42");
}

// With an argument, it also reads a byte that nothing has filled.
PROGRAM(uses_received_data)
{
	connect_both();
	struct ibv_mr *received = ibv_reg_mr(pd, malloc(100), 100, LOCAL);
	struct ibv_mr *fetched = ibv_reg_mr(pd, malloc(100), 100, LOCAL);
	struct ibv_mr *written = ibv_reg_mr(pd, malloc(100), 100, ALL);
	RECEIVE(b.qp, receive_of(received, 100));
	SEND(a.qp, READ(fetched, b.mr, 50));
	SEND(a.qp, WRITE(a.mr, written, 50));
	SEND(a.qp, send_of(a.mr, 50));
	for (int i = 0; i < 3; i++)
		SUCCEEDS(a);
	SUCCEEDS(b);
	branch_on((char *)received->addr + 49);
	branch_on((char *)fetched->addr + 49);
	branch_on((char *)written->addr + 49);
	if (arguments[0])
		branch_on((char *)received->addr + 50);
}

// The region begins before the block, so it takes a sanitizer to tell that the free concerns it.
static struct ibv_mr *freed_inside_a_region(void)
{
	char *block = malloc(1000);
	struct ibv_mr *mr = ibv_reg_mr(pd, block - 8, 1008, ALL);
	mr->addr = block;
	free(mr->addr); // the free
	return mr;
}

PROGRAM(local_use_after_free)
{
	connect_both();
	SEND(a.qp, WRITE(freed_inside_a_region(), b.mr, 8)); // the local use
	SUCCEEDS(a);
}

PROGRAM(remote_use_after_free)
{
	connect_both();
	SEND(a.qp, WRITE(a.mr, freed_inside_a_region(), 8));
	SUCCEEDS(a);
}

struct card {
	union ibv_gid gid;
	uint32_t qpn;
	struct ibv_mr mr;
};

static void put_card(const char *folder, const char *name, const struct card *card)
{
	char path[300];
	char draft[310];
	snprintf(path, sizeof(path), "%s/%s", folder, name);
	snprintf(draft, sizeof(draft), "%s.draft", path);
	FILE *file = fopen(draft, "w");
	MUST(file && fwrite(card, sizeof(*card), 1, file) == 1 && fclose(file) == 0 && rename(draft, path) == 0);
}

static struct card get_card(const char *folder, const char *name)
{
	char path[300];
	snprintf(path, sizeof(path), "%s/%s", folder, name);
	FILE *file;
	while (!(file = fopen(path, "r")))
		usleep(1000);
	struct card card;
	MUST(fread(&card, sizeof(card), 1, file) == 1 && fclose(file) == 0);
	return card;
}

// Connects to the QP of a card.
static void meet(const struct card *peer)
{
	a.attr.ah_attr.grh.dgid = peer->gid;
	a.attr.dest_qp_num = peer->qpn;
	raise_to(&a, IBV_QPS_RTS);
}

// The two take a folder through which they meet. The server allows less than the client writes.
// With a second argument it allows enough, but has ended, and only a child keeps its device open.
PROGRAM(server)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, pages(PAGE), arguments[1] ? PAGE : 100, ALL); // the server's region
	struct card client = get_card(arguments[0], "client");
	struct card own = {a.attr.ah_attr.grh.dgid, a.qp->qp_num, *mr};
	meet(&client);
	pid_t server = getpid();
	if (arguments[1] && fork() > 0)
		_exit(0);
	while (getppid() == server)
		usleep(1000);
	put_card(arguments[0], "server", &own);
	get_card(arguments[0], "done");
}

PROGRAM(client)
{
	put_card(arguments[0], "client", &(struct card){a.attr.ah_attr.grh.dgid, a.qp->qp_num, *a.mr});
	struct card server = get_card(arguments[0], "server");
	meet(&server);
	SEND(a.qp, WRITE(a.mr, &server.mr, 101)); // the client's WRITE
	MUST(outcome(a.cq) == (arguments[1] ? IBV_WC_RETRY_EXC_ERR : IBV_WC_REM_ACCESS_ERR));
	put_card(arguments[0], "done", &server);
}
