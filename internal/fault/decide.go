package fault

import (
	"cmp"
	"math/rand/v2"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/rdma"
)

// Active is the faults that are in force. It never changes, and a nil one has none.
type Active struct {
	faults []*fault
	frozen bool
}

// Active returns nil unless some fault is in force.
func (s *Set) Active() *Active {
	if s == nil {
		return nil
	}
	return s.active.Load()
}

func (a *Active) all() []*fault {
	if a == nil {
		return nil
	}
	return a.faults
}

// mix hashes numbers into one. Chance comes from here and not from a generator's
// state, so that a decision does not depend on what other packets came between.
func mix(numbers ...uint64) (sum uint64) {
	for _, n := range numbers {
		var pcg rand.PCG
		pcg.Seed(sum+1, n)
		pcg.Uint64()
		sum = pcg.Uint64()
	}
	return sum
}

// draw is a number from 0 to below 1 that the fault's seed gives for an occasion.
func (f *fault) draw(occasion uint64) float64 { return float64(mix(f.key, occasion)>>11) / (1 << 53) }

// strikes counts an occasion that the fault covers, and decides it. An occasion of 0 is known by its place in that count.
func (f *fault) strikes(occasion uint64) bool {
	if n := f.occasions.Add(1); n < f.first || f.last != 0 && n > f.last || f.chance < 1 && f.draw(cmp.Or(occasion, n)) >= f.chance {
		return false
	}
	f.hits.Add(1)
	return true
}

// Call decides a call of a verb: the errno with which it fails, or 0, and the events that come with it.
func (s *Set) Call(who Subject, verb Verb) (errno unix.Errno, events []rdma.EventType) {
	for _, f := range s.Active().all() {
		switch {
		case f.verb != verb || verb == "" || !f.covers(&who) || !f.strikes(0):
		case f.kind == Errno:
			errno = unix.Errno(f.code)
		default:
			events = append(events, rdma.EventType(f.code))
		}
	}
	return errno, events
}

// Names reports whether a fault in force names a verb.
func (s *Set) Names(verb Verb) bool {
	return slices.ContainsFunc(s.Active().all(), func(f *fault) bool { return f.verb == verb })
}

// Connect decides a request for a connection: CMReject with its reason, CMTimeout, or no kind.
func (s *Set) Connect(who Subject) (kind Kind, reason uint16) {
	for _, f := range s.Active().all() {
		if (f.kind == CMReject || f.kind == CMTimeout) && f.covers(&who) && f.strikes(0) {
			kind, reason = f.kind, uint16(f.code)
		}
	}
	return kind, reason
}

// PortDown reports whether a link's port is to be down.
func (s *Set) PortDown(link string) bool {
	return slices.ContainsFunc(s.Active().all(), func(f *fault) bool { return f.kind == PortDown && f.covers(&Subject{Link: link}) })
}

// Has reports whether a fault of a kind is in force.
func (a *Active) Has(kind Kind) bool {
	return slices.ContainsFunc(a.all(), func(f *fault) bool { return f.kind == kind })
}

// Frozen is Has(Freeze), for the engine's every step.
func (a *Active) Frozen() bool { return a != nil && a.frozen }

// CutsAll reports whether a fault of a kind stops all traffic of a subject, and not only RoCE.
func (a *Active) CutsAll(kind Kind, who Subject) bool {
	return slices.ContainsFunc(a.all(), func(f *fault) bool { return f.kind == kind && f.allTraffic && f.covers(&who) })
}

// SendStatus decides a request of the send queue. It returns WCSuccess if that is to run.
func (a *Active) SendStatus(qp *QP, op rdma.WROpcode) rdma.WCStatus {
	return a.status(qp, func(f *fault) bool { return f.coversOpcode(opcodeOfRequest[op]) })
}

// ReceiveStatus decides a receive, as a message is about to take it. Only a fault that names receives covers them.
func (a *Active) ReceiveStatus(qp *QP) rdma.WCStatus {
	return a.status(qp, func(f *fault) bool { return f.opcodes&opRecv != 0 })
}

func (a *Active) status(qp *QP, named func(*fault) bool) (status rdma.WCStatus) {
	for _, f := range a.all() {
		if f.kind == Status && named(f) && f.covers(&qp.Subject) && f.strikes(0) {
			status = rdma.WCStatus(f.code)
		}
	}
	return status
}

// NotReady reports whether a SEND, or else a WRITE with immediate data, is to find no receive.
func (a *Active) NotReady(qp *QP, isSend bool) (notReady bool) {
	op := opWrite
	if isSend {
		op = opSend
	}
	qp.receives++
	for _, f := range a.all() {
		if f.kind == RNR && f.coversOpcode(op) && f.covers(&qp.Subject) && f.strikes(mix(qp.identity, qp.receives)) {
			notReady = true
		}
	}
	return notReady
}
