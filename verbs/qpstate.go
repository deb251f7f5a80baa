package verbs

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// A QPState is a state of a QP.
type QPState uint8

// The states of a QP.
const (
	StateReset QPState = QPState(rdma.QPReset)
	StateInit  QPState = QPState(rdma.QPInit)  // takes receives
	StateRTR   QPState = QPState(rdma.QPRTR)   // ready to receive
	StateRTS   QPState = QPState(rdma.QPRTS)   // ready to send
	StateSQD   QPState = QPState(rdma.QPSQD)   // finishes the sends that it has begun, and holds back the rest
	StateSQE   QPState = QPState(rdma.QPSQE)   // a UC or UD send failed
	StateError QPState = QPState(rdma.QPError) // flushes every request
)

var stateNames = map[QPState]string{
	StateReset: "RESET", StateInit: "INIT", StateRTR: "RTR", StateRTS: "RTS", StateSQD: "SQD", StateSQE: "SQE", StateError: "ERROR",
}

func (s QPState) String() string { return nameOf(stateNames, s, "state") }

// QPAttr holds the attributes of a QP. Timers and counts have the specification's encoding.
type QPAttr struct {
	State            QPState
	NotifyDrained    bool   // on the move to SQD, ask for [EventSendQueueDrained]
	Draining         bool   // from Query: in SQD, with sends still in flight
	Access           Access // what the peer may do
	QKey             uint32
	Address          Address
	PathMTU          int // 256, 512, 1024, 2048 or 4096
	DestQP           uint32
	SendPSN, RecvPSN uint32
	Timeout          uint8 // wait 4.096 µs << Timeout for an ACK; 0 means for ever
	RetryCount       uint8 // 0 to 7
	RNRRetry         uint8 // 0 to 6; 7 means for ever
	MinRNRTimer      uint8 // 1 (0.01 ms) to 31 (492 ms); 0 means 655 ms
	MaxReads         uint8 // READs and atomics in flight to the peer
	MaxPeerReads     uint8 // READs and atomics in flight from the peer
}

// An AttrMask selects fields of a QPAttr.
type AttrMask uint32

// One bit for each field of QPAttr that can be set.
const (
	AttrState         AttrMask = AttrMask(rdma.AttrState)
	AttrNotifyDrained AttrMask = AttrMask(rdma.AttrNotifyDrained)
	AttrAccess        AttrMask = AttrMask(rdma.AttrAccess)
	AttrQKey          AttrMask = AttrMask(rdma.AttrQKey)
	AttrAddress       AttrMask = AttrMask(rdma.AttrAV)
	AttrPathMTU       AttrMask = AttrMask(rdma.AttrPathMTU)
	AttrTimeout       AttrMask = AttrMask(rdma.AttrTimeout)
	AttrRetryCount    AttrMask = AttrMask(rdma.AttrRetryCount)
	AttrRNRRetry      AttrMask = AttrMask(rdma.AttrRNRRetry)
	AttrRecvPSN       AttrMask = AttrMask(rdma.AttrRQPSN)
	AttrMaxReads      AttrMask = AttrMask(rdma.AttrMaxRdAtomic)
	AttrMinRNRTimer   AttrMask = AttrMask(rdma.AttrMinRNRTimer)
	AttrSendPSN       AttrMask = AttrMask(rdma.AttrSQPSN)
	AttrMaxPeerReads  AttrMask = AttrMask(rdma.AttrMaxDestRdAtomic)
	AttrDestQP        AttrMask = AttrMask(rdma.AttrDestQP)

	// RoCE has one port and one P_Key, which the move to INIT must still name.
	attrPKeyAndPort = AttrMask(rdma.AttrPKeyIndex | rdma.AttrPort)
)

