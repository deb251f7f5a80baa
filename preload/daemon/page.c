// The command page, which carries a busy connection's messages at half the cost of its socket.

#include "daemon/page.h"

#include <linux/futex.h>
#include <sched.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/syscall.h>

#include "util/process.h"
#include "wait/wait.h"

struct command_page *page_map(int fd)
{
	void *page = mmap(NULL, sizeof(struct command_page), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	return page == MAP_FAILED ? NULL : page;
}

void page_unmap(struct command_page *page)
{
	if (page)
		munmap(page, sizeof(*page));
}

static bool change(struct command_page *page, uint32_t from, uint32_t to)
{
	return atomic_compare_exchange_strong(&page->state, &from, to);
}

static bool wake_daemon(struct command_page *page, uint32_t state)
{
	bool open = page && change(page, PAGE_OPEN, state);
	if (open)
		REAL(syscall)(SYS_futex, &page->state, FUTEX_WAKE, 1);
	return open;
}

void page_close(struct command_page *page)
{
	wake_daemon(page, PAGE_CLOSED);
}

bool page_post(struct command_page *page, const void *command, size_t len)
{
	if (page)
		page->core = sched_getcpu();
	if (!page || page->state != PAGE_OPEN || len > sizeof(page->data))
		return false;
	memcpy(page->data, command, len);
	page->length = len;
	return wake_daemon(page, PAGE_COMMAND);
}

size_t page_take_reply(struct command_page *page, const struct iovec parts[2])
{
	for (uint64_t since = now_ns(); page->state == PAGE_COMMAND && yield_may_look(since);)
		yield_core();
	if (change(page, PAGE_COMMAND, PAGE_AWAITED))
		return 0;
	size_t len = MIN(page->length, MIN(sizeof(page->data), parts[0].iov_len + parts[1].iov_len));
	size_t first = MIN(len, parts[0].iov_len);
	memcpy(parts[0].iov_base, page->data, first);
	memcpy(parts[1].iov_base, page->data + first, len - first);
	return len;
}
