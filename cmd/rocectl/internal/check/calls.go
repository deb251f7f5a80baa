package check

import (
	"cmp"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/cause"
)

// The verbs that libibverbs or its provider refuses without asking the daemon.

// features names what a verb is for, if the device may lack it.
var features = map[string]string{
	"ibv_get_srq_num":   "a number for an SRQ of that type",
	"ibv_alloc_null_mr": "null regions", "ibv_advise_mr": "that kind of advice",
	"ibv_import_pd": "objects of other processes", "ibv_import_mr": "objects of other processes", "ibv_import_dm": "objects of other processes",
	"ibv_create_flow": "flow steering", "ibv_create_flow_action_esp": "flow steering", "ibv_create_counters": "flow counters",
	"ibv_create_wq": "receive-side scaling", "ibv_create_rwq_ind_table": "receive-side scaling", "ibv_post_srq_ops": "tag matching",
	"ibv_modify_qp_rate_limit": "rate limits",
	"ibv_query_ece":            "enhanced connection establishment", "ibv_set_ece": "enhanced connection establishment",
	"ibv_create_cq_ex": "one of the wc_flags or flags", "ibv_create_srq_ex": "that type of SRQ",
	"ibv_create_qp_ex": "one of the flags in comp_mask, create_flags or send_ops_flags, on that type of QP",
}

// demands says what a verb demands of its arguments.
var demands = map[string]string{
	"ibv_create_ah":            "sgid_index must be in the port's GID table, and port_num be 1",
	"ibv_create_ah_from_wc":    "the completion must be of a datagram, and grh point to the first 40 bytes of its receive",
	"ibv_init_ah_from_wc":      "the completion must be of a datagram, and grh point to the first 40 bytes of its receive",
	"ibv_create_cq":            "the completion channel must be of the same context",
	"ibv_create_qp":            "qp_type must be set, and the QP have its CQs",
	"ibv_create_qp_ex":         "qp_type must be set, and comp_mask have IBV_QP_INIT_ATTR_PD",
	"ibv_destroy_comp_channel": "CQs still use the channel",
	"ibv_fork_init":            "it must come before the first registration",
	"ibv_query_gid":            "the index must be below the port's gid_tbl_len, and the port be 1",
	"ibv_query_pkey":           "the index must be 0, and the port be 1",
	"ibv_rereg_mr":             "a new translation needs an address and a length, and new access flags need IBV_REREG_MR_CHANGE_ACCESS",
	"rdma_create_qp":           "the ID must be bound or resolved and have no QP yet, and the PD be of the context id->verbs",
	"ibv_bind_mw":              "a window of type 1 cannot be zero-based",
}

func (c *Checker) callRefused(p *process, at *site, name string, call refusedCall) {
	errno := syscall.Errno(call.Errno)
	why := cause.Of(cause.Classify(errno))
	text := cmp.Or(demands[name], "libibverbs or its rxe provider refused the arguments")
	switch {
	case call.Injected:
		why.Kind, text = cause.Injected, "an injected fault fails this call"
	case why.Kind == cause.Unsupported && at.caller().isOneOf("librdmacm"): // which does without
		return
	case why.Kind == cause.Unsupported:
		text = "this is no mistake of the program's, but the device does not support " + cmp.Or(features[name], "that")
	case why.Kind == cause.LimitReached:
		text = "the process has too little memory or address space, or too many mappings or files"
	}
	f := warning(kindOf(&why), "%s failed with %s: %s", name, unix.ErrnoName(errno), text).at(at, "called").about(name)
	if why.Kind == cause.BadArgument && name != "ibv_query_gid" && name != "ibv_query_pkey" { // programs count up until those fail
		f.Severity = severityError
	}
	c.nameFault(f, p, "", nil)
	c.report.add(p, f)
}
