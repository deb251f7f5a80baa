// Registration, and the ways in which bytes reach registered memory.

#include "memory.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <linux/userfaultfd.h>
#include <stddef.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>

static bool resident(void *pages)
{
	unsigned char present[SIZE / PAGE];
	MUST(mincore(pages, SIZE, present) == 0);
	return all_are((char *)present, 1, sizeof(present));
}

static void registration_faults_in(void)
{
	start();
	char *first = new_pages(SIZE), *second = new_pages(SIZE), *lazy = new_pages(SIZE);
	struct ibv_mr *mr = must_register(first, SIZE, ALL_ACCESS);
	MUST(resident(first) && ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, second, SIZE, 0) == 0 && resident(second));
	MUST(madvise(lazy, SIZE, MADV_NOHUGEPAGE) == 0 && madvise(lazy, SIZE, MADV_DONTNEED) == 0);
	MUST(must_register(lazy, SIZE, ALL_ACCESS | IBV_ACCESS_ON_DEMAND) && !resident(lazy));

	// libfabric's cache watches its regions like this, and serves no faults.
	int watch = (int)syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY);
	MUST(watch >= 0 && ioctl(watch, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API}) == 0);
	MUST(ioctl(watch, UFFDIO_REGISTER, &(struct uffdio_register){{(uintptr_t)second, SIZE}, UFFDIO_REGISTER_MODE_MISSING, 0}) == 0);
	peer_writes(mr->rkey, second, 'w', SIZE);

	char *past_the_end = mmap(NULL, SIZE, RW, MAP_SHARED, memfd_create("empty", 0), 0);
	MUST(!ibv_reg_mr(d.pd, past_the_end, SIZE, 0) && errno == EFAULT);
	MUST(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, past_the_end, SIZE, 0) == IBV_REREG_MR_ERR_CMD && errno == EFAULT);
	peer_writes(mr->rkey, second, 'x', SIZE);
	MUST(all_are(second, 'x', SIZE));

	mr = must_register(mmap(NULL, SIZE, PROT_READ, PRIVATE, -1, 0), SIZE, 0);
	MUST(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, ALL_ACCESS) == IBV_REREG_MR_ERR_CMD && errno == EFAULT);
	size_t vast = (size_t)1 << 44;
	MUST(!ibv_reg_mr(d.pd, mmap(NULL, vast, RW, PRIVATE | MAP_NORESERVE, -1, 0), vast, ALL_ACCESS) && errno == EFAULT);
}

static void long_writes(void)
{
	enum { OFFSET = 100 };
	start();
	char *pages = new_pages(SIZE);
	peer_writes(must_register(pages, SIZE, ALL_ACCESS)->rkey, pages + OFFSET, 'w', SIZE - OFFSET);
	MUST(all_are(pages, 0, OFFSET) && all_are(pages + OFFSET, 'w', SIZE - OFFSET));
}

// Payloads that share pages, and are too long for the post to copy.
static void neighbours(void)
{
	enum { LENGTH = 512, WRITES = SIZE / LENGTH };
	start();
	char *pages = new_pages(SIZE);
	uint32_t key = must_register(pages, SIZE, ALL_ACCESS)->rkey;
	struct ibv_sge lists[WRITES];
	struct ibv_send_wr chain[WRITES], *bad;
	for (int i = 0; i < WRITES; i++) {
		lists[i] = (struct ibv_sge){(uintptr_t)memset(mine + i * LENGTH, i + 1, LENGTH), LENGTH, my_mr->lkey};
		chain[i] = (struct ibv_send_wr){.next = i + 1 < WRITES ? &chain[i + 1] : NULL, .sg_list = &lists[i], .num_sge = 1,
						.opcode = IBV_WR_RDMA_WRITE, .wr.rdma = {(uintptr_t)pages + i * LENGTH, key}};
	}
	chain[WRITES - 1].send_flags = IBV_SEND_SIGNALED;
	MUST(ibv_post_send(p.a, chain, &bad) == 0);
	next_success(d.cq, 0);
	MUST(memcmp(pages, mine, SIZE) == 0);
}

