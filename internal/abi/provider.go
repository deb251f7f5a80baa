package abi

// The commands for what a NIC's provider does by itself, or by an ioctl, and the rxe provider lacks.
//
//c:export
const (
	CmdAllocTD           Command = 0xe0 // ResponseCmd; HandleResp
	CmdDeallocTD         Command = 0xe1 // HandleCmd
	CmdAllocParentDomain Command = 0xe2 // ParentDomainCmd; HandleResp, which is that of a PD
	CmdAllocDM           Command = 0xe3 // AllocDMCmd; HandleResp
	CmdFreeDM            Command = 0xe4 // HandleCmd
	CmdRegDMMR           Command = 0xe5 // RegDMMRCmd; RegMRResp
	CmdRegDmabufMR       Command = 0xe6 // RegDmabufMRCmd; RegMRResp
	CmdModerateCQ        Command = 0xe7 // ModerateCQCmd
	CmdQueryPortSpeed    Command = 0xe8 // PortSpeedCmd; PortSpeedResp
)

// ParentDomainCmd has the arguments of ibv_alloc_parent_domain. No thread domain has the handle 0.
//
//c:export
type ParentDomainCmd struct {
	Response, UserHandle            uint64
	PDHandle, TDHandle, CompMask, _ uint32
}

// The bits of ParentDomainCmd.CompMask.
const (
	ParentAllocators = 1 << iota
	ParentContext
)

// AllocDMCmd has the arguments of ibv_alloc_dm. The client maps the memory, and the daemon keeps the account.
//
//c:export
type AllocDMCmd struct {
	Response, Length      uint64
	LogAlignReq, CompMask uint32
}

// RegDMMRCmd registers device memory, where the client has mapped it.
//
//c:export
type RegDMMRCmd struct {
	Region      RegMRCmd `c:"struct ib_uverbs_reg_mr"`
	Offset      uint64
	DMHandle, _ uint32
}

// RegDmabufMRCmd registers part of a file. Another process cannot reach the pages of a real dma-buf through the
// client's mapping, so that comes as a descriptor, and Region.Start is the offset. The client maps any other file itself.
//
//c:export
type RegDmabufMRCmd struct {
	Region       RegMRCmd `c:"struct ib_uverbs_reg_mr"`
	Offset, Size uint64   // the region's offset in the file, and the file's size
	MapErrno, _  uint32   // why the client could not map it
}

// ModerateCQCmd has the arguments of ibv_modify_cq. The period is in microseconds.
//
//c:export
type ModerateCQCmd struct {
	CQHandle, AttrMask uint32
	Count, Period      uint16
}

// PortSpeedCmd names a port.
//
//c:export
type PortSpeedCmd struct {
	Response uint64
	Port, _  uint32
}

// PortSpeedResp is in units of 100 Mbit/s.
type PortSpeedResp struct{ Speed uint64 }
