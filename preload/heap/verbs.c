// The functions of rdma-core that can refuse a call without a command.

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "refusals.h"

static verb_observer *_Atomic observer;

void roced_verbs_observe(verb_observer *new_observer)
{
	observer = new_observer;
}

static void *find_among_dependencies(const char *file, const char *name)
{
	void *handle = dlopen(file, RTLD_LAZY | RTLD_NOLOAD);
	void *function = handle ? dlsym(handle, name) : NULL;
	if (handle)
		dlclose(handle);
	dlerror(); // the failed lookups are not the program's
	return function;
}

// RTLD_NEXT does not see the libibverbs of a plugin that was loaded with RTLD_LOCAL.
static any_verb *next(const char *name, const void *caller)
{
	Dl_info plugin;
	void *function = dlsym(RTLD_NEXT, name);
	// Before glibc 2.36 that is the function's oldest version, whose structures are other. Its library's handle gives the current one.
	Dl_info owner;
	if (function && dladdr(function, &owner))
		function = find_among_dependencies(owner.dli_fname, name);
	if (!function)
		function = find_among_dependencies("libibverbs.so.1", name);
	if (!function && dladdr(caller, &plugin))
		function = find_among_dependencies(plugin.dli_fname, name);
	if (!function) {
		(void)fprintf(stderr, "roced check: the program calls %s, and has loaded no library that has it\n", name);
		abort();
	}
	return (any_verb *)function;
}

#define VERB(name, result) WRAP_VERB(name, #name, result, next(#name, __builtin_return_address(0)), observer)

VERB(ibv_create_ah, GIVES_POINTER)
VERB(ibv_create_ah_from_wc, GIVES_POINTER)
VERB(ibv_create_cq, GIVES_POINTER)
VERB(ibv_create_qp, GIVES_POINTER)
VERB(ibv_create_srq, GIVES_POINTER)
VERB(ibv_destroy_comp_channel, GIVES_INT)
VERB(ibv_fork_init, GIVES_INT)
VERB(ibv_import_dm, GIVES_POINTER)
VERB(ibv_import_mr, GIVES_POINTER)
VERB(ibv_import_pd, GIVES_POINTER)
VERB(ibv_init_ah_from_wc, GIVES_INT)
VERB(ibv_modify_qp, GIVES_INT)
VERB(ibv_query_ece, GIVES_INT)
VERB(ibv_query_gid, GIVES_INT)
VERB(ibv_query_pkey, GIVES_INT)
VERB(ibv_reg_dmabuf_mr, GIVES_POINTER)
VERB(ibv_reg_mr, GIVES_POINTER)
VERB(ibv_reg_mr_iova2, GIVES_POINTER)
VERB(ibv_rereg_mr, GIVES_INT)
VERB(ibv_set_ece, GIVES_INT)
VERB(rdma_create_qp, GIVES_INT)
