// Registers memory, and reaches it for the short payloads that the library copies itself.

#include "memory/regions.h"

#include <infiniband/verbs.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/socket.h>

#include "memory/share.h"
#include "util/process.h"

struct region {
	struct interval key, handle;
	uint64_t start, length, iova;
	uint32_t access;
	bool owns_mapping; // the library has mapped a file for it
	struct pages pages; // none for an on-demand region, which follows its addresses
};

_Atomic bool allocator_watched;

void regions_init(struct regions *regions, struct connection *c)
{
	*regions = (struct regions){.connection = c, .moves.fd = -1};
}

static struct region *with_handle(const struct regions *regions, uint64_t handle)
{
	return OWNER_OF(interval_find(regions->by_handle, handle, handle + 1, NULL), struct region, handle);
}

// As the kernel decides it when it pins pages.
static bool needs_writing(uint32_t access)
{
	return access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
}

bool fault_in(uintptr_t start, size_t length, bool write)
{
	static _Atomic size_t all_memory;
	if (all_memory == 0)
		all_memory = sysconf(_SC_PHYS_PAGES) * getpagesize();
	int advice = write ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
	if (length > all_memory)
		return false;
	// Before Linux 5.14 even an empty range is refused, and the pages come with the first access.
	return SYSCALL(madvise, page_floor(start), start - page_floor(start) + length, advice) == 0 || SYSCALL(madvise, NULL, 0L, advice) < 0;
}

static bool fault_in_to_write(const struct regions *regions, uint32_t handle)
{
	pages_lock_to_read();
	const struct region *r = with_handle(regions, handle);
	bool done = true;
	for (size_t at = 0, length; r && done && at < r->length; at += length) {
		length = r->length - at;
		const void *part = pages_locate(&r->pages, r->start + at, &length, PROT_NONE);
		done = part && fault_in((uintptr_t)part, length, true);
	}
	pages_unlock();
	return done;
}

int regions_open(struct regions *regions)
{
	int pair[2];
	if (regions->moves.fd >= 0)
		return 0;
	if (REAL(socketpair)(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair) < 0)
		return -errno;
	struct exchange x = {.number = CMD_FOLLOW_MOVES, .send = {pair[1]}, .sending = 1};
	int result = fd_make_private(&regions->moves.fd, pair[0], FD_LOST_BY_CHILD);
	if (result == 0)
		result = connection_exchange_locked(regions->connection, &x);
	REAL(close)(pair[1]);
	if (result < 0) {
		fd_close_private(&regions->moves.fd);
		return result;
	}
	pages_lock_to_write();
	pages_add_socket(&regions->moves);
	pages_unlock();
	return 0;
}

static void free_region(struct region *r)
{
	if (!r)
		return;
	pages_lock_to_write();
	pages_remove(&r->pages);
	pages_unlock();
	if (r->owns_mapping)
		munmap((void *)page_floor(r->start), r->start + r->length - page_floor(r->start));
	free(r);
	share_collect();
}

// Gives a handle another region, or with NULL none.
static void replace(struct regions *regions, uint32_t handle, uint32_t key, struct region *r)
{
	pages_lock_to_write();
	struct region *old = with_handle(regions, handle);
	if (old) {
		interval_remove(&regions->by_key, &old->key);
		interval_remove(&regions->by_handle, &old->handle);
	}
	if (r) {
		r->pages.key = key;
		interval_add(&regions->by_key, &r->key, key, key + UINT64_C(1));
		interval_add(&regions->by_handle, &r->handle, handle, handle + UINT64_C(1));
	}
	pages_unlock();
	free_region(old);
}

