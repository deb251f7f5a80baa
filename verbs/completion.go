package verbs

import "github.com/roced/roced/internal/rdma"

// A Status is the outcome of a work request. It is an error, so
// errors.Is(c.Err(), StatusFlushed) works.
type Status uint32

// The outcomes. Any but StatusSuccess puts a connected QP in the error state.
const (
	StatusSuccess          Status = Status(rdma.WCSuccess)
	StatusLocalLength      Status = Status(rdma.WCLocalLength)
	StatusLocalOperation   Status = Status(rdma.WCLocalQPOp)
	StatusLocalProtection  Status = Status(rdma.WCLocalProtection)
	StatusFlushed          Status = Status(rdma.WCFlushed)
	StatusBindError        Status = Status(rdma.WCBindError)
	StatusBadResponse      Status = Status(rdma.WCBadResponse)
	StatusLocalAccess      Status = Status(rdma.WCLocalAccess)
	StatusInvalidRequest   Status = Status(rdma.WCRemoteInvalid)
	StatusRemoteAccess     Status = Status(rdma.WCRemoteAccess)
	StatusRemoteOperation  Status = Status(rdma.WCRemoteOp)
	StatusRetryExceeded    Status = Status(rdma.WCRetryExceeded)
	StatusRNRRetryExceeded Status = Status(rdma.WCRNRRetryExceeded)
	StatusFatal            Status = Status(rdma.WCFatal)
	StatusGeneral          Status = Status(rdma.WCGeneral)
)

var statusNames = map[Status]string{
	StatusSuccess:          "success",
	StatusLocalLength:      "local length error: the message does not fit",
	StatusLocalOperation:   "local QP operation error",
	StatusLocalProtection:  "local protection error: check the span, its key and the region's access",
	StatusFlushed:          "flushed: the QP is in the error state",
	StatusBindError:        "memory window bind error",
	StatusBadResponse:      "bad response from the peer",
	StatusLocalAccess:      "local access error",
	StatusInvalidRequest:   "the peer found the request invalid",
	StatusRemoteAccess:     "remote access error: check the address, the key and the peer's access",
	StatusRemoteOperation:  "the peer could not complete the request",
	StatusRetryExceeded:    "retries exceeded: the peer does not answer",
	StatusRNRRetryExceeded: "RNR retries exceeded: the peer has posted no receive",
	StatusFatal:            "fatal error",
	StatusGeneral:          "general error",
}

func (s Status) Error() string { return nameOf(statusNames, s, "completion status") }

// CompletionFlags says which optional fields of a completion hold a value.
type CompletionFlags uint32

// The flags of a receive's completion.
const (
	HasImm         CompletionFlags = CompletionFlags(rdma.WCWithImm)
	HasInvalidated CompletionFlags = CompletionFlags(rdma.WCWithInv)
)

// A Completion reports on a work request. Of one that failed, only ID, Status and QP are set.
type Completion struct {
	ID     uint64
	Status Status
	// Op is the operation, without its immediate or invalidation: a request
	// posted as OpSendImm completes as OpSend. A receive gives OpRecv or OpRecvWrite.
	Op          Op
	Flags       CompletionFlags
	Length      int    // bytes received or read; on UD, with the [GRHSize] that precede the message
	Imm         uint32 // with HasImm
	Invalidated uint32 // with HasInvalidated, the key that the peer revoked
	QP          uint32 // the local QP's number
	SourceQP    uint32 // on UD, the sender's
}

// Err returns nil for a request that succeeded, and else its Status.
func (c Completion) Err() error {
	if c.Status == StatusSuccess {
		return nil
	}
	return c.Status
}

var completedOps = [256]Op{
	rdma.WCSend: OpSend, rdma.WCWrite: OpWrite, rdma.WCRead: OpRead, rdma.WCCompareSwap: OpCompareSwap, rdma.WCFetchAdd: OpFetchAdd,
	rdma.WCBindMW: OpBind, rdma.WCLocalInv: OpInvalidate, rdma.WCFlush: OpFlush, rdma.WCAtomicWrite: OpAtomicWrite,
	rdma.WCRecv: OpRecv, rdma.WCRecvImm: OpRecvWrite,
}

func (c *Completion) set(b *rdma.WC) {
	*c = Completion{ID: b.ID, Status: Status(b.Status), QP: b.QPN}
	if c.Status != StatusSuccess {
		return
	}
	c.Op, c.Length, c.SourceQP = completedOps[uint8(b.Opcode)], int(b.Length), b.SrcQP
	c.Flags = CompletionFlags(b.Flags) & (HasImm | HasInvalidated)
	switch {
	case c.Flags&HasImm != 0:
		c.Imm = rdma.NetworkOrder(b.Imm)
	case c.Flags&HasInvalidated != 0:
		c.Invalidated = b.Imm
	}
}
