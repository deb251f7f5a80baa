// A region keeps its pages, as on a NIC.

#include "memory.h"

#include <malloc.h>
#include <pthread.h>

// Uses bytes that were all 'o' in every way, and leaves other values there.
static void use_old_bytes(struct ibv_mr *mr, char *old, size_t length)
{
	peer_reads(mr->rkey, old, length);
	MUST(all_are(mine, 'o', length));
	peer_writes(mr->rkey, old, 'w', length);
	peer_sends(mr->lkey, old, 's', SHORT);
	post_addition(p.a, mr->rkey, old + SHORT);
	next_success(d.cq, 0);
	MUST(transfer(p.a, IBV_WR_RDMA_WRITE, old + 8, mr->lkey, mine, my_mr->rkey, SHORT) == IBV_WC_SUCCESS);
	MUST(all_are(mine, 's', SHORT - 8) && mine[SHORT - 8] == 'x' && all_are(mine + SHORT - 7, 'w', 7));
}

// The regions' pages are the only memory of this program that is full of 'w'.
static bool any_page_is_written(void)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	char line[512], page[PAGE];
	int mem = open("/proc/self/mem", O_RDONLY);
	bool found = false;
	memset(mine, 0, SIZE);
	for (uintptr_t from, to; fgets(line, sizeof(line), maps) && sscanf(line, "%lx-%lx", &from, &to) == 2;)
		for (bool small = to - from <= 4 * SIZE; small && from < to; from += PAGE)
			found |= pread(mem, page, PAGE, from) == PAGE && all_are(page, 'w', PAGE);
	MUST(fclose(maps) == 0 && close(mem) == 0);
	return found;
}

// Each way gets memory, and then gives it back and maps other memory there.

static char *private_pages(void) { return new_pages(SIZE); }

