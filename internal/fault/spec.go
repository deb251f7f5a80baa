// Package fault decides what goes wrong on purpose. It reads faults as users write them, keeps those of a node in
// a Set, and answers the questions of the engine and the control plane: does this packet, call or request fail?
package fault

import (
	"net/netip"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/roced/roced/internal/wire"
)

// Kind is what a fault does. Its value is the word that a user writes.
type Kind string

// The faults of the network. They act on packets as those leave a node; Partition and PortDown also as they arrive.
const (
	Loss      Kind = "loss"
	Delay     Kind = "delay"
	Jitter    Kind = "jitter"
	Reorder   Kind = "reorder"
	Duplicate Kind = "duplicate"
	Corrupt   Kind = "corrupt"
	Rate      Kind = "rate"
	Partition Kind = "partition"
	PortDown  Kind = "port-down"
)

// The faults of the device.
const (
	Errno     Kind = "errno"
	Status    Kind = "status"
	RNR       Kind = "rnr"
	CMReject  Kind = "cm-reject"
	CMTimeout Kind = "cm-timeout"
	Event     Kind = "event"
)

// The faults of a whole host. They stop its packets either way, and a lab sees to the rest.
const (
	PowerOff Kind = "power-off"
	Freeze   Kind = "freeze"
)

// Subject is whose packet, call or request is asked about. What is not known stays zero, and matches no fault that names it.
type Subject struct {
	Link    string // the interface
	PID     int
	Program string // as in /proc/PID/comm
	QP      wire.QPN
	Peer    netip.Addr
}

// spec is one fault as it was written.
type spec struct {
	text string // in its one form, by which the fault is known
	kind Kind

	chance float64 // from 0 to 1
	time   time.Duration
	rate   float64 // bits a second
	code   uint32  // the errno, status, event or reason

	hosts       []string
	peers       []netip.Addr
	link        string
	process     string
	standIn     *atomic.Int64 // if not nil or 0, the PID that process stands for
	allTraffic  bool
	qp          wire.QPN
	opcodes     opcodes // 0 is all
	verb        Verb
	first, last uint64 // of the occasions that match; 0 is no bound

	after, lasts time.Duration
	seed         uint64
}

// commBytes is how much of a program's name the kernel keeps.
const commBytes = 15

func (s *spec) covers(who *Subject) bool {
	return (s.link == "" || s.link == who.Link) &&
		(s.qp == 0 || s.qp == who.QP) &&
		(s.peers == nil || slices.Contains(s.peers, who.Peer.Unmap().WithZone(""))) &&
		(s.process == "" || s.process[:min(len(s.process), commBytes)] == who.Program || s.namesPID(who.PID))
}

func (s *spec) namesPID(pid int) bool {
	return s.process == strconv.Itoa(pid) || pid != 0 && s.standIn != nil && s.standIn.Load() == int64(pid)
}

// beyondRoCE reports whether the fault needs a lab to carry it out.
func (s *spec) beyondRoCE() bool { return s.allTraffic || s.kind == PowerOff || s.kind == Freeze }

func (s *spec) coversOpcode(op opcodes) bool { return s.opcodes == 0 || s.opcodes&op != 0 }
