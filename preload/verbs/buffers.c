// Device memory and dma-bufs. The library maps them where the program does not see it, and registers those addresses.

#include "verbs/buffers.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/statfs.h>

#include "device/uverbs.h"

enum { DMA_BUF_FILE_SYSTEM = 0x444d4142 };

// libibverbs's own record of a region, which the provider frees.
struct buffer_region {
	struct ibv_mr mr;
	int type, access;
	char later_fields[128];
};

// For this type, libibverbs neither registers a region anew nor takes its address for one of the program's.
enum { TYPE_DMABUF = 3 };

static struct ibv_mr *register_buffer(struct ibv_pd *pd, uint32_t number, const struct ib_uverbs_reg_mr *request, size_t length, int fd)
{
	struct buffer_region *region = malloc(sizeof(*region));
	if (!region)
		return NULL;
	struct ib_uverbs_reg_mr_resp resp = {0};
	int result = verbs_command(pd->context, number, request, length, &resp, sizeof(resp), fd);
	*region = (struct buffer_region){.mr = {pd->context, pd, NULL, request->length, resp.mr_handle, resp.lkey, resp.rkey},
					 .type = TYPE_DMABUF, .access = (int)request->access_flags};
	return verbs_object(region, result);
}

struct device_memory {
	struct ibv_dm dm;
	uint32_t handle;
	char *bytes;
	size_t length;
};

// mlx5 copies whole words only.
static int check_copy(const struct device_memory *dm, uint64_t offset, size_t length)
{
	if (offset > dm->length || length > dm->length - offset)
		return verbs_result(-EFAULT);
	return verbs_result((offset | length) % sizeof(uint32_t) ? -EINVAL : 0);
}

static int memcpy_to_dm(struct ibv_dm *ibdm, uint64_t offset, const void *from, size_t length)
{
	const struct device_memory *dm = (void *)ibdm;
	int error = check_copy(dm, offset, length);
	if (error == 0)
		memcpy(dm->bytes + offset, from, length);
	return error;
}

static int memcpy_from_dm(void *to, struct ibv_dm *ibdm, uint64_t offset, size_t length)
{
	const struct device_memory *dm = (void *)ibdm;
	int error = check_copy(dm, offset, length);
	if (error == 0)
		memcpy(to, dm->bytes + offset, length);
	return error;
}

struct ibv_dm *alloc_dm(struct ibv_context *ibcontext, struct ibv_alloc_dm_attr *attr)
{
	struct device_memory *dm = malloc(sizeof(*dm));
	if (!dm)
		return NULL;
	*dm = (struct device_memory){.dm = {.context = ibcontext, .memcpy_to_dm = memcpy_to_dm, .memcpy_from_dm = memcpy_from_dm}, .length = attr->length};
	struct alloc_dm_cmd cmd = {.length = attr->length, .log_align_req = attr->log_align_req, .comp_mask = attr->comp_mask};
	int result = VERBS_ASK(ibcontext, CMD_ALLOC_DM, &cmd, &dm->handle);
	if (result < 0)
		return verbs_object(dm, result);
	// A forked child shares it, as it would a NIC's.
	dm->bytes = mmap(NULL, dm->length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (dm->bytes == MAP_FAILED) {
		VERBS_TELL(ibcontext, CMD_FREE_DM, &dm->handle); // if it fails, the memory goes with its context
		result = -ENOMEM;
	}
	return verbs_object(dm, result);
}

int free_dm(struct ibv_dm *ibdm)
{
	struct device_memory *dm = (void *)ibdm;
	int result = VERBS_TELL(ibdm->context, CMD_FREE_DM, &dm->handle);
	if (result == 0) {
		munmap(dm->bytes, dm->length);
		free(dm);
	}
	return verbs_result(result);
}

struct ibv_mr *reg_dm_mr(struct ibv_pd *pd, struct ibv_dm *ibdm, uint64_t offset, size_t length, unsigned access)
{
	const struct device_memory *dm = (void *)ibdm;
	if (ibdm->context != pd->context)
		return verbs_object(NULL, -EINVAL);
	struct reg_dmmr_cmd cmd = {.region = {.start = (uintptr_t)dm->bytes + offset, .length = length, .pd_handle = pd->handle, .access_flags = access},
				   .offset = offset, .dm_handle = dm->handle};
	return register_buffer(pd, CMD_REG_DMMR, &cmd.region, sizeof(cmd), -1);
}

// The daemon hears of every failure, so that it can give the cause.
struct ibv_mr *reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access)
{
	struct reg_dmabuf_mr_cmd cmd = {.region = {.length = length, .hca_va = iova, .pd_handle = pd->handle, .access_flags = access},
					.offset = offset, .size = UINT64_MAX};
	struct statfs fs;
	struct stat file;
	bool is_dmabuf = fstatfs(fd, &fs) == 0 && fs.f_type == DMA_BUF_FILE_SYSTEM;
	if (REAL(fstat)(fd, &file) == 0 && (is_dmabuf || S_ISREG(file.st_mode)))
		cmd.size = file.st_size;
	if (is_dmabuf) {
		cmd.region.start = offset;
		return register_buffer(pd, CMD_REG_DMABUF_MR, &cmd.region, sizeof(cmd), fd);
	}

	size_t skipped = offset - page_floor(offset);
	int protection = PROT_READ | (access & IBV_ACCESS_LOCAL_WRITE ? PROT_WRITE : 0);
	char *pages = mmap(NULL, skipped + length, protection, MAP_SHARED, fd, (off_t)page_floor(offset));
	if (pages == MAP_FAILED)
		cmd.map_errno = errno;
	else
		cmd.region.start = (uintptr_t)pages + skipped;
	struct ibv_mr *mr = register_buffer(pd, CMD_REG_DMABUF_MR, &cmd.region, sizeof(cmd), -1);
	if (!mr && pages != MAP_FAILED) {
		KEEP_ERRNO;
		munmap(pages, skipped + length);
	}
	return mr;
}
