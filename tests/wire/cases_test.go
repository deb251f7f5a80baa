package wire_test

import (
	"encoding/binary"
	"testing"
)

var be = binary.BigEndian

// The cases that are marked rxe run against the kernel's soft-RoCE too, which checks the cases
// themselves. The others need roced's counters, or what rxe lacks or gets wrong.
var cases = []struct {
	name      string
	run       func(*session)
	ipv6, rxe bool
}{
	{"ResponderSizes", responderSizes, true, true},
	{"RequesterSizes", requesterSizes, true, true},
	{"MigReq", migReq, false, true},
	{"Atomics", atomics, false, true},
	{"DuplicateSend", duplicateSend, false, true},
	{"SequenceError", sequenceError, false, true},
	{"ReceiverNotReady", receiverNotReady, false, true},
	{"EmptyReadNeedsNoKey", emptyReadNeedsNoKey, false, false},
	{"AccessErrors", accessErrors, false, true},
	{"InvalidRequests", invalidRequests, false, false},
	{"AtomicWriteLength", atomicWriteLength, false, false},
	{"NoAccessAfterDeregistration", noAccessAfterDeregistration, false, true},

	{"GoBackN", goBackN, false, true},
	{"GoBackNWithMigReq", goBackNWithMigReq, false, false},
	{"GreetingIsADuplicate", greetingIsADuplicate, false, true},
	{"LostAtomicAck", lostAtomicAck, false, true},
	{"RNRTimer", rnrTimer, false, true},
	{"FatalNAKs", fatalNAKs, false, true},
	{"BlackHole", blackHole, false, false},
	{"ReadGap", readGap, false, false},
	{"TailProbe", tailProbe, false, false},
	{"Congestion", congestion, true, false},

	{"ShortAndUnknown", shortAndUnknown, false, false},
	{"ForgedPad", forgedPad, false, false},
	{"BadICRC", badICRC, true, false},
	{"MarkWithBadICRC", markWithBadICRC, true, false},
	{"Strangers", strangers, false, false},
	{"Trains", trains, true, false},
	{"ForgedBoundaries", forgedBoundaries, true, false},
	{"GarbageInRing", garbageInRing, false, false},
}

func (r *rig) runCases(t *testing.T) {
	for _, c := range cases {
		if r.node == nil && !c.rxe {
			continue
		}
		r.ipv6 = false
		t.Run(c.name, func(t *testing.T) { c.run(r.open(t)) })
		if c.ipv6 {
			r.ipv6 = true
			t.Run(c.name+"IPv6", func(t *testing.T) { c.run(r.open(t)) })
		}
	}
}

func TestProtocol(t *testing.T) {
	for _, mode := range modes {
		t.Run(mode, func(t *testing.T) { newRig(t, mode).runCases(t) })
	}
}