static void among_many_mappings(void)
{
	start();
	for (int i = 0; i < 2000; i++)
		MUST(mmap(NULL, PAGE, i % 2 ? PROT_READ : PROT_NONE, PRIVATE, -1, 0) != MAP_FAILED);
	for (int i = 0; i < 100; i++)
		MUST(ibv_dereg_mr(must_register(mine, PAGE, ALL_ACCESS)) == 0);
}

// Two processes add to a word of the first System V segment of a new IPC namespace, whose inode is 0.
static void system_v_atomics(void)
{
	enum { ROUNDS = 1500, AT_ONCE = 32 };
	uint64_t *word = (void *)segment();
	pid_t other = fork();
	start();
	struct ibv_mr *mr = must_register(word, PAGE, ALL_ACCESS);
	for (int round = 0; round < ROUNDS; round++) {
		for (int i = 0; i < AT_ONCE; i++)
			post_addition(i % 2 ? p.a : p.b, mr->rkey, word);
		for (int i = 0; i < AT_ONCE; i++)
			next_success(d.cq, 0);
	}
	if (other == 0)
		_exit(0);
	await_child(other);
	MUST(*word == 2 * ROUNDS * AT_ONCE);
}

// A child polls one instruction at a time. After each, its parent counts and clears the bytes that it has stored.
static void stores_once(void)
{
	static const int lengths[] = {1, 3, 4, 8, 13, 16, 31, 64};
	char *buffer = shared_pages();
	pid_t child = fork();
	if (child == 0) {
		start();
		struct ibv_mr *mr = must_register(buffer, PAGE, ALL_ACCESS);
		struct ibv_cq *arrivals = ibv_create_cq(d.context, 8, NULL, NULL, 0);
		p = connect_pair(&d, new_qp(&d, d.cq, NULL), new_qp(&d, arrivals, NULL));
		MUST(ptrace(PTRACE_TRACEME, 0, NULL, NULL) == 0);
		for (size_t i = 0; i < COUNT(lengths); i++) {
			post_receive_into(mr->lkey, buffer, PAGE);
			MUST(transfer(p.a, IBV_WR_SEND, memset(mine, 1, PAGE), my_mr->lkey, NULL, 0, lengths[i]) == IBV_WC_SUCCESS);
			kill(getpid(), SIGUSR1);
			next_success(arrivals, 0);
			kill(getpid(), SIGUSR2);
		}
		_exit(0);
	}
	for (size_t i = 0; i < COUNT(lengths); i++) {
		int status, stores = 0;
		MUST(waitpid(child, &status, 0) == child && WSTOPSIG(status) == SIGUSR1 && all_are(buffer, 0, PAGE));
		while (ptrace(PTRACE_SINGLESTEP, child, NULL, NULL) == 0 && waitpid(child, &status, 0) == child && WSTOPSIG(status) == SIGTRAP) {
			for (int at = 0; at < lengths[i]; at++) {
				MUST(!buffer[at] || at == stores++);
				buffer[at] = 0;
			}
		}
		MUST(stores == lengths[i] && ptrace(PTRACE_CONT, child, NULL, NULL) == 0);
	}
	await_child(child);
}

// Runs a program as on a kernel before 6.11, which has no PROCMAP_QUERY.
static void exec_on_old_kernel(char **argv)
{
	struct sock_filter steps[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ioctl, 0, 3),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 0xc0686611, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOTTY),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(steps), steps}) == 0 && execvp(argv[0], argv) == 0);
}

int main(int, char **argv)
{
	static const struct check checks[] = {
		{"faults-in", registration_faults_in}, {"among-many-mappings", among_many_mappings},
		{"system-v-atomics", system_v_atomics}, {"stores-once", stores_once},
		{"long-writes", long_writes}, {"neighbours", neighbours},
	};
	if (argv[1] && strcmp(argv[1], "on-old-kernel") == 0)
		exec_on_old_kernel(argv + 2);
	return run_checks(argv + 1, checks, COUNT(checks));
}
