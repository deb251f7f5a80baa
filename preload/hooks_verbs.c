// ibv_open_device, the one call of libibverbs that the library stands in for.
//
// Programs post and poll through tables of functions in the context, the QP and the CQ. Those
// are public ABI, since verbs.h inlines the calls, and the library puts its own functions there.
// A program that takes ibv_open_device from dlsym passes by, and uses the stock provider's.

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

#include "builders.h"
#include "completions.h"
#include "receives.h"
#include "sends.h"
#include "verbs.h"

#define OPEN_NAME "ibv_open_device"
#define OPEN_VERSION "IBVERBS_1.1"

typedef struct ibv_context *open_function(struct ibv_device *device);

// The version is not the default one, so that dlsym does not take this library for libibverbs.
HOOK open_function open_device_hook;
__asm__(".symver open_device_hook, " OPEN_NAME "@" OPEN_VERSION);

// Looks in a loaded library, and in those that it needs.
static open_function *look_in(const char *library)
{
	void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
	if (!handle)
		return NULL;
	open_function *found = dlvsym(handle, OPEN_NAME, OPEN_VERSION);
	dlclose(handle);
	return found == open_device_hook ? NULL : found;
}

static int copy_libibverbs_path(struct dl_phdr_info *library, __attribute__((unused)) size_t size, void *path)
{
	const char *name = basename(library->dlpi_name);
	if (strncmp(name, "libibverbs", strlen("libibverbs")) != 0)
		return 0;
	(void)snprintf(path, PATH_MAX, "%s", library->dlpi_name);
	return 1;
}

// Finds what the loader would have given the caller. A plug-in or a Python module has libibverbs
// in a scope of its own, perhaps under another name. After a tail call the caller is unknown, and
// any libibverbs has to do. The answer is not kept, because a plug-in can be unloaded.
static open_function *find_real(const void *caller)
{
	open_function *found = dlvsym(RTLD_NEXT, OPEN_NAME, OPEN_VERSION);
	if (found)
		return found;
	Dl_info info;
	if (dladdr(caller, &info))
		found = look_in(info.dli_fname);
	char path[PATH_MAX];
	if (!found && dl_iterate_phdr(copy_libibverbs_path, path))
		found = look_in(path);
	dlerror(); // the failed lookups are not the program's
	return found;
}

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *ibcontext, struct ibv_cq_init_attr_ex *attr)
{
	const struct context *context = verbs_context_of(ibcontext);
	if (!context) {
		errno = EBADF;
		return NULL;
	}
	struct ibv_cq_ex *cq = context->create_cq_ex(ibcontext, attr);
	if (cq)
		completions_take_over(cq);
	return cq;
}

static struct ibv_qp *create_qp_ex(struct ibv_context *ibcontext, struct ibv_qp_init_attr_ex *attr)
{
	const struct context *context = verbs_context_of(ibcontext);
	if (!context) {
		errno = EBADF;
		return NULL;
	}
	struct ibv_qp *qp = context->create_qp_ex(ibcontext, attr);
	if (qp && (attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS))
		builders_take_over((struct ibv_qp_ex *)qp, attr->send_ops_flags);
	return qp;
}

// The provider's functions have locks of their own, so every one that touches a ring is replaced.
static void take_over(struct ibv_context *ibcontext, struct context *context)
{
	ibcontext->ops.post_send = post_send;
	ibcontext->ops.bind_mw = bind_mw;
	ibcontext->ops.post_recv = post_recv;
	ibcontext->ops.post_srq_recv = post_srq_recv;
	ibcontext->ops.poll_cq = poll_cq;
	ibcontext->ops.req_notify_cq = req_notify_cq;

	struct verbs_context *extended = verbs_get_ctx(ibcontext);
	context->create_cq_ex = extended->create_cq_ex;
	context->create_qp_ex = extended->create_qp_ex;
	extended->create_cq_ex = create_cq_ex;
	extended->create_qp_ex = create_qp_ex;
}

struct ibv_context *open_device_hook(struct ibv_device *device)
{
	open_function *real = find_real(__builtin_return_address(0));
	if (!real) {
		notice("ibv_open_device was called, but no libibverbs is loaded");
		errno = ENOSYS;
		return NULL;
	}
	verbs_opening_fast_path = true;
	struct ibv_context *ibcontext = real(device);
	verbs_opening_fast_path = false;
	struct context *context = ibcontext ? verbs_context_of(ibcontext) : NULL;
	if (context && verbs_get_ctx(ibcontext))
		take_over(ibcontext, context);
	return ibcontext;
}
