package fault

import (
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// Verb is the name of a function of libibverbs or librdmacm.
type Verb string

// The verbs that a program carries out in its own process. It asks the daemon about them while a fault names them.
const (
	PostSend    Verb = "ibv_post_send"
	PostRecv    Verb = "ibv_post_recv"
	PostSRQRecv Verb = "ibv_post_srq_recv"
	PollCQ      Verb = "ibv_poll_cq"
	ReqNotifyCQ Verb = "ibv_req_notify_cq"
)

// ProgramVerbs lists those. A program names one by its index, so the order is fixed.
var ProgramVerbs = []Verb{PostSend, PostRecv, PostSRQRecv, PollCQ, ReqNotifyCQ}

// DaemonVerbs are the verbs that reach the daemon as commands.
var DaemonVerbs = []Verb{
	"ibv_open_device", "ibv_query_device", "ibv_query_port", "ibv_create_comp_channel",
	"ibv_alloc_pd", "ibv_dealloc_pd", "ibv_reg_mr", "ibv_rereg_mr", "ibv_dereg_mr", "ibv_alloc_mw", "ibv_dealloc_mw",
	"ibv_create_cq", "ibv_resize_cq", "ibv_destroy_cq", "ibv_create_ah", "ibv_destroy_ah",
	"ibv_create_qp", "ibv_modify_qp", "ibv_query_qp", "ibv_destroy_qp", "ibv_attach_mcast", "ibv_detach_mcast",
	"ibv_create_srq", "ibv_modify_srq", "ibv_query_srq", "ibv_destroy_srq",
	"ibv_alloc_td", "ibv_dealloc_td", "ibv_alloc_parent_domain", "ibv_alloc_dm", "ibv_free_dm", "ibv_reg_dm_mr",
	"ibv_reg_dmabuf_mr", "ibv_modify_cq", "ibv_query_port_speed", "ibv_open_xrcd", "ibv_close_xrcd", "ibv_open_qp",
	"rdma_create_id", "rdma_destroy_id", "rdma_bind_addr", "rdma_resolve_addr", "rdma_resolve_route", "rdma_listen",
	"rdma_connect", "rdma_accept", "rdma_reject", "rdma_disconnect", "rdma_join_multicast", "rdma_leave_multicast",
	"rdma_set_option", "rdma_migrate_id",
}

// opcodes is a set of kinds of packet or work request.
type opcodes uint16

const (
	opSend opcodes = 1 << iota
	opWrite
	opRead
	opAtomic
	opFlush
	opAck
	opCNP
	opCM
	opRecv
	opBind
	opInvalidate

	packetOpcodes  = opSend | opWrite | opRead | opAtomic | opFlush | opAck | opCNP | opCM
	requestOpcodes = opSend | opWrite | opRead | opAtomic | opFlush | opRecv | opBind | opInvalidate
)

var opcodeNames = map[string]opcodes{
	"send": opSend, "write": opWrite, "read": opRead, "atomic": opAtomic, "flush": opFlush,
	"ack": opAck, "cnp": opCNP, "cm": opCM, "recv": opRecv, "bind_mw": opBind, "local_inv": opInvalidate,
}

// opcodeOfPacket counts a response with the operation that it answers.
func opcodeOfPacket(p *wire.Packet) opcodes {
	switch mask := p.Mask(); {
	case p.DestQP == wire.GSI:
		return opCM
	case mask.Has(wire.Send):
		return opSend
	case mask.Has(wire.Write | wire.AtomicWrite):
		return opWrite
	case mask.Has(wire.Read):
		return opRead
	case mask.Has(wire.Atomic):
		return opAtomic
	case mask.Has(wire.Flush):
		return opFlush
	case mask.Has(wire.CNP):
		return opCNP
	}
	return opAck
}

var opcodeOfRequest = map[rdma.WROpcode]opcodes{
	rdma.WRSend: opSend, rdma.WRSendImm: opSend, rdma.WRSendInv: opSend,
	rdma.WRWrite: opWrite, rdma.WRWriteImm: opWrite, rdma.WRAtomicWrite: opWrite,
	rdma.WRRead: opRead, rdma.WRCompareSwap: opAtomic, rdma.WRFetchAdd: opAtomic,
	rdma.WRFlush: opFlush, rdma.WRBindMW: opBind, rdma.WRLocalInv: opInvalidate,
}

// The names of verbs.h, without their prefixes.
var (
	statusNames = map[string]rdma.WCStatus{
		"loc_len_err": rdma.WCLocalLength, "loc_qp_op_err": rdma.WCLocalQPOp, "loc_prot_err": rdma.WCLocalProtection,
		"wr_flush_err": rdma.WCFlushed, "mw_bind_err": rdma.WCBindError, "bad_resp_err": rdma.WCBadResponse,
		"loc_access_err": rdma.WCLocalAccess, "rem_inv_req_err": rdma.WCRemoteInvalid, "rem_access_err": rdma.WCRemoteAccess,
		"rem_op_err": rdma.WCRemoteOp, "retry_exc_err": rdma.WCRetryExceeded, "rnr_retry_exc_err": rdma.WCRNRRetryExceeded,
		"fatal_err": rdma.WCFatal, "general_err": rdma.WCGeneral,
	}
	eventNames = map[string]rdma.EventType{
		"cq_err": rdma.EventCQError, "qp_fatal": rdma.EventQPFatal, "qp_req_err": rdma.EventQPRequestError,
		"qp_access_err": rdma.EventQPAccessError, "comm_est": rdma.EventEstablished, "sq_drained": rdma.EventSQDrained,
		"path_mig": rdma.EventPathMigrated, "path_mig_err": rdma.EventPathMigrationError,
		"device_fatal": rdma.EventDeviceFatal, "port_active": rdma.EventPortActive, "port_err": rdma.EventPortError,
		"srq_err": rdma.EventSRQError, "srq_limit_reached": rdma.EventSRQLimit,
		"qp_last_wqe_reached": rdma.EventLastWQEReached, "gid_change": rdma.EventGIDChange,
	}
)