static char *many_mappings(void)
{
	char *pages = new_pages(SIZE);
	MUST(mmap(pages + 3 * PAGE, PAGE, RW, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED);
	MUST(mmap(pages + 9 * PAGE, 2 * PAGE, RW, MAP_PRIVATE | MAP_FIXED, open("/bin/sh", O_RDONLY), 0) != MAP_FAILED);
	return pages;
}

static char *top_of_break(void) { return page_of((char *)sbrk(SIZE + 2 * PAGE) + 2 * PAGE); }

// The allocator writes its own words at the start of a block, so the region lies further in.
static char *block;
static char *inside(char *allocated) { return page_of((block = allocated) + 2 * PAGE); }

static char *large_block(void)
{
	mallopt(M_MMAP_THRESHOLD, SIZE);
	return inside(malloc(4 * SIZE));
}

static char *heap_block(void)
{
	mallopt(M_MMAP_MAX, 0);
	mallopt(M_TOP_PAD, 0);
	mallopt(M_TRIM_THRESHOLD, SIZE); // which glibc raises when a block that it mapped is freed
	return inside(malloc(4 * SIZE));
}

static void *in_thread(void *(*run)(void *), void *argument, size_t stack)
{
	pthread_attr_t attr;
	pthread_t thread;
	MUST(pthread_attr_init(&attr) == 0 && pthread_attr_setstacksize(&attr, stack) == 0);
	MUST(pthread_create(&thread, &attr, run, argument) == 0 && pthread_join(thread, &argument) == 0);
	return argument;
}

static void *allocate(void *) { return heap_block(); }
static char *threads_block(void) { return in_thread(allocate, NULL, 1 << 20); }

static void refill(char *old) { map_at(old, SIZE, MAP_FIXED_NOREPLACE); }
static void expect_zeros(char *old) { MUST(all_are(old, 0, SIZE)); }
static void by_munmap(char *old) { MUST(munmap(old, SIZE) == 0), refill(old); }
static void by_syscall(char *old) { MUST(syscall(SYS_munmap, old, SIZE) == 0), refill(old); }
static void by_fixed(char *old) { map_at(old, SIZE, MAP_FIXED); }
static void by_mremap_over(char *old) { MUST(mremap(new_pages(SIZE), SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, old) == old); }
static void by_dontneed(char *old) { MUST(madvise(old, SIZE, MADV_DONTNEED) == 0), expect_zeros(old); }
static void by_remove(char *old) { MUST(madvise(old, SIZE, MADV_REMOVE) == 0), expect_zeros(old); }
static void by_shmdt(char *old) { MUST(shmdt(old) == 0), refill(old); }
static void by_shmat(char *old) { attach(old, SHM_REMAP); }
static void by_brk(char *old) { MUST(brk(old) == 0 && sbrk(SIZE) == old), expect_zeros(old); }
static void by_free(char *old) { free(block), refill(old); }
static void by_realloc(char *old) { MUST(realloc(block, 16) == block), refill(old); }
static void by_free_in_arena(char *old) { free(block), expect_zeros(old); }

static void by_shrinking(char *old)
{
	MUST(mremap(old, SIZE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, new_pages(PAGE)) != MAP_FAILED);
	refill(old);
}

static void by_malloc_trim(char *old)
{
	void *volatile above = malloc(4 * SIZE);
	free(block);
	MUST(above && all_are(old, 'o', SIZE) && malloc_trim(0) == 1);
	expect_zeros(old);
}

// The free that shrinks the heap is that of another block.
static void by_later_free(char *old)
{
	void *volatile above = malloc(4 * SIZE);
	free(block);
	free(above);
	refill(old);
}

static void in_child(void (*run)(void))
{
	pid_t pid = fork();
	if (pid == 0) {
		run();
		_exit(0);
	}
	await_child(pid);
}

#define WAY(get, give_back) {#get " " #give_back, get, give_back}
static const struct way {
	const char *name;
	char *(*get)(void);
	void (*give_back)(char *old);
} ways[] = {
	WAY(private_pages, by_munmap), WAY(private_pages, by_syscall), WAY(private_pages, by_fixed), WAY(private_pages, by_mremap_over),
	WAY(private_pages, by_shrinking), WAY(private_pages, by_dontneed), WAY(private_pages, by_shmat), WAY(shared_pages, by_munmap),
	WAY(shared_pages, by_remove), WAY(many_mappings, by_munmap), WAY(segment, by_shmdt), WAY(top_of_break, by_brk),
	WAY(large_block, by_free), WAY(large_block, by_realloc), WAY(heap_block, by_free), WAY(heap_block, by_later_free),
	WAY(heap_block, by_malloc_trim), WAY(threads_block, by_free_in_arena),
}, *way;

static void give_back_one_way(void)
{
	start();
	MUST(ibv_dereg_mr(must_register(new_pages(SIZE), SIZE, ALL_ACCESS)) == 0);
	// These leave room in the heap for the library's records, which would otherwise lie above the block.
	void *volatile room = malloc(SIZE / 2), *volatile fence = malloc(SIZE / 2);
	free(room);
	char *old = memset(way->get(), 'o', SIZE);
	struct ibv_mr *mr = must_register(old, SIZE, ALL_ACCESS);
	way->give_back(old);
	memset(old, 'n', SIZE);
	use_old_bytes(mr, old, SIZE);
	MUST(fence && all_are(old, 'n', SIZE) && any_page_is_written());
	MUST(ibv_dereg_mr(mr) == 0 && !any_page_is_written() && all_are(old, 'n', SIZE));
}

static void every_way(void)
{
	for (way = ways; way < ways + COUNT(ways); way++) {
		puts(way->name);
		in_child(give_back_one_way);
	}
}

static void *register_stack(void *)
{
	char bytes[4 * SIZE];
	return must_register(memset(page_of(bytes + PAGE), 'o', SIZE), SIZE, ALL_ACCESS);
}

static void ended_thread(void)
{
	start();
	struct ibv_mr *mr = in_thread(register_stack, NULL, 128 << 20); // too large for libc to keep
	refill(mr->addr);
	use_old_bytes(mr, mr->addr, SIZE);
	expect_zeros(mr->addr);
}

static void moved_pages_stay_the_programs(void)
{
	start();
	char *old = memset(large_block(), 'o', SIZE);
	size_t offset = old - block;
	struct ibv_mr *mr = must_register(old, SIZE, ALL_ACCESS);
	char *moved = realloc(block, 1 << 30);
	MUST(moved && moved + offset != old);
	refill(old);
	use_old_bytes(mr, old, SIZE);
	MUST(all_are(moved + offset + PAGE, 'w', SIZE - PAGE) && ibv_dereg_mr(mr) == 0 && moved[offset] == 's');
	expect_zeros(old);
}

static void failed_calls_change_nothing(void)
{
	start();
	char *pages = memset(many_mappings(), 'o', SIZE);
	struct ibv_mr *mr = must_register(pages, SIZE, ALL_ACCESS);
	MUST(mmap(pages, SIZE, RW, MAP_SHARED | MAP_FIXED, -1, 0) == MAP_FAILED && errno == EBADF);
	MUST(munmap(pages + 1, SIZE) == -1 && munmap(pages, SIZE_MAX / 2) == -1 && errno == EINVAL);
	MUST(madvise(pages, PAGE, MADV_REMOVE) == -1 && errno == EINVAL);
	MUST(mremap(pages, SIZE, PAGE, MREMAP_FIXED, pages + PAGE) == MAP_FAILED && errno == EINVAL);
	MUST(all_are(pages, 'o', SIZE));
	use_old_bytes(mr, pages, SIZE);
	MUST(pages[0] == 's' && all_are(pages + PAGE, 'w', SIZE - PAGE) && ibv_dereg_mr(mr) == 0 && pages[SIZE - 1] == 'w');
}

static void windows_and_reregistration(void)
{
	start();
	char *old = memset(new_pages(SIZE), 'o', SIZE);
	struct ibv_mr *mr = must_register(old, SIZE, IBV_ACCESS_REMOTE_READ);
	by_munmap(old);
	MUST(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, ALL_ACCESS | IBV_ACCESS_MW_BIND) == 0);
	struct ibv_mw *window = ibv_alloc_mw(d.pd, IBV_MW_TYPE_1);
	struct ibv_mw_bind bind = {.send_flags = IBV_SEND_SIGNALED, .bind_info = {mr, (uintptr_t)old + PAGE, PAGE, IBV_ACCESS_REMOTE_READ}};
	MUST(window && ibv_bind_mw(p.b, window, &bind) == 0);
	next_success(d.cq, 0);
	MUST(ibv_dereg_mr(mr) == EBUSY);
	use_old_bytes(mr, old, SIZE);
	peer_reads(window->rkey, old + PAGE, PAGE);
	MUST(all_are(mine, 'w', PAGE) && ibv_dealloc_mw(window) == 0);
	expect_zeros(old);

	MUST(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, memset(old, 'o', SIZE), SIZE, 0) == 0 && !any_page_is_written());
	by_munmap(old);
	use_old_bytes(mr, old, SIZE);
	expect_zeros(old);
}