// Runs a command that registers the range of want: a new region, or with again, an old one anew.
static int register_range(struct regions *regions, struct region want, struct ib_uverbs_reg_mr *first, struct ib_uverbs_rereg_mr *again,
			  struct exchange *x)
{
	struct region *r = malloc(sizeof(*r));
	if (!r)
		return -ENOMEM;
	*r = want;
	r->pages = (struct pages){.socket = &regions->moves};
	r->owns_mapping = false; // until it is registered
	bool keeps_pages = !(r->access & IBV_ACCESS_ON_DEMAND) && r->length > 0;
	bool backed = !keeps_pages || fault_in(r->start, r->length, needs_writing(r->access));
	if (keeps_pages && !atomic_exchange(&allocator_watched, true)) // once
		notice("cannot redirect libc's own calls of munmap, so a region will not keep pages that free gives back; deregister memory before freeing it");
	if (!backed)
		*(first ? &first->access_flags : &again->access_flags) |= ACCESS_UNBACKED;

	int cancel_state;
	int result = connection_lock(regions->connection, &cancel_state);
	if (result == 0) {
		result = regions_open(regions); // in a forked child
		pages_lock_to_write();
		if (result == 0 && keeps_pages && backed && !pages_add(&r->pages, r->start, r->length, PROT_READ | (needs_writing(r->access) ? PROT_WRITE : 0)))
			result = -ENOMEM;
		pages_unlock();
		bool shares = first && keeps_pages && backed && settings()->sharing_pages;
		if (result == 0)
			result = shares ? share_register(regions->connection, x, first) : connection_exchange_locked(regions->connection, x);
		connection_unlock(regions->connection, cancel_state);
	}
	const uint32_t *reply = (const void *)x->data;
	r->owns_mapping = result == 0 && want.owns_mapping;
	if (result == 0 && first)
		replace(regions, reply[0], reply[1], r);
	else if (result == 0 || (again && result == -ETIMEDOUT)) // which comes with the change made
		replace(regions, again->mr_handle, result == 0 ? reply[0] : want.pages.key, r);
	else
		free_region(r);
	return result;
}

static int reregister(struct regions *regions, struct ib_uverbs_rereg_mr *cmd, struct exchange *x)
{
	pages_lock_to_read();
	const struct region *known = with_handle(regions, cmd->mr_handle);
	// Of another process's region, the access is known only if it changes. Otherwise the daemon makes all copies.
	struct region old = known ? *known : (struct region){.access = IBV_ACCESS_ON_DEMAND};
	pages_unlock();
	struct region want = old;
	if (cmd->flags & IBV_REREG_MR_CHANGE_ACCESS)
		want.access = cmd->access_flags;
	if (cmd->flags & IBV_REREG_MR_CHANGE_TRANSLATION) {
		want.start = cmd->start;
		want.length = cmd->length;
		want.iova = cmd->hca_va;
	}
	if ((cmd->flags & IBV_REREG_MR_CHANGE_TRANSLATION) || (known && ((want.access ^ old.access) & IBV_ACCESS_ON_DEMAND)))
		return register_range(regions, want, NULL, cmd, x);

	// The region keeps its pages, wherever they are.
	bool gains_writing = old.pages.pieces && needs_writing(want.access) && !needs_writing(old.access);
	if (gains_writing && !fault_in_to_write(regions, cmd->mr_handle))
		cmd->access_flags |= ACCESS_UNBACKED;
	int result = connection_exchange(regions->connection, x);
	pages_lock_to_write();
	struct region *r = result == 0 || result == -ETIMEDOUT ? with_handle(regions, cmd->mr_handle) : NULL;
	if (r)
		r->access = want.access;
	if (r && gains_writing)
		pages_allow_writes(&r->pages);
	pages_unlock();
	return result;
}

bool regions_serve(const struct command *cmd)
{
	return cmd->number == IB_USER_VERBS_CMD_REG_MR || cmd->number == IB_USER_VERBS_CMD_REREG_MR || cmd->number == IB_USER_VERBS_CMD_DEREG_MR ||
	       cmd->number == CMD_REG_DMMR || cmd->number == CMD_REG_DMABUF_MR;
}

