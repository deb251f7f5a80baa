// The verbs that fail without a command: see heap/refusals.h.

#include "check/refusals.h"

#include <dlfcn.h>
#include <string.h>

#include "check/link.h"
#include "check/sites.h"
#include "heap/refusals.h"

static PER_THREAD bool told;

void check_refusal_told(void)
{
	told = true;
}

void check_refused_call(const char *verb, int error, bool injected)
{
	KEEP_ERRNO;
	told = true;
	check_send((struct check_message){.kind = CHECK_CALL, .waits = true, .site = check_site(), .call = {.errno_ = error, .injected = injected}},
		   verb, strlen(verb), -1);
}

static void observe(const char *verb, int error)
{
	if (error == 0)
		told = false;
	else if (!told)
		check_refused_call(verb, error, false);
}

// The entries of struct verbs_context, which the inline functions of infiniband/verbs.h call.
#define ENTRIES(X)                                                                                                     \
	X(advise_mr, advise_mr, INT) X(alloc_null_mr, alloc_null_mr, POINTER) X(create_counters, create_counters, POINTER) \
	X(alloc_dm, alloc_dm, POINTER) X(reg_dm_mr, reg_dm_mr, POINTER) X(alloc_td, alloc_td, POINTER)                 \
	X(alloc_parent_domain, alloc_parent_domain, POINTER) X(modify_qp_rate_limit, modify_qp_rate_limit, INT)        \
	X(create_flow_action_esp, create_flow_action_esp, POINTER) X(create_flow, ibv_create_flow, POINTER)            \
	X(modify_cq, modify_cq, INT) X(post_srq_ops, post_srq_ops, INT) X(get_srq_num, get_srq_num, INT)               \
	X(create_wq, create_wq, POINTER) X(create_rwq_ind_table, create_rwq_ind_table, POINTER)                        \
	X(open_xrcd, open_xrcd, POINTER) X(open_qp, open_qp, POINTER) X(query_rt_values_ex, query_rt_values, INT)      \
	X(create_cq_ex, create_cq_ex, POINTER) X(create_qp_ex, create_qp_ex, POINTER)                                  \
	X(create_srq_ex, create_srq_ex, POINTER) X(bind_mw, context.ops.bind_mw, INT)

// Every context of roced has the same functions.
#define DEFINE(verb, entry, result)                                                                                    \
	static any_verb *_Atomic real_##verb;                                                                          \
	static WRAP_VERB(checked_##verb, "ibv_" #verb, GIVES_##result, real_##verb, observe)
ENTRIES(DEFINE)

static void wrap(void *entry, any_verb *_Atomic *real, any_verb *checked)
{
	any_verb *function;
	memcpy((void *)&function, entry, sizeof(function));
	if (!function)
		return;
	*real = function;
	memcpy(entry, (const void *)&checked, sizeof(checked));
}

void check_refusals_start(struct ibv_context *context)
{
	if (!check_connected())
		return;
	struct verbs_context *extended = verbs_get_ctx(context);
#define WRAP(verb, entry, result) wrap((void *)&extended->entry, &real_##verb, checked_##verb);
	ENTRIES(WRAP)
	__typeof__(&roced_verbs_observe) observe_exports = dlsym(RTLD_DEFAULT, VERBS_OBSERVE);
	if (observe_exports)
		observe_exports(observe);
}