// A forked child gives back its copy of the parent's region and a region of its own, and then polls the parent's receive.
static struct ibv_mr *parents;
static void use_inherited_context(void)
{
	char *old = parents->addr;
	by_munmap(old);
	struct ibv_mr *mr = must_register(memset(old, 'o', SIZE), SIZE, ALL_ACCESS);
	by_munmap(old);
	use_old_bytes(mr, old, SIZE);
	peer_sends(parents->lkey, old, 'c', SHORT);
	expect_zeros(old);
}

static void forked_child(void)
{
	start();
	char *pages = memset(new_pages(SIZE), 'p', SIZE);
	parents = must_register(pages, SIZE, ALL_ACCESS);
	in_child(use_inherited_context);
	peer_reads(parents->rkey, pages, SIZE);
	MUST(all_are(mine, 'c', SHORT) && all_are(mine + SHORT, 'p', SIZE - SHORT) && memcmp(mine, pages, SIZE) == 0);
}

static void protected_pages(void)
{
	start();
	char *pages = memset(new_pages(SIZE), 'o', SIZE);
	struct ibv_mr *mr = must_register(pages, SIZE, ALL_ACCESS);
	MUST(mprotect(pages, SIZE, PROT_NONE) == 0 && mprotect(pages + PAGE, PAGE, RW) == 0);
	use_old_bytes(mr, pages + PAGE, PAGE);
	MUST(transfer(p.a, IBV_WR_RDMA_WRITE, pages, mr->lkey, mine, my_mr->rkey, SHORT) == IBV_WC_SUCCESS && all_are(mine, 'o', SHORT));
	post_receive_into(mr->lkey, pages, SHORT);
	MUST(transfer(p.a, IBV_WR_SEND, mine, my_mr->lkey, NULL, 0, SHORT) + next_completion(d.cq).status == IBV_WC_LOC_PROT_ERR);
}

