package verbs

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// A QPType is a transport service.
type QPType uint8

// The transport services.
const (
	RC QPType = iota // reliable connection
	UC               // unreliable connection
	UD               // unreliable datagrams, of up to one MTU
)

var qpTypes = [...]rdma.QPType{RC: rdma.QPTypeRC, UC: rdma.QPTypeUC, UD: rdma.QPTypeUD}

func (t QPType) String() string {
	return nameOf(map[QPType]string{RC: "RC", UC: "UC", UD: "UD"}, t, "QP type")
}

// allows says whether UC or UD has an operation.
func (t QPType) allows(op Op) bool {
	return op == OpSend || op == OpSendImm || t == UC && (op == OpWrite || op == OpWriteImm || op == OpInvalidate)
}

const (
	defaultDepth  = 128
	defaultInline = 64
	remoteAccess  = AccessRemoteWrite | AccessRemoteRead | AccessRemoteAtomic | AccessFlushGlobal | AccessFlushPersistent
)

// QPCaps is the size of a QP's queues. In a [QPConfig], 0 means the default.
type QPCaps struct {
	MaxSendWR, MaxRecvWR   int // requests in each queue; 128 by default
	MaxSendSGE, MaxRecvSGE int // spans in a request; 1 by default
	MaxInline              int // bytes of [SendWR.Inline]; by default 64, or what the device has if that is less
}

// QPConfig describes a QP. The zero value gives an RC QP with CQs of its own.
type QPConfig struct {
	Type QPType
	// SendCQ and RecvCQ may be the same queue, and other QPs may share them. For one
	// that is nil the QP gets a CQ of its own, deep enough, which closes with it.
	SendCQ, RecvCQ *CQ
	SRQ            *SRQ // takes the place of the QP's receive queue
	Caps           QPCaps
	QKey           uint32 // on UD, what a sender must give
}

// A QP is a queue pair.
type QP struct {
	obj            object
	impl           backend.QP
	pd             *PD
	typ            QPType
	caps           QPCaps
	sendCQ, recvCQ *CQ
	ownCQs         []*CQ
	srq            *SRQ
	firstPSN       uint32
	ready          atomic.Bool // it has reached RTS
	groups         []rdma.GID  // guarded by obj.mu
	send           sendQueue
	recv           recvQueue
}

// CreateQP makes a queue pair. A UD QP is ready for use. An RC or UC QP is in
// the INIT state: it takes receives, and sends after [QP.Connect].
func (pd *PD) CreateQP(config QPConfig) (*QP, error) {
	caps := &config.Caps
	caps.MaxSendWR, caps.MaxSendSGE = cmp.Or(caps.MaxSendWR, defaultDepth), cmp.Or(caps.MaxSendSGE, 1)
	caps.MaxRecvWR, caps.MaxRecvSGE = cmp.Or(caps.MaxRecvWR, defaultDepth), cmp.Or(caps.MaxRecvSGE, 1)
	inline := caps.MaxInline
	caps.MaxInline = cmp.Or(inline, defaultInline)
	qp := &QP{pd: pd, typ: config.Type, sendCQ: config.SendCQ, recvCQ: config.RecvCQ, srq: config.SRQ, firstPSN: rand.Uint32() & wire.Mask24}
	if err := qp.create(config); err != nil {
		return nil, err
	}
	// hns grants less than it is asked for, with no error.
	if err := failed("create QP", cause.CheckSize("MaxInline", inline, 0, qp.caps.MaxInline)); err != nil {
		return nil, errors.Join(err, qp.Close())
	}
	if err := qp.prepare(config.QKey); err != nil {
		return nil, errors.Join(err, qp.Close())
	}
	return qp, nil
}

func (c QPConfig) check(l Limits) error {
	return cmp.Or(cause.CheckSize("Type", int(c.Type), int(RC), int(UD)),
		cause.CheckSize("MaxSendWR", c.Caps.MaxSendWR, 1, l.MaxWR), cause.CheckSize("MaxRecvWR", c.Caps.MaxRecvWR, 1, l.MaxWR),
		cause.CheckSize("MaxSendSGE", c.Caps.MaxSendSGE, 1, l.MaxSGE), cause.CheckSize("MaxRecvSGE", c.Caps.MaxRecvSGE, 1, l.MaxSGE),
		cause.CheckSize("MaxInline", c.Caps.MaxInline, 0, 1<<16))
}

