// Package nldev has the numbers of rdma/rdma_netlink.h that package nl lacks, and reads attributes.
package nldev

// The commands.
const (
	CmdPortGet    = 5
	CmdQPGet      = 10
	CmdCMIDGet    = 11
	CmdCQGet      = 12
	CmdMRGet      = 13
	CmdPDGet      = 14
	CmdGetChardev = 15
	CmdContextGet = 22
	CmdSRQGet     = 23
)

// The attributes. A table's entries have the number after the table's.
const (
	QPs         = 19
	LQPN        = 21
	RQPN        = 22
	RQPSN       = 23
	SQPSN       = 24
	Type        = 26
	State       = 27
	PID         = 28
	KernelName  = 29
	CMIDs       = 30
	PortSpace   = 32
	SrcAddr     = 33
	DstAddr     = 34
	CQs         = 35
	CQE         = 37
	Users       = 38
	MRs         = 40
	MRLength    = 45
	PDs         = 46
	NetdevIndex = 50
	PDN         = 60
	CQN         = 61
	MRN         = 62
	CMIDN       = 63
	ContextN    = 64
	Protocol    = 67
	ChardevType = 69
	ChardevName = 70
	ChardevABI  = 71
	Chardev     = 72
	DriverID    = 73
	Contexts    = 86
	SRQs        = 88
	SRQN        = 90
	CopyOnFork  = 93
)