// Random regions overlap, parts of them are given back, and a model knows which page each address of each one leads to.
static void random_regions(void)
{
	enum { PAGES = SIZE / PAGE, REGIONS = 8, STEPS = 1500 };
	static char contents[PAGES * (STEPS + 1)];
	int mapped[PAGES], pages_made = 0;
	struct { struct ibv_mr *mr; int first, count, page[PAGES]; } regions[REGIONS] = {0}, *r;
	start();
	char *area = new_pages(SIZE);
	for (int i = 0; i < PAGES; i++)
		mapped[i] = pages_made++;
	srand(1);
	for (int step = 0; step < STEPS; step++) {
		int first = rand() % PAGES, count = 1 + rand() % (PAGES - first), action = rand() % 5;
		char *at = area + first * PAGE;
		r = &regions[rand() % REGIONS];
		if (action == 0 || !r->mr) {
			MUST(!r->mr || ibv_dereg_mr(r->mr) == 0);
			*r = (__typeof__(*r)){must_register(at, count * PAGE, ALL_ACCESS), first, count, {0}};
			memcpy(r->page, mapped, sizeof(mapped));
		} else if (action == 1) {
			MUST(rand() % 2 ? madvise(at, count * PAGE, MADV_DONTNEED) == 0 : munmap(at, count * PAGE) == 0 && map_at(at, count * PAGE, MAP_FIXED_NOREPLACE));
			for (int i = first; i < first + count; i++)
				mapped[i] = pages_made++;
		} else if (action == 2) {
			int i = r->first + rand() % r->count;
			peer_writes(r->mr->rkey, area + i * PAGE, contents[r->page[i]] = (char)rand(), PAGE);
		} else if (action == 3 && r->count > 1) { // a short payload across two pages
			int i = r->first + 1 + rand() % (r->count - 1);
			MUST(transfer(p.a, IBV_WR_RDMA_WRITE, area + i * PAGE - 8, r->mr->lkey, mine, my_mr->rkey, 16) == IBV_WC_SUCCESS);
			MUST(all_are(mine, contents[r->page[i - 1]], 8) && all_are(mine + 8, contents[r->page[i]], 8));
		} else {
			peer_reads(r->mr->rkey, r->mr->addr, r->mr->length);
			for (int i = 0; i < r->count; i++)
				MUST(all_are(mine + i * PAGE, contents[r->page[r->first + i]], PAGE));
		}
		for (int i = 0; i < PAGES; i++)
			MUST(all_are(area + i * PAGE, contents[mapped[i]], PAGE));
	}
}

static _Atomic int moves;
static _Atomic bool enough;
static void *keep_moving(void *page)
{
	for (; !enough; moves++)
		MUST((page = mremap(page, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, new_pages(PAGE))) != MAP_FAILED), usleep(20);
	return page;
}

static void moves_during_traffic(void)
{
	start();
	uint64_t *word = (void *)new_pages(PAGE), added = 0;
	struct ibv_mr *mr = must_register(word, PAGE, ALL_ACCESS);
	pthread_t mover;
	MUST(pthread_create(&mover, NULL, keep_moving, word) == 0);
	for (; moves < 300 || added < 3000; added += 16) {
		for (int i = 0; i < 16; i++)
			post_addition(p.a, mr->rkey, word);
		for (int i = 0; i < 16; i++)
			next_success(d.cq, 0);
		peer_sends(mr->lkey, (char *)(word + 1), (char)added, 8);
		MUST(transfer(p.a, IBV_WR_RDMA_WRITE, word + 1, mr->lkey, mine + 8, my_mr->rkey, 8) == IBV_WC_SUCCESS && all_are(mine + 8, (char)added, 8));
	}
	enough = true;
	MUST(pthread_join(mover, (void **)&word) == 0 && *word == added);
}

