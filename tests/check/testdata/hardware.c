// Programs that work on roced, and would not on a NIC; and their correct neighbours.

#include <malloc.h>
#include <pthread.h>
#include <sys/resource.h>

#include "rig.h"

static void map_anew(void *start, int flags)
{
	MUST(mmap(start, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0) == start);
}

PROGRAM(unmapped_send)
{
	connect_both();
	MUST(munmap(a.mr->addr, PAGE) == 0); // place
	SEND(a.qp, WRITE(a.mr, b.mr, 8)); // error stale-memory was unmapped
	SUCCEEDS(a);
}

PROGRAM(unmapped_and_mapped_again)
{
	connect_both();
	MUST(munmap(a.mr->addr, PAGE) == 0); // place
	map_anew(a.mr->addr, MAP_FIXED_NOREPLACE);
	SEND(a.qp, WRITE(a.mr, b.mr, 2000)); // error stale-memory
	SUCCEEDS(a);
}

PROGRAM(remote_write_to_memory_mapped_anew)
{
	connect_both();
	MUST(mmap(b.mr->addr, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == b.mr->addr); // error stale-memory R_Key .* mapped anew
	SEND(a.qp, WRITE(a.mr, b.mr, 8));
	SUCCEEDS(a);
}

PROGRAM(dropped_pages)
{
	connect_both();
	MUST(madvise(b.mr->addr, PAGE, MADV_DONTNEED) == 0); // place
	RECEIVE(b.qp, receive_of(b.mr, 8)); // error stale-memory MADV_DONTNEED
}

PROGRAM(freed_send)
{
	connect_both();
	struct ibv_mr *mr = ibv_reg_mr(pd, malloc(2000), 2000, LOCAL);
	free(mr->addr); // place
	SEND(a.qp, WRITE(mr, b.mr, 2000)); // error stale-memory freed
	SUCCEEDS(a);
}

PROGRAM(freed_while_posted)
{
	connect_both();
	struct ibv_mr *mr = ibv_reg_mr(pd, malloc(2000), 2000, LOCAL);
	struct ibv_recv_wr *wr = receive_of(mr, 1000);
	wr->sg_list->addr += 500; // clear of the allocator's own words
	RECEIVE(b.qp, wr); // error stale-memory freed
	free(mr->addr); // place
	SEND(a.qp, send_of(a.mr, 8));
	SUCCEEDS(b);
}

PROGRAM(remote_read_of_freed_memory)
{
	connect_both();
	struct ibv_mr *mr = ibv_reg_mr(pd, malloc(2000), 2000, ALL);
	free(mr->addr); // error stale-memory freed
	SEND(a.qp, READ(a.mr, mr, 8));
	SUCCEEDS(a);
}

// The mistake of a cache of registrations that does not hear of free.
PROGRAM(large_block_freed_and_allocated_again)
{
	enum { LARGE = 1 << 20 };
	connect_both();
	mallopt(M_MMAP_THRESHOLD, LARGE / 2);
	struct ibv_mr *mr = ibv_reg_mr(pd, malloc(LARGE), LARGE, LOCAL);
	free(mr->addr); // place
	void *volatile again = malloc(LARGE);
	MUST(again);
	SEND(a.qp, WRITE(mr, b.mr, 2000)); // error stale-memory which unmapped it
	outcome(a.cq);
}

PROGRAM(small_block_freed_and_allocated_again)
{
	connect_both();
	struct ibv_mr *mr = ibv_reg_mr(pd, malloc(1000), 1000, ALL);
	volatile uintptr_t address = (uintptr_t)mr->addr;
	free(mr->addr);
	void *volatile again = malloc(1000);
	MUST((uintptr_t)again == address);
	SEND(a.qp, WRITE(mr, b.mr, 1000));
	SUCCEEDS(a);
	SEND(a.qp, WRITE(a.mr, mr, 1000));
	SUCCEEDS(a);
}

PROGRAM(other_part_unmapped)
{
	connect_both();
	MUST(munmap((char *)a.mr->addr + PAGE, PAGE) == 0 && munmap((char *)b.mr->addr + PAGE, PAGE) == 0);
	SEND(a.qp, WRITE(a.mr, b.mr, PAGE));
	SUCCEEDS(a);
}

PROGRAM(on_demand_memory_mapped_anew)
{
	connect_both();
	struct ibv_mr *mr = ibv_reg_mr(pd, pages(PAGE), PAGE, ALL | IBV_ACCESS_ON_DEMAND);
	MUST(mr);
	map_anew(mr->addr, MAP_FIXED);
	SEND(a.qp, WRITE(mr, b.mr, 8));
	SUCCEEDS(a);
}

PROGRAM(shared_pages_dropped)
{
	connect_both();
	struct ibv_mr *mr = ibv_reg_mr(pd, mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0), PAGE, ALL);
	MUST(madvise(mr->addr, PAGE, MADV_DONTNEED) == 0);
	SEND(a.qp, WRITE(mr, b.mr, 8));
	SUCCEEDS(a);
}

