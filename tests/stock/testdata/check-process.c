// What a process does around its RDMA descriptors: threads, fork, exec, dup and close.

#include "check.h"

#include <dirent.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

static int count_entries(const char *path)
{
	int n = 0;
	DIR *dir = opendir(path);
	MUST(dir);
	for (struct dirent *entry; (entry = readdir(dir));)
		n += entry->d_name[0] != '.';
	closedir(dir);
	return n;
}

static void use(struct device *d)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(d->context);
	struct ibv_cq *cq = channel ? ibv_create_cq(d->context, 8, NULL, channel, 0) : NULL;
	MUST(cq);
	struct pair p = new_pair(d, cq);
	uint64_t words[2] = {p.a->qp_num, 0};
	struct ibv_mr *mr = ibv_reg_mr(d->pd, words, sizeof(words), ALL_ACCESS);
	MUST(mr && ibv_req_notify_cq(cq, 0) == 0);
	MUST(transfer(p.a, IBV_WR_RDMA_WRITE, &words[0], mr->lkey, &words[1], mr->rkey, 8) == IBV_WC_SUCCESS);
	MUST(words[1] == p.a->qp_num && readable(channel->fd, -1));
	destroy_pair(p);
	MUST(ibv_dereg_mr(mr) == 0 && ibv_destroy_cq(cq) == 0 && ibv_destroy_comp_channel(channel) == 0);
}

static void use_own_device(void)
{
	struct device d = open_device();
	use(&d);
	close_device(&d);
}

static void *busy(void *shared)
{
	for (int i = 0; i < 10; i++) {
		use(shared);
		use_own_device();
		rdma_destroy_event_channel(rdma_create_event_channel());
	}
	return NULL;
}

static void threads(void)
{
	int before = count_entries("/proc/self/fd");
	struct device d = open_device();
	pthread_t workers[4];
	for (size_t i = 0; i < COUNT(workers); i++)
		MUST(pthread_create(&workers[i], NULL, busy, &d) == 0);
	for (size_t i = 0; i < COUNT(workers); i++)
		MUST(pthread_join(workers[i], NULL) == 0);
	close_device(&d);
	MUST(count_entries("/proc/self/fd") == before);
}

static void fork_and_exec(void)
{
	int before = count_entries("/proc/self/fd");
	struct device d = open_device();
	struct pair p = new_pair(&d, d.cq);
	pid_t pid = fork();
	if (pid == 0) {
		use(&d);
		use_own_device();
		ibv_close_device(d.context);
		_exit(0);
	}
	await_child(pid);
	MUST(post_empty(p.a, IBV_WR_RDMA_WRITE, 2) == 0);
	next_success(d.cq, 2);
	destroy_pair(p);

	// A child of vfork shares the library's memory.
	pid = vfork();
	if (pid == 0) {
		closefrom(3);
		_exit(0);
	}
	await_child(pid);

	char script[64];
	snprintf(script, sizeof(script), "test $(ls /proc/self/fd | wc -l) = %d", before);
	MUST(posix_spawn(&pid, "/bin/sh", NULL, NULL, (char *[]){"sh", "-c", script, NULL}, environ) == 0);
	await_child(pid);
	use(&d);
	close_device(&d);
}

static void expect_plain_file(int fd)
{
	char got[8] = "";
	MUST(write(fd, "12345678", 8) == 8 && pread(fd, got, 8, 0) == 8 && memcmp(got, "12345678", 8) == 0);
	MUST(close(fd) == 0);
}