static void many_regions(void)
{
	enum { REGIONS = 10000, IOVA = 0x10000 };
	static struct ibv_mr *mrs[REGIONS];
	start();
	char *pages = new_pages(REGIONS * SHORT);
	for (int i = 0; i < REGIONS; i++)
		MUST(mrs[i] = ibv_reg_mr_iova(d.pd, pages + i * SHORT, SHORT, IOVA, ALL_ACCESS));
	MUST(madvise(pages, PAGE, MADV_DONTNEED) == 0);
	for (int i = 0; i < REGIONS; i += 101) {
		peer_sends(mrs[i]->lkey, (char *)IOVA, 's', SHORT);
		memset(mine, 0, SHORT);
		peer_reads(mrs[i]->rkey, (char *)IOVA, SHORT);
		MUST(all_are(mine, 's', SHORT) && all_are(pages + i * SHORT, i * SHORT < PAGE ? 0 : 's', SHORT));
	}
}

// These stand in for the hooks of UCX, Open MPI and libfabric.
static char *watched;
static int unmaps_seen, remaps_seen;

static int own_munmap(char *start, size_t length)
{
	unmaps_seen += start <= watched && watched < start + length;
	return (int)syscall(SYS_munmap, start, length);
}

static long own_mremap(void *start, size_t length, size_t new_length, int flags, void *target)
{
	remaps_seen++;
	return syscall(SYS_mremap, start, length, new_length, flags, target);
}

static void overwrite(const char *name, void *hook)
{
#ifdef __x86_64__
	struct __attribute__((packed)) { uint16_t load; void *to; uint16_t go; } jump = {0xb848, hook, 0xe0ff};
#else
	struct { uint32_t load, go; void *to; } jump = {0x58000050, 0xd61f0200, hook};
#endif
	char *code = dlsym(RTLD_DEFAULT, name);
	MUST(mprotect(page_of(code), 2 * PAGE, RW | PROT_EXEC) == 0);
	memcpy(code, &jump, sizeof(jump));
	__builtin___clear_cache(code, code + sizeof(jump));
}

static void other_hooks(void)
{
	const char *names[] = {"mmap", "munmap", "mremap", "madvise", "brk", "sbrk", "shmat", "shmdt", "mprotect"};
	void *libc = dlopen("libc.so.6", RTLD_NOW);
	for (size_t i = 0; i < COUNT(names); i++)
		MUST(dlsym(RTLD_DEFAULT, names[i]) == dlsym(libc, names[i]) && dlsym(RTLD_NEXT, names[i]) == dlsym(libc, names[i]));
	start();
	overwrite("munmap", own_munmap);
	overwrite("mremap", own_mremap);
	for (int by_name = 0; by_name < 2; by_name++) {
		watched = memset(by_name ? new_pages(SIZE) : large_block(), 'o', SIZE);
		unmaps_seen = 0;
		struct ibv_mr *mr = must_register(watched, SIZE, ALL_ACCESS);
		(by_name ? by_munmap : by_free)(watched);
		if (!getenv("ROCED_CHECK")) // for which that is an error
			use_old_bytes(mr, watched, SIZE);
		MUST(ibv_dereg_mr(mr) == 0 && unmaps_seen == 1 && remaps_seen == 0);
	}
}

int main(int, char **argv)
{
	static const struct check checks[] = {
		{"every-way", every_way}, {"ended-thread", ended_thread}, {"moved-pages", moved_pages_stay_the_programs},
		{"failed-calls", failed_calls_change_nothing}, {"windows-and-rereg", windows_and_reregistration},
		{"forked-child", forked_child}, {"protected-pages", protected_pages}, {"random-regions", random_regions},
		{"moves-during-traffic", moves_during_traffic}, {"many-regions", many_regions}, {"other-hooks", other_hooks},
	};
	return run_checks(argv + 1, checks, COUNT(checks));
}