static struct ibv_send_wr *unsignalled(struct ibv_send_wr *wr)
{
	wr->send_flags = 0;
	return wr;
}

PROGRAM(never_signalled)
{
	connect_both();
	for (int i = 0; i < 16; i++) {
		while (TRY_SEND(a.qp, unsignalled(WRITE(a.mr, b.mr, 8))) != 0) // error send-queue-overrun 15 unsignalled
			usleep(100); // maybe queue-full
	}
}

PROGRAM(signalled_just_often_enough)
{
	connect_both();
	for (int round = 0; round < 10; round++) {
		for (int i = 0; i < 14; i++)
			SEND(a.qp, unsignalled(WRITE(a.mr, b.mr, 8)));
		SEND(a.qp, WRITE(a.mr, b.mr, 8));
		SUCCEEDS(a);
	}
}

PROGRAM(more_reads_than_the_peer_allows)
{
	b.attr.max_dest_rd_atomic = 2;
	connect_both();
	SEND(a.qp, READ(a.mr, b.mr, 8));
	SEND(a.qp, READ(a.mr, b.mr, 8));
	SEND(a.qp, READ(a.mr, b.mr, 8)); // error read-depth 3 READs .* is 2
	SUCCEEDS(a); // maybe read-depth
}

PROGRAM(reads_one_at_a_time)
{
	enum { LONG = 1 << 20 };
	b.attr.max_dest_rd_atomic = 1;
	connect_both();
	struct ibv_mr *to = ibv_reg_mr(pd, pages(LONG), LONG, ALL);
	struct ibv_mr *from = ibv_reg_mr(pd, pages(LONG), LONG, ALL);
	for (int i = 0; i < 3; i++) {
		SEND(a.qp, READ(to, from, LONG));
		SUCCEEDS(a);
	}
}

PROGRAM(read_where_the_peer_allows_none)
{
	b.attr.max_dest_rd_atomic = 0;
	connect_both();
	SEND(a.qp, READ(a.mr, b.mr, 8)); // error read-depth max_dest_rd_atomic \(0\)
	FAILS(a, REM_INV_REQ_ERR); // peer read-depth
}

PROGRAM(atomic_with_no_depth)
{
	a.attr.max_rd_atomic = 0;
	connect_both();
	SEND(a.qp, rdma_of(IBV_WR_ATOMIC_FETCH_AND_ADD, a.mr, b.mr, 8)); // error read-depth max_rd_atomic is 0
	SUCCEEDS(a);
}

PROGRAM(short_buffer_changed)
{
	connect_both();
	RECEIVE(b.qp, receive_of(b.mr, 8));
	SEND(a.qp, send_of(a.mr, 8)); // error buffer-changed 8 bytes
	*(volatile char *)a.mr->addr = 1;
	SUCCEEDS(b);
	SUCCEEDS(a);
}

PROGRAM(repeated_write_changed)
{
	connect_both();
	for (int i = 0; i < 2; i++)
		SEND(a.qp, WRITE(a.mr, b.mr, PAGE)); // warning buffer-changed two WRITEs to one address
	*(volatile char *)a.mr->addr = 1;
	SUCCEEDS(a);
	SUCCEEDS(a);
}

PROGRAM(unsignalled_buffer_used_again)
{
	connect_both();
	SEND(a.qp, unsignalled(WRITE(a.mr, b.mr, 4 * PAGE))); // error buffer-changed
	((volatile char *)a.mr->addr)[2 * PAGE + 1] = 1;
	struct ibv_send_wr *next = WRITE(a.mr, b.mr, PAGE);
	next->wr.rdma.remote_addr += PAGE;
	SEND(a.qp, next);
	SUCCEEDS(a);
}

PROGRAM(inline_buffer_changed)
{
	connect_both();
	struct ibv_send_wr *wr = WRITE(a.mr, b.mr, 8);
	wr->send_flags |= IBV_SEND_INLINE;
	SEND(a.qp, wr);
	*(volatile char *)a.mr->addr = 1;
	SUCCEEDS(a);
}

