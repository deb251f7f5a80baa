// Built against glibc 2.28, this makes the calls that the library cannot pass on to that libc.

#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <gnu/libc-version.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

int main(void)
{
	assert(!dlerror());
	const char *node = "/dev/infiniband/uverbs0";
	struct stat st;
	struct statx stx;
	assert(stat(node, &st) == 0 && S_ISCHR(st.st_mode));
	assert(statx(AT_FDCWD, node, 0, STATX_MODE, &stx) == 0 && S_ISCHR(stx.stx_mode));
	assert(lstat("/proc/self", &st) == 0 && S_ISLNK(st.st_mode));
	assert(fstatat(AT_FDCWD, "/proc/self", &st, 0) == 0 && S_ISDIR(st.st_mode));
	assert(stat("/nonexistent", &st) < 0 && errno == ENOENT);

	struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	assert(fstat(context->cmd_fd, &st) == 0 && S_ISCHR(st.st_mode));
	// The library would say here that it could not redirect the calls of libc's allocator.
	void *block = malloc(1 << 20);
	assert(ibv_reg_mr(ibv_alloc_pd(context), block, 1 << 20, IBV_ACCESS_LOCAL_WRITE));
	free(block);

	// Portable programs look for this one.
	void (*close_from)(int) = dlsym(RTLD_DEFAULT, "closefrom");
	assert(dup2(1, 100) == 100);
	close_from(100);
	assert(fcntl(100, F_GETFD) < 0);
	printf("ok on glibc %s\n", gnu_get_libc_version());
}