// Modify sets the attributes that mask selects. Each change of state requires
// and allows those that the specification lists. [QP.Connect] does this for the
// usual case.
func (qp *QP) Modify(attr QPAttr, mask AttrMask) error {
	op := "modify QP"
	if mask&AttrState != 0 {
		op = "move QP to " + attr.State.String()
		if attr.State == StateInit {
			mask |= attrPKeyAndPort
		}
	}
	return qp.obj.control(op, func() (err error) {
		b := rdma.QPAttr{
			State: rdma.QPState(attr.State), NotifyDrained: attr.NotifyDrained, Access: rdma.Access(attr.Access), QKey: attr.QKey,
			DestQP: wire.QPN(attr.DestQP), SQPSN: wire.PSN(attr.SendPSN), RQPSN: wire.PSN(attr.RecvPSN),
			Timeout: attr.Timeout, RetryCount: attr.RetryCount, RNRRetry: attr.RNRRetry, MinRNRTimer: attr.MinRNRTimer,
			MaxRdAtomic: attr.MaxReads, MaxDestRdAtomic: attr.MaxPeerReads,
		}
		if mask&AttrPathMTU != 0 {
			b.PathMTU = rdma.MTUOf(attr.PathMTU)
			if b.PathMTU.Bytes() != attr.PathMTU {
				return invalid("PathMTU %d is not 256, 512, 1024, 2048 or 4096", attr.PathMTU)
			}
		}
		if mask&AttrAddress != 0 {
			b.Address, err = qp.obj.dev.resolve(attr.Address)
			if err != nil {
				return err
			}
		}
		return qp.modify(&b, rdma.AttrMask(mask))
	})
}

// modify is called within a control call.
func (qp *QP) modify(attr *rdma.QPAttr, mask rdma.AttrMask) error {
	changesState, resets := mask&rdma.AttrState != 0, attr.State == rdma.QPReset
	if changesState && resets { // which empties the queues
		for _, l := range qp.obj.locks {
			l.Lock()
			defer l.Unlock()
		}
	}
	if err := qp.impl.Modify(attr, mask); err != nil || !changesState {
		return err
	}
	qp.ready.Store(attr.State >= rdma.QPRTS)
	if resets {
		qp.purge()
	}
	return nil
}

// Query returns the QP's present attributes.
func (qp *QP) Query() (QPAttr, error) {
	var attr QPAttr
	err := qp.obj.control("query QP", func() error {
		b, err := qp.impl.Query()
		if err != nil {
			return err
		}
		attr = QPAttr{
			State: QPState(b.State), Draining: b.Draining, Access: Access(b.Access), QKey: b.QKey,
			PathMTU: b.PathMTU.Bytes(), DestQP: uint32(b.DestQP), SendPSN: uint32(b.SQPSN), RecvPSN: uint32(b.RQPSN),
			Timeout: b.Timeout, RetryCount: b.RetryCount, RNRRetry: b.RNRRetry, MinRNRTimer: b.MinRNRTimer,
			MaxReads: b.MaxRdAtomic, MaxPeerReads: b.MaxDestRdAtomic,
		}
		a := b.Address
		if a.Dst == netip.IPv6Unspecified() {
			return nil
		}
		attr.Address = Address{Dest: a.Dst, TrafficClass: a.TrafficClass, HopLimit: a.HopLimit, FlowLabel: a.FlowLabel, ServiceLevel: a.ServiceLevel}
		port, err := qp.obj.dev.impl.Port()
		if i := slices.IndexFunc(port.GIDs, func(g backend.GIDEntry) bool { return g.Index == a.GIDIndex }); i >= 0 {
			attr.Address.Source = port.GIDs[i].Addr
		}
		return err
	})
	return attr, err
}

// Failure says why the QP, or one of its requests, last failed: which key was
// refused and for what, say, where a completion has only its [Status]. The error
// wraps a [*Cause]. It is nil if nothing has failed, and always on a kernel device.
func (qp *QP) Failure() error {
	return qp.obj.control(fmt.Sprint("QP ", qp.Number()), qp.impl.Failure)
}

