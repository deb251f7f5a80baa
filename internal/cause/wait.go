package cause

import (
	"net/netip"
	"time"
)

// Patience is how long something must stand still to count as stalled.
const Patience = 500 * time.Millisecond

// Wait is something of one program's, other than a work request, that has stood still for longer than Patience.
type Wait struct {
	Kind    Kind          `json:"kind"`
	Text    string        `json:"text"`
	Age     time.Duration `json:"age_ns"`
	PID     int           `json:"pid"`
	Program string        `json:"comm"` // chosen by the client: escape it for terminals
	Netdev  string        `json:"netdev,omitzero"`

	// A wait on a CQ names one of its QPs, which may have been destroyed.
	QP      uint32 `json:"qp,omitzero"`
	CQ      uint32 `json:"cq,omitzero"`      // the handle
	Channel uint64 `json:"channel,omitzero"` // the inode of its completion channel, if nothing that it holds will raise an event there
	Empty   bool   `json:"empty,omitzero"`   // it holds nothing yet, so this is a stall only if a thread reads the channel

	// A wait of rdma_cm.
	ID    uint32         `json:"cm_id,omitzero"`
	Local netip.AddrPort `json:"local,omitzero"`
	Peer  netip.AddrPort `json:"peer,omitzero"`
}

// Oldest is the oldest work request of a send queue.
type Oldest struct {
	ID     uint64        `json:"wr_id"`
	Op     string        `json:"op"`
	Length uint32        `json:"bytes"`
	Age    time.Duration `json:"age_ns"` // since it became the oldest
	PSN    uint32        `json:"psn"`    // the first that is not acknowledged
	Cause  Cause         `json:"cause"`  // what its own QP knows of why it waits
}
