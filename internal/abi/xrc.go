package abi

// The kernel's commands for XRC. CmdCreateQP makes a receive QP with the domain's handle in the place of a PD's.
const (
	CmdOpenXRCD  Command = 37 // OpenXRCDCmd; HandleResp
	CmdCloseXRCD Command = 38 // HandleCmd
	CmdOpenQP    Command = 40 // OpenQPCmd; CreateQPResp
)

// SRQTypeXRC is a CreateXSRQCmd.SRQType.
const SRQTypeXRC = 1

// OpenXRCDCmd is ib_uverbs_open_xrcd. Unless FD is -1, the descriptor is sent along.
type OpenXRCDCmd struct {
	Response uint64
	FD       int32
	OFlags   uint32
}

// OpenQPCmd is ib_uverbs_open_qp. PDHandle is that of an XRC domain.
type OpenQPCmd struct {
	Response, UserHandle uint64
	PDHandle, QPN        uint32
	QPType               uint8
	_                    [7]byte
}
