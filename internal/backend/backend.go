// Package backend says what an RDMA device can do, at the level of verbs.
// Package soft implements it on a roced node, package hardware on libibverbs.
//
// Every enumeration has the value that the kernel's user ABI gives it, and
// every number is in host order.
//
// The caller, package verbs, does the locking. It makes one control call at a
// time on an object, and on hardware one at a time on a device. It makes one
// data call at a time on a queue, and none on an object that is closing or
// closed. Callbacks run on the back end's goroutine and must
// not block. Once a device is lost, Close on its objects succeeds.
package backend

import (
	"errors"
	"fmt"
	"syscall"
)

// Errors that a back end reports and package verbs passes on.
var (
	ErrDeviceLost = errors.New("device lost")
	ErrQueueFull  = errors.New("work queue is full")
	// ErrNotConnected refuses a send to a QP that has not reached RTS.
	ErrNotConnected = fmt.Errorf("the QP is not ready to send; connect it first: %w", syscall.EINVAL)
)

// A Provider is a source of devices.
type Provider interface {
	Devices() ([]DeviceInfo, error)
	// Open opens a device. onEvent hears the events of the device and its port.
	Open(name string, onEvent func(Event)) (Device, error)
}

// NewNode makes a *verbs.Node on a provider, and has its Close call stop. Package
// verbs sets it, so that package embedded needs no exported way in.
var NewNode func(p Provider, stop func() error) any

// A Device is one open context on a device with one port.
type Device interface {
	Limits() (Limits, error)
	Port() (Port, error)
	AllocPD() (PD, error)
	// CreateCQ makes a CQ. onCompletion is called once for each Arm that fires.
	CreateCQ(depth int, onCompletion func(), onEvent func(Event)) (CQ, error)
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
	Alloc(size int, access uint32) (Region, []byte, error)
	// Register registers memory that the caller keeps in place. Address 0 with
	// the largest length asks for an implicit on-demand region.
	Register(addr, length uint64, access uint32) (Region, error)
	AllocWindow(typ int) (Window, error)
	CreateAH(Address) (AH, error)
	CreateSRQ(attr SRQAttr, onEvent func(Event)) (SRQ, error)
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
	// Poll takes completions without blocking. Those of a closed QP are gone.
	Poll(out []Completion) (int, error)
	// Arm asks for one call of onCompletion. The caller polls once more and then blocks.
	Arm(solicitedOnly bool) error
	Resize(depth int) error
	Close() error
}

// A RecvQueue takes chains of receives. StageRecv adds a request to the chain, and
// CommitRecv hands the chain over at once and says how many requests were taken.
// A request that StageRecv refuses is not in the chain.
type RecvQueue interface {
	StageRecv(id uint64, sgl []SGE) error
	CommitRecv() (int, error)
}

// An SRQ is a shared receive queue.
type SRQ interface {
	RecvQueue
	Query() (SRQAttr, error)
	Resize(maxWR int) error
	SetLimit(limit int) error
	Close() error
}

// A QP is a queue pair. Sends are chained as receives are, with one doorbell
// for each CommitSend. StageSend keeps nothing that wr points to.
type QP interface {
	RecvQueue
	StageSend(wr *SendWR) error
	CommitSend() (int, error)
	Number() uint32
	Caps() QPCaps
	// Modify to RESET is called with the QP's queues and CQs locked.
	Modify(attr *QPAttr, mask uint32) error
	Query() (QPAttr, error)
	Attach(group GID) error
	Detach(group GID) error
	// Close is called with both of the QP's CQs locked.
	Close() error
}