static void dup_and_close(void)
{
	struct device d = open_device();
	int *fd = &d.context->cmd_fd;
	for (int way = 0; way < 4; way++) {
		int old = *fd;
		*fd = way == 0 ? dup(old) : way == 1 ? dup2(old, 100) : way == 2 ? dup3(old, 101, O_CLOEXEC) : fcntl(old, F_DUPFD, 110);
		MUST(*fd >= 0);
		// The old number must become an ordinary file, however it is closed.
		int plain = memfd_create("plain", 0);
		if (way == 0)
			MUST(close(old) == 0);
		if (way == 1)
			MUST(close_range(old, old, 0) == 0);
		if (way == 2)
			MUST(syscall(SYS_close, old) == 0);
		MUST((way == 3 ? dup2(plain, old) : syscall(SYS_dup3, plain, old, 0)) == old && close(plain) == 0);
		expect_plain_file(old);
		use(&d);
	}
	// Closing all that the program does not know of leaves the device working.
	for (int other = 111; other < 1024; other++)
		close(other);
	closefrom(111);
	use(&d);
	close_device(&d);
}

static struct rdma_cm_id *listen_on(struct rdma_event_channel *channel, int port)
{
	struct rdma_cm_id *id;
	struct sockaddr_in any = {.sin_family = AF_INET, .sin_port = htons(port)};
	MUST(channel && rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) == 0);
	MUST(rdma_bind_addr(id, (struct sockaddr *)&any) == 0 && rdma_listen(id, 1) == 0);
	return id;
}

static void *wait_for_cm_event(void *channel)
{
	struct rdma_cm_event *event;
	MUST(rdma_get_cm_event(channel, &event) == -1);
	return (void *)(intptr_t)errno;
}

static void cm_channel(void)
{
	// A port is free as soon as its channel is closed.
	for (int i = 0; i < 20; i++) {
		struct rdma_event_channel *channel = rdma_create_event_channel();
		listen_on(channel, 7000);
		rdma_destroy_event_channel(channel);
	}
	struct rdma_event_channel *channel = rdma_create_event_channel();
	MUST(channel && fcntl(channel->fd, F_SETFL, O_NONBLOCK) == 0 && !readable(channel->fd, 0));
	MUST(wait_for_cm_event(channel) == (void *)EAGAIN);
	rdma_destroy_event_channel(channel);
}

static _Atomic pid_t waiter_id;

static void *announce_and_wait(void *channel)
{
	waiter_id = gettid();
	return wait_for_cm_event(channel);
}

static void await_system_call(pid_t thread, long number)
{
	char path[64];
	snprintf(path, sizeof(path), "/proc/self/task/%d/syscall", thread);
	for (long now = -1; now != number; usleep(1000)) {
		FILE *file = fopen(path, "r");
		MUST(file && fscanf(file, "%ld", &now) != EOF);
		fclose(file);
	}
}

// A thread that waits for an event holds up no command, sleeps on if its channel is closed, and can be cancelled.
static void cm_waiter(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	pthread_t waiter;
	void *result;
	MUST(channel && pthread_create(&waiter, NULL, announce_and_wait, channel) == 0);
	while (!waiter_id)
		usleep(1000);
	await_system_call(waiter_id, SYS_recvfrom);
	listen_on(channel, 7000);
	MUST(close(channel->fd) == 0);
	await_system_call(waiter_id, SYS_recvfrom);
	MUST(pthread_cancel(waiter) == 0 && pthread_join(waiter, &result) == 0 && result == PTHREAD_CANCELED);
	listen_on(rdma_create_event_channel(), 7000); // the waiter held the last reference
}

static void *wait_for_cq_event(void *channel)
{
	struct ibv_cq *cq;
	void *context;
	MUST(ibv_get_cq_event(channel, &cq, &context) == -1);
	return (void *)(intptr_t)errno;
}

