package verbs

import "github.com/roced/roced/internal/backend"

// A Status is the outcome of a work request. It is an error, so
// errors.Is(c.Err(), StatusFlushed) works.
type Status uint32

// The outcomes. Any but StatusSuccess puts a connected QP in the error state.
const (
	StatusSuccess          Status = 0
	StatusLocalLength      Status = 1
	StatusLocalOperation   Status = 2
	StatusLocalProtection  Status = 4
	StatusFlushed          Status = 5
	StatusBindError        Status = 6
	StatusBadResponse      Status = 7
	StatusLocalAccess      Status = 8
	StatusInvalidRequest   Status = 9
	StatusRemoteAccess     Status = 10
	StatusRemoteOperation  Status = 11
	StatusRetryExceeded    Status = 12
	StatusRNRRetryExceeded Status = 13
	StatusFatal            Status = 19
	StatusGeneral          Status = 21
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
	HasImm         CompletionFlags = 1 << 1
	HasInvalidated CompletionFlags = 1 << 3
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

// completedOps is indexed by enum ibv_wc_opcode.
var completedOps = [256]Op{
	0: OpSend, 1: OpWrite, 2: OpRead, 3: OpCompareSwap, 4: OpFetchAdd, 5: OpBind,
	6: OpInvalidate, 8: OpFlush, 9: OpAtomicWrite, 128: OpRecv, 129: OpRecvWrite,
}

func (c *Completion) set(b *backend.Completion) {
	*c = Completion{ID: b.ID, Status: Status(b.Status), QP: b.QP}
	if c.Status != StatusSuccess {
		return
	}
	c.Op, c.Length, c.SourceQP = completedOps[uint8(b.Opcode)], int(b.Length), b.SourceQP
	c.Flags = CompletionFlags(b.Flags) & (HasImm | HasInvalidated)
	switch {
	case c.Flags&HasImm != 0:
		c.Imm = b.Imm
	case c.Flags&HasInvalidated != 0:
		c.Invalidated = b.Imm
	}
}