int regions_command(struct regions *regions, const struct command *cmd, struct exchange *x)
{
	if (cmd->number == IB_USER_VERBS_CMD_REREG_MR)
		return reregister(regions, cmd->request, x);
	if (cmd->number != IB_USER_VERBS_CMD_DEREG_MR) {
		struct ib_uverbs_reg_mr *reg = cmd->request; // the other requests begin with this one
		struct region want = {.start = reg->start, .length = reg->length, .iova = reg->hca_va, .access = reg->access_flags,
				      .owns_mapping = cmd->number == CMD_REG_DMABUF_MR};
		return register_range(regions, want, reg, NULL, x);
	}
	int result = connection_exchange(regions->connection, x);
	if (result == 0)
		replace(regions, ((const struct ib_uverbs_dereg_mr *)cmd->request)->mr_handle, 0, NULL);
	return result;
}

void regions_release(struct regions *regions)
{
	while (regions->by_handle)
		replace(regions, regions->by_handle->start, 0, NULL);
	pages_lock_to_write();
	if (regions->moves.fd >= 0)
		pages_remove_socket(&regions->moves);
	pages_unlock();
	fd_close_private(&regions->moves.fd);
}

// Needs the lock. It returns NULL unless all the bytes lie side by side, with that protection.
static void *locate(const struct regions *regions, uint64_t key, uint64_t addr, size_t length, int protection)
{
	const struct region *r = OWNER_OF(interval_find(regions->by_key, key, key + 1, NULL), struct region, key);
	if (!r)
		return NULL;
	uint64_t iova = r->access & IBV_ACCESS_ZERO_BASED ? 0 : r->iova;
	if (addr < iova || length > r->length || addr - iova > r->length - length)
		return NULL;
	size_t found = length;
	void *bytes = pages_locate(&r->pages, r->start + (addr - iova), &found, protection);
	return found == length ? bytes : NULL;
}

const void *region_locate(const struct regions *regions, uint32_t lkey, uint64_t addr, uint32_t length)
{
	pages_lock_to_read();
	const void *bytes = locate(regions, lkey, addr, length, PROT_READ);
	pages_unlock();
	return bytes;
}

// memcpy stores some bytes twice, so a program could see a flag again that it has just cleared.
// A sanitizer must not see these accesses, any more than it sees a NIC's.
__attribute__((no_sanitize("address", "thread"))) static void copy_once(volatile char *to, const char *from, size_t length)
{
	typedef uint64_t __attribute__((aligned(1), may_alias)) word;
	typedef uint32_t __attribute__((aligned(1), may_alias)) half_word;
	for (size_t step; length > 0; to += step, from += step, length -= step) {
		step = length % 4 ? 1 : length % 8 ? 4 : 8;
		if (length <= sizeof(word))
			atomic_thread_fence(memory_order_release);
		if (step == sizeof(word))
			*(volatile word *)to = *(const word *)from;
		else if (step == sizeof(half_word))
			*(volatile half_word *)to = *(const half_word *)from;
		else
			*to = *from;
	}
}

bool region_read(struct regions *regions, uint32_t lkey, uint64_t addr, uint32_t length, void *to)
{
	pages_lock_to_read();
	const void *from = locate(regions, lkey, addr, length, PROT_READ);
	if (from)
		copy_once(to, from, length);
	pages_unlock();
	return from != NULL;
}

bool region_write(struct regions *regions, uint32_t lkey, uint64_t addr, uint32_t length, const void *from)
{
	pages_lock_to_read();
	void *to = locate(regions, lkey, addr, length, PROT_WRITE);
	if (to)
		copy_once(to, from, length);
	pages_unlock();
	if (to)
		return true;

	struct write_region_cmd cmd = {.addr = addr, .lkey = lkey, .length = length};
	memcpy(cmd.data, from, MIN(length, sizeof(cmd.data))); // the daemon refuses more
	return connection_exchange(regions->connection, &OWN_COMMAND(CMD_WRITE_REGION, &cmd, sizeof(cmd))) == 0;
}