// The test ends the daemon after "ready".
static void daemon_ends(void)
{
	const rlim_t less_than_the_ring_file = 1 << 30;
	MUST(setrlimit(RLIMIT_AS, &(struct rlimit){less_than_the_ring_file, less_than_the_ring_file}) == 0);
	struct device d = open_device();
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct pair p = new_pair(&d, d.cq);
	post_receive(p.a, 1);
	MUST(post_empty(p.a, IBV_WR_SEND, 2) == 0); // waits for a receive that never comes
	pthread_t waiters[2];
	MUST(pthread_create(&waiters[0], NULL, wait_for_cm_event, channel) == 0);
	MUST(pthread_create(&waiters[1], NULL, wait_for_cq_event, d.channel) == 0);
	puts("ready");

	struct ibv_wc first = next_completion(d.cq), second = next_completion(d.cq);
	MUST(first.status == IBV_WC_WR_FLUSH_ERR && second.status == IBV_WC_WR_FLUSH_ERR);
	MUST(first.wr_id + second.wr_id == 3 && first.qp_num == p.a->qp_num);
	await_event(&d, IBV_EVENT_DEVICE_FATAL);
	struct ibv_async_event event;
	MUST(ibv_get_async_event(d.context, &event) == -1 && errno == EIO);
	for (size_t i = 0; i < COUNT(waiters); i++) {
		void *error;
		MUST(pthread_join(waiters[i], &error) == 0 && error == (void *)EIO);
	}
	post_receive(p.b, 3);
	MUST(next_completion(d.cq).wr_id == 3);
	MUST(post_empty(p.a, IBV_WR_SEND, 4) == EIO && ibv_destroy_qp(p.a) == EIO && !ibv_alloc_pd(d.context));
	MUST(ibv_close_device(d.context) == 0);
}

// From here on, any other system call of this thread kills the process.
static void allow_only_exit_and(int number)
{
	struct sock_filter filter[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 1, 0),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
	};
	MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
	MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(filter), filter}) == 0);
}

static void event_costs_one_read(void)
{
	struct device d = open_device();
	struct pair p = new_pair(&d, d.cq);
	MUST(ibv_req_notify_cq(d.cq, 0) == 0 && post_empty(p.a, IBV_WR_RDMA_WRITE, 0) == 0);
	allow_only_exit_and(SYS_read);
	struct ibv_cq *cq;
	void *context;
	MUST(ibv_get_cq_event(d.channel, &cq, &context) == 0 && cq == d.cq);
	_exit(0);
}

// A completion channel's number becomes an ordinary file's, even if no hook saw it close.
static void channel_closed_unseen(void)
{
	struct device d = open_device();
	struct ibv_comp_channel *channel = ibv_create_comp_channel(d.context);
	int plain = memfd_create("plain", 0);
	MUST(channel && pwrite(plain, "a", 1, 0) == 1 && syscall(SYS_dup3, plain, channel->fd, 0) == channel->fd);
	char got[8];
	MUST(read(channel->fd, got, sizeof(got)) == 1 && got[0] == 'a' && read(channel->fd, got, sizeof(got)) == 0);
	MUST(close(plain) == 0 && ibv_destroy_comp_channel(channel) == 0);
	use(&d);
	close_device(&d);
}

// With the daemon stopped, a worker once woken stays awake.
static void posts_without_system_calls(void)
{
	struct device d = open_device();
	struct pair p = new_pair(&d, d.cq);
	await_stopped_daemon();
	MUST(post_empty(p.a, IBV_WR_RDMA_WRITE, 0) == 0);
	allow_only_exit_and(SYS_exit_group);
	struct ibv_wc wc;
	for (int i = 0; i < 100; i++) {
		MUST(post_empty(p.a, IBV_WR_RDMA_WRITE, 0) == 0 && ibv_req_notify_cq(d.cq, 0) == 0);
		MUST(ibv_poll_cq(d.cq, 1, &wc) == 0);
		post_receive(p.b, 0);
	}
	_exit(0);
}

static bool pages_are_shared(void)
{
	char line[512];
	bool found = false;
	FILE *maps = fopen("/proc/self/maps", "r");
	while (fgets(line, sizeof(line), maps))
		found |= strstr(line, "roced-pages") && line[strcspn(line, " ") + strlen(" rw-")] == 's';
	fclose(maps);
	return found;
}