func (qp *QP) create(config QPConfig) error {
	dev := qp.pd.obj.dev
	if err := config.check(dev.limits); err != nil {
		return failed("create QP", err)
	}
	spec := backend.QPSpec{
		Type:    qpTypes[config.Type],
		Caps:    rdma.QPCaps(config.Caps),
		OnEvent: func(e rdma.EventType) { dev.events.push(Event{Type: EventType(e), QP: qp}) },
	}
	uses, receives := []*object{&qp.pd.obj}, config.Caps.MaxRecvWR
	if qp.srq != nil {
		attr, err := qp.srq.Query()
		if err != nil {
			return err
		}
		spec.SRQ, spec.Caps.MaxRecvWR, spec.Caps.MaxRecvSGE = qp.srq.impl, 0, 0
		uses, receives = append(uses, &qp.srq.obj), attr.MaxWR
	}
	if err := cmp.Or(qp.supply(&qp.sendCQ, config.Caps.MaxSendWR), qp.supply(&qp.recvCQ, receives)); err != nil {
		return errors.Join(err, closeAll(qp.ownCQs...))
	}
	spec.SendCQ, spec.RecvCQ = qp.sendCQ.impl, qp.recvCQ.impl
	err := dev.control("create QP", func() (err error) {
		qp.impl, err = qp.pd.impl.CreateQP(spec)
		if err != nil {
			return err
		}
		qp.caps, qp.recv.impl = QPCaps(qp.impl.Caps()), qp.impl
		older, newer := qp.sendCQ, qp.recvCQ // another QP may have them the other way round
		if byAge(&older.obj, &newer.obj) > 0 {
			older, newer = newer, older
		}
		locks := slices.Compact([]sync.Locker{&qp.send.mu, &qp.recv.mu, &older.mu, &newer.mu})
		dev.adopt(&qp.obj, kindQP, qp.destroy, locks...)
		return nil
	}, append(uses, &qp.sendCQ.obj, &qp.recvCQ.obj)...)
	if err != nil {
		return errors.Join(err, closeAll(qp.ownCQs...))
	}
	return nil
}

// supply makes a CQ if the caller gave none. A device may round a work queue up
// to twice the size asked for.
func (qp *QP) supply(cq **CQ, requests int) (err error) {
	if *cq != nil {
		return nil
	}
	dev := qp.pd.obj.dev
	*cq, err = dev.CreateCQ(min(2*requests, dev.limits.MaxCQE))
	if err == nil {
		qp.ownCQs = append(qp.ownCQs, *cq)
	}
	return err
}

// prepare takes a new QP as far as it can go without a peer.
func (qp *QP) prepare(qkey uint32) error {
	if qp.typ != UD {
		return qp.Modify(QPAttr{State: StateInit, Access: remoteAccess}, AttrState|AttrAccess)
	}
	if err := qp.Modify(QPAttr{State: StateInit, QKey: qkey}, AttrState|AttrQKey); err != nil {
		return err
	}
	if err := qp.Modify(QPAttr{State: StateRTR}, AttrState); err != nil {
		return err
	}
	return qp.Modify(QPAttr{State: StateRTS, SendPSN: qp.firstPSN}, AttrState|AttrSendPSN)
}

// Number returns the QP number, by which peers and completions name it.
func (qp *QP) Number() uint32 { return qp.impl.Number() }

// Type returns the QP's transport service.
func (qp *QP) Type() QPType { return qp.typ }

// Caps returns the size of the QP's queues, which may be more than was asked for.
func (qp *QP) Caps() QPCaps { return qp.caps }

// PD returns the protection domain whose regions the QP reaches.
func (qp *QP) PD() *PD { return qp.pd }

// SendCQ returns the queue on which sends complete.
func (qp *QP) SendCQ() *CQ { return qp.sendCQ }

// RecvCQ returns the queue on which receives complete.
func (qp *QP) RecvCQ() *CQ { return qp.recvCQ }

// Attach makes a UD QP receive what is sent to a multicast group.
func (qp *QP) Attach(group netip.Addr) error {
	return qp.obj.control("attach to "+group.String(), func() error {
		if qp.typ != UD || !group.Unmap().IsMulticast() {
			return invalid("it takes a UD QP and a multicast address")
		}
		gid := rdma.GID(group.As16())
		if slices.Contains(qp.groups, gid) {
			return nil
		}
		err := qp.impl.Attach(gid)
		if err == nil {
			qp.groups = append(qp.groups, gid)
		}
		return err
	})
}

// Detach undoes Attach.
func (qp *QP) Detach(group netip.Addr) error {
	return qp.obj.control("detach from "+group.String(), func() error { return qp.detach(group.As16()) })
}

func (qp *QP) detach(gid rdma.GID) error {
	i := slices.Index(qp.groups, gid)
	if i < 0 {
		return invalid("the QP is not attached to it")
	}
	if err := qp.impl.Detach(gid); err != nil && !errors.Is(err, ErrDeviceLost) {
		return err
	}
	qp.groups = slices.Delete(qp.groups, i, i+1)
	return nil
}

func (qp *QP) destroy() error {
	for len(qp.groups) > 0 {
		if err := qp.detach(qp.groups[0]); err != nil {
			return err
		}
	}
	err := qp.impl.Close()
	if err == nil {
		qp.purge()
	}
	return err
}

// purge drops the QP's completions. Its CQs must be locked.
func (qp *QP) purge() {
	qp.sendCQ.impl.Purge(qp.Number())
	qp.recvCQ.impl.Purge(qp.Number())
}

// Close destroys the QP. Its outstanding requests never complete, and its
// completions that were not yet polled are dropped.
func (qp *QP) Close() error {
	if err := qp.obj.close(); err != nil {
		return err
	}
	return closeAll(qp.ownCQs...)
}
