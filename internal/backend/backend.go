// Package backend says what an RDMA device can do, at the level of verbs.
// Package soft implements it on a roced node, package hardware on libibverbs.
//
// The types are those of package rdma. Of an address, a back end uses the GID
// index and not the source. A device has port 1 and P_Key index 0 only.
//
// The caller, package verbs, does the locking. It makes one control call at a
// time on an object, and on hardware one at a time on a device. It makes one
// data call at a time on a queue, and none on an object that is closing or
// closed. Callbacks run on the back end's goroutine and must
// not block. Once a device is lost, Close on its objects succeeds.
package backend

import (
	"errors"

	"github.com/roced/roced/internal/rdma"
)

// Errors that a back end reports and package verbs passes on.
var (
	ErrDeviceLost = errors.New("device lost")
	ErrQueueFull  = errors.New("work queue is full")
)

// A Provider is a source of devices.
type Provider interface {
	Devices() ([]DeviceInfo, error)
	// Open opens a device. onEvent is given the events of the device and its port.
	Open(name string, onEvent func(rdma.EventType)) (Device, error)
	// OpenCM opens a channel to the connection manager of those devices.
	OpenCM() (CMChannel, error)
}

// Sources are the providers of a node, and how to stop it. verbs.Node embeds this
// type, so that package embedded can set it up with nothing exported from verbs.
type Sources struct {
	providers []Provider // in order of preference
	stop      func() error
}

func (s *Sources) sources() *Sources { return s }

// A Node is a struct that embeds Sources.
type Node interface{ sources() *Sources }

// Attach gives a new node its providers. stop may be nil.
func Attach(n Node, stop func() error, providers ...Provider) {
	*n.sources() = Sources{providers, stop}
}

// Providers returns a node's providers, in order of preference.
func Providers(n Node) []Provider { return n.sources().providers }

// Stop ends what serves a node's devices, if that is the node's own.
func Stop(n Node) error {
	if stop := n.sources().stop; stop != nil {
		return stop()
	}
	return nil
}

// A Device is one open context on a device with one port.
type Device interface {
	Limits() (Limits, error)
	Port() (Port, error)
	AllocPD() (PD, error)
	// CreateCQ makes a CQ. onEvent is also given EventCompletion, once for each Arm that fires.
	CreateCQ(depth int, onEvent func(rdma.EventType)) (CQ, error)
	// Lost is closed when the device fails for good. Err then says why, and
	// wraps ErrDeviceLost.
	Lost() <-chan struct{}
	Err() error
	Close() error
}

// A PD is a protection domain.
type PD interface {
	// Alloc returns zeroed, page-aligned memory that the device reaches by its
	// fastest path. The memory stays addressable after the region is closed.
	Alloc(size int, access rdma.Access) (Region, []byte, error)
	// Register registers memory that the caller keeps in place. Address 0 with
	// the largest length asks for an implicit on-demand region.
	Register(addr, length uint64, access rdma.Access) (Region, error)
	AllocWindow(typ int) (Window, error)
	CreateAH(rdma.Address) (AH, error)
	CreateSRQ(attr rdma.SRQAttr, onEvent func(rdma.EventType)) (SRQ, error)
	// CreateQP makes a QP in the RESET state.
	CreateQP(QPSpec) (QP, error)
	Close() error
}

// A Region is a memory region.
type Region interface {
	Keys() (local, remote uint32)
	Close() error
}

// A Window is a memory window.
type Window interface {
	// Key is the R_Key that the window had when it was allocated.
	Key() uint32
	Close() error
}

// An AH is an address handle.
type AH interface {
	Close() error
}

// A CQ is a completion queue.
type CQ interface {
	Depth() int
	// Poll takes completions without blocking.
	Poll(out []rdma.WC) (int, error)
	// Purge drops the completions of a QP that is gone or reset.
	Purge(qpn uint32)
	// Arm asks for one EventCompletion. The caller polls once more and then blocks.
	Arm(solicitedOnly bool) error
	Resize(depth int) error
	Close() error
}

// A RecvQueue takes chains of receives. StageRecv adds a request to the chain, and
// CommitRecv hands the chain over at once and says how many requests were taken.
// A request that StageRecv refuses is not in the chain.
type RecvQueue interface {
	StageRecv(id uint64, sgl []rdma.SGE) error
	CommitRecv() (int, error)
}

// An SRQ is a shared receive queue.
type SRQ interface {
	RecvQueue
	Query() (rdma.SRQAttr, error)
	Resize(maxWR int) error
	SetLimit(limit int) error
	Close() error
}

// A QP is a queue pair. Sends are chained as receives are, with one doorbell
// for each CommitSend. StageSend keeps nothing that wr points to, and
// is not called before the QP has reached RTS.
type QP interface {
	RecvQueue
	StageSend(wr *SendWR) error
	CommitSend() (int, error)
	Number() uint32
	Caps() rdma.QPCaps
	// Modify to RESET is called with the QP's queues and CQs locked.
	Modify(attr *rdma.QPAttr, mask rdma.AttrMask) error
	Query() (rdma.QPAttr, error)
	// Failure returns why the QP last failed, or nil if it has not or the device cannot tell.
	Failure() error
	// Linger asks that sends from allocated regions complete although the program ends, and reports whether they will.
	Linger() (bool, error)
	Attach(group rdma.GID) error
	Detach(group rdma.GID) error
	// Close is called with both of the QP's CQs locked.
	Close() error
}
