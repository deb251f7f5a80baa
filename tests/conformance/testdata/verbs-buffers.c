// Device memory and dma-buf regions.

#include "../../stock/testdata/buffers.h"
#include "verbs-rig.h"

#include <sys/socket.h>

static struct ibv_dm *new_dm(struct device *d, size_t length)
{
	return ibv_alloc_dm(d->context, &(struct ibv_alloc_dm_attr){.length = length, .log_align_req = 3});
}

static bool has_dm(struct device *d, struct ibv_dm **dm)
{
	return DIFFERS(REFUSAL_OF(*dm = new_dm(d, 2 * PAGE)), 0, EOPNOTSUPP, "rxe has no device memory");
}

CASE(device_memory_carries_data)
{
	struct device d = open_device();
	struct ibv_dm *dm;
	if (!has_dm(&d, &dm))
		return;
	uint64_t word = FIRST_WORD;
	EQUAL(ibv_memcpy_to_dm(dm, 64, &word, sizeof(word)), 0);
	struct ibv_mr *mr = ibv_reg_dm_mr(d.pd, dm, 64, PAGE, ALL_ACCESS | IBV_ACCESS_ZERO_BASED);
	MUST(mr && mr->length == PAGE);
	use_buffer(&d, mr, 0);
	uint64_t words[BUFFER_WORDS];
	EQUAL(ibv_memcpy_from_dm(words, dm, 64, sizeof(words)), 0);
	check_buffer(words);
	MUST(ibv_free_dm(dm) == EBUSY && ibv_dereg_mr(mr) == 0 && ibv_free_dm(dm) == 0);
}

CASE(device_memory_has_bounds)
{
	struct device d = open_device();
	struct ibv_dm *dm;
	if (!has_dm(&d, &dm))
		return;
	char bytes[8];
	MUST(ibv_memcpy_from_dm(bytes, dm, 2, 4) == EINVAL && ibv_memcpy_to_dm(dm, 0, bytes, 3) == EINVAL);
	MUST(ibv_memcpy_from_dm(bytes, dm, 2 * PAGE - 4, 8) == EFAULT && ibv_memcpy_to_dm(dm, -4, bytes, 8) == EFAULT);
	EQUAL(REFUSAL_OF(ibv_reg_dm_mr(d.pd, dm, 0, PAGE, ALL_ACCESS)), EINVAL);
	EQUAL(REFUSAL_OF(ibv_reg_dm_mr(d.pd, dm, PAGE + 4, PAGE, IBV_ACCESS_ZERO_BASED)), EINVAL);

	struct ibv_device_attr_ex attr;
	MUST(ibv_query_device_ex(d.context, NULL, &attr) == 0);
	EQUAL(REFUSAL_OF(new_dm(&d, 0)), EINVAL);
	EQUAL(REFUSAL_OF(new_dm(&d, attr.max_dm_size + 1)), EINVAL);
	EQUAL(REFUSAL_OF(new_dm(&d, attr.max_dm_size)), ENOMEM);
	MUST(ibv_free_dm(dm) == 0 && new_dm(&d, attr.max_dm_size));
}

static bool has_dmabuf(struct device *d)
{
	return DIFFERS(REFUSAL_OF(ibv_reg_dmabuf_mr(d->pd, 0, 0, 0, -1, 0)), EBADF, EOPNOTSUPP, "rxe has no dma-buf regions");
}

CASE(any_file_that_can_be_mapped_is_a_dmabuf)
{
	struct device d = open_device();
	if (!has_dmabuf(&d))
		return;
	int files[] = {memfd_create("buffer", 0), open("/tmp", O_TMPFILE | O_RDWR, 0600)};
	for (size_t i = 0; i < COUNT(files); i++) {
		MUST(ftruncate(files[i], FILE_BYTES) == 0);
		use_file(&d, files[i], dup(files[i]));
	}
	MUST(system("! grep memfd:buffer /proc/$PPID/maps") == 0);
}

CASE(dmabuf_is_refused)
{
	struct device d = open_device();
	if (!has_dmabuf(&d))
		return;
	int file = memfd_create("buffer", 0), ends[2];
	MUST(ftruncate(file, PAGE) == 0 && socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
	EQUAL(REFUSAL_OF(ibv_reg_dmabuf_mr(d.pd, 0, PAGE, 0, ends[0], ALL_ACCESS)), ENODEV);
	EQUAL(REFUSAL_OF(ibv_reg_dmabuf_mr(d.pd, 8, PAGE, 8, file, ALL_ACCESS)), EINVAL);
	EQUAL(REFUSAL_OF(ibv_reg_dmabuf_mr(d.pd, 0, 0, 0, file, ALL_ACCESS)), EINVAL);
	EQUAL(REFUSAL_OF(ibv_reg_dmabuf_mr(d.pd, 0, PAGE, 0, file, IBV_ACCESS_ON_DEMAND)), EINVAL);
	EQUAL(REFUSAL_OF(ibv_reg_dmabuf_mr(d.pd, 0, PAGE, 0, file, IBV_ACCESS_REMOTE_WRITE)), EINVAL);
}