// For rocectl run --share-pages.
static void shared_pages(void)
{
	enum { SIZE = 1 << 20, HALF = SIZE / 2 - 100 };
	struct device d = open_device();
	struct pair p = new_pair(&d, d.cq);
	char *low = new_pages(SIZE) + 100, *high = low + HALF; // the ends are parts of pages
	for (int i = 0; i < HALF; i++)
		low[i] = (char)(i % 251 + 1);
	struct ibv_mr *mr = ibv_reg_mr(d.pd, low, 2 * HALF, ALL_ACCESS);
	struct ibv_mr *inner = ibv_reg_mr(d.pd, high, HALF, ALL_ACCESS);
	MUST(mr && inner && pages_are_shared() && low[HALF - 1] == (char)((HALF - 1) % 251 + 1));
	MUST(transfer(p.a, IBV_WR_RDMA_WRITE, low, mr->lkey, high, inner->rkey, HALF) == IBV_WC_SUCCESS);
	MUST(memcmp(low, high, HALF) == 0);

	pid_t pid = fork();
	if (pid == 0) {
		MUST(!pages_are_shared() && memcmp(low, high, HALF) == 0);
		memset(low, 0, HALF);
		_exit(0);
	}
	await_child(pid);
	MUST(ibv_dereg_mr(mr) == 0 && pages_are_shared());
	MUST(ibv_dereg_mr(inner) == 0 && !pages_are_shared());
	MUST(memcmp(low, high, HALF) == 0 && !memchr(low, 0, HALF));

	// With a second thread, which could write during the move, pages stay where they are.
	pthread_t other;
	MUST(pthread_create(&other, NULL, wait_for_cq_event, d.channel) == 0);
	MUST(ibv_reg_mr(d.pd, low, 2 * HALF, ALL_ACCESS) && !pages_are_shared());
}

static void *idle(void *nothing)
{
	pause();
	return nothing;
}

// Shared pages are moved and grown, and become private again while a second thread runs.
static void shared_pages_move(void)
{
	enum { SIZE = 1 << 20 };
	struct device d = open_device();
	char *pages = memset(new_pages(SIZE), 1, SIZE);
	struct ibv_mr *mr = ibv_reg_mr(d.pd, pages, SIZE, ALL_ACCESS);
	MUST(mr && pages_are_shared());
	pages = mremap(pages, SIZE, 2 * SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, new_pages(2 * SIZE));
	MUST(pages != MAP_FAILED && pages[SIZE - 1] == 1 && pages[2 * SIZE - 1] == 0);
	pid_t pid = fork();
	if (pid == 0)
		_exit(++pages[0] != 2);
	await_child(pid);

	pthread_t other;
	MUST(pthread_create(&other, NULL, idle, NULL) == 0);
	MUST(ibv_dereg_mr(mr) == 0 && !pages_are_shared());
	pages = mremap(pages, 2 * SIZE, 4 * SIZE, MREMAP_MAYMOVE);
	MUST(pages != MAP_FAILED && pages[0] == 1 && ++pages[4 * SIZE - 1] == 1);
	MUST(madvise(pages, PAGE, MADV_DONTNEED) == 0 && pages[0] == 0 && pages[PAGE] == 1);
}

int main(int, char **argv)
{
	static const struct check checks[] = {
		{"threads", threads}, {"fork-and-exec", fork_and_exec}, {"dup-and-close", dup_and_close},
		{"cm-channel", cm_channel}, {"daemon-ends", daemon_ends}, {"shared-pages", shared_pages},
		{"shared-pages-move", shared_pages_move},
		{"cm-waiter", cm_waiter}, {"posts-without-system-calls", posts_without_system_calls},
		{"event-costs-one-read", event_costs_one_read}, {"channel-closed-unseen", channel_closed_unseen},
	};
	return run_checks(argv + 1, checks, COUNT(checks));
}