// An Endpoint is what a peer must know of a QP to connect to it by hand. It can
// be sent as JSON or gob.
type Endpoint struct {
	Addr     netip.Addr
	QP       uint32
	PSN      uint32 // the first that it sends
	MTU      int    // the largest path MTU that it accepts; 0 means any
	MaxReads int    // the READs and atomics that it serves at once; 0 means as many as we do
}

// Endpoint describes the QP for its peer. Addr is the device's first IPv4
// address, or else its first global one, or else its link-local one. To use
// another, change Addr, and give Connect the same as Address.Source.
func (qp *QP) Endpoint() (Endpoint, error) {
	dev := qp.obj.dev
	port, err := dev.Port()
	switch {
	case err != nil:
		return Endpoint{}, err
	case qp.obj.closed.Load():
		return Endpoint{}, failed("describe QP", ErrClosed)
	case len(port.Addrs) == 0:
		return Endpoint{}, fmt.Errorf("verbs: %s has no IP address: %w", dev.offer.Interface, syscall.EADDRNOTAVAIL)
	}
	addr := firstOf(port.Addrs, netip.Addr.Is4, netip.Addr.IsGlobalUnicast, netip.Addr.IsValid)
	return Endpoint{Addr: addr, QP: qp.Number(), PSN: qp.firstPSN, MTU: port.MTU, MaxReads: dev.reads()}, nil
}

// firstOf returns the first address that passes the first test that any passes.
func firstOf(addrs []netip.Addr, tests ...func(netip.Addr) bool) netip.Addr {
	for _, test := range tests {
		if i := slices.IndexFunc(addrs, test); i >= 0 {
			return addrs[i]
		}
	}
	return netip.Addr{}
}

// reads is the depth of READs and atomics that a QP gets by default.
func (d *Device) reads() int { return min(d.limits.MaxReads, 16) }

// Connect takes an RC or UC QP from INIT to RTS, as the peer of another. Both
// ends call it with the other's [QP.Endpoint] before either sends.
//
// It picks the largest MTU that both ends carry. An RC QP waits for ever for a
// peer that has posted no receive, and fails after 8 tries of 268 ms at one that
// does not answer. The functions in adjust may change any of this before it is set.
func (qp *QP) Connect(peer Endpoint, adjust ...func(*QPAttr)) error {
	if qp.typ == UD {
		return failed("connect QP", invalid("a UD QP has no peer; give each request a Destination"))
	}
	dev := qp.obj.dev
	port, err := dev.Port()
	if err != nil {
		return err
	}
	attr := QPAttr{
		Access: remoteAccess, Address: Address{Dest: peer.Addr}, PathMTU: min(port.MTU, cmp.Or(peer.MTU, port.MTU)),
		DestQP: peer.QP, SendPSN: qp.firstPSN, RecvPSN: peer.PSN,
		Timeout: 16, RetryCount: 7, RNRRetry: 7, MinRNRTimer: 12,
		MaxReads: uint8(min(dev.reads(), cmp.Or(peer.MaxReads, dev.reads()))), MaxPeerReads: uint8(dev.reads()),
	}
	if !peer.Addr.IsLinkLocalUnicast() { // the peer expects the address that Endpoint gave it
		attr.Address.Source = firstOf(port.Addrs, func(a netip.Addr) bool {
			return a.Is4() == peer.Addr.Unmap().Is4() && a.IsGlobalUnicast()
		})
	}
	for _, f := range adjust {
		f(&attr)
	}
	toRTR := AttrState | AttrAccess | AttrAddress | AttrPathMTU | AttrDestQP | AttrRecvPSN
	toRTS := AttrState | AttrSendPSN
	if qp.typ == RC {
		toRTR |= AttrMaxPeerReads | AttrMinRNRTimer
		toRTS |= AttrTimeout | AttrRetryCount | AttrRNRRetry | AttrMaxReads
	}
	attr.State = StateRTR
	if err := qp.Modify(attr, toRTR); err != nil {
		return err
	}
	attr.State = StateRTS
	return qp.Modify(attr, toRTS)
}