PROGRAM(reply_lands_in_the_send_buffer)
{
	connect_both();
	RECEIVE(a.qp, receive_of(a.mr, 8));
	RECEIVE(b.qp, receive_of(b.mr, 8));
	SEND(a.qp, send_of(a.mr, 8));
	SUCCEEDS(b);
	*(volatile char *)b.mr->addr = 1;
	SEND(b.qp, send_of(b.mr, 8));
	SUCCEEDS(b);
	SUCCEEDS(a);
	SUCCEEDS(a);
}

PROGRAM(buffer_used_again_after_the_peer_has_written)
{
	connect_both();
	RECEIVE(b.qp, receive_of(b.mr, 8));
	SEND(a.qp, send_of(a.mr, 8));
	SUCCEEDS(b);
	struct ibv_mr *flag = ibv_reg_mr(pd, pages(PAGE), PAGE, ALL);
	SEND(b.qp, WRITE(b.mr, flag, 8));
	SUCCEEDS(b);
	*(volatile char *)a.mr->addr = 1;
	SUCCEEDS(a);
}

PROGRAM(fenced_send_of_what_was_read)
{
	connect_both();
	memset(b.mr->addr, 1, PAGE);
	SEND(a.qp, unsignalled(READ(a.mr, b.mr, PAGE)));
	struct ibv_send_wr *wr = WRITE(a.mr, b.mr, PAGE);
	wr->send_flags |= IBV_SEND_FENCE;
	SEND(a.qp, wr);
	SUCCEEDS(a);
}

PROGRAM(iova_at_another_offset)
{
	char *start = pages(PAGE);
	ibv_reg_mr_iova(pd, start + 8, 100, 0x10000, LOCAL); // error iova-offset offset 0 .* at 8
	MUST(ibv_reg_mr_iova(pd, start + 8, 100, 0x10008, LOCAL));
}

PROGRAM(past_the_locked_memory_limit)
{
	MUST(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){64 << 10, 64 << 10}) == 0);
	void *start = pages(32 << 10);
	MUST(ibv_dereg_mr(ibv_reg_mr(pd, start, 32 << 10, LOCAL)) == 0);
	MUST(ibv_reg_mr(pd, start, 32 << 10, LOCAL));
	MUST(ibv_reg_mr(pd, start, 1, LOCAL)); // error memlock 68 KiB .* 64 KiB
}

PROGRAM(many_sges)
{
	struct ibv_qp_init_attr *init = qp_init(a.cq, IBV_QPT_RC);
	init->cap.max_send_sge = 31;
	MUST(ibv_create_qp(pd, init)); // warning beyond-nic max_send_sge of 31
}

PROGRAM(much_inline)
{
	struct ibv_qp_init_attr *init = qp_init(a.cq, IBV_QPT_RC);
	init->cap.max_inline_data = 512;
	MUST(ibv_create_qp(pd, init)); // warning beyond-nic max_inline_data of 512
}

PROGRAM(deep_reads)
{
	raise_to(&a, IBV_QPS_RTR);
	a.attr.qp_state = IBV_QPS_RTS;
	a.attr.max_rd_atomic = 64;
	MUST(ibv_modify_qp(a.qp, &a.attr, TO_RTS) == 0); // warning beyond-nic max_rd_atomic of 64
}

PROGRAM(read_depth_from_the_device)
{
	struct ibv_device_attr device;
	MUST(ibv_query_device(context, &device) == 0);
	a.attr.max_rd_atomic = a.attr.max_dest_rd_atomic = device.max_qp_rd_atom;
	raise_to(&a, IBV_QPS_RTS);
}

static void *post_wrongly(void *unused);

PROGRAM(in_a_thread)
{
	pthread_t thread;
	MUST(pthread_create(&thread, NULL, post_wrongly, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

static void *post_wrongly(void *unused)
{
	MUST(TRY_RECEIVE(a.qp, receive_of(a.mr, 8)) == EINVAL); // error post-refused RESET
	return unused;
}

PROGRAM(in_a_child)
{
	pid_t child = fork();
	if (child == 0) {
		struct ibv_context *own = ibv_open_device(ibv_get_device_list(NULL)[0]);
		MUST(!ibv_reg_mr(ibv_alloc_pd(own), NULL, PAGE, LOCAL)); // error not-mapped
		_exit(0);
	}
	int status;
	MUST(waitpid(child, &status, 0) == child && status == 0);
}
