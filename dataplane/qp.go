package dataplane

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/engine"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// QPStatus is a snapshot of a QP.
type QPStatus = transport.Status

// QPSpec describes a queue pair.
type QPSpec struct {
	Type           rdma.QPType
	PD             uint32
	SendCQ, RecvCQ *CQ
	SRQ            *SRQ
	Caps           rdma.QPCaps
	SignalAll      bool
	OnEvent        func(rdma.EventType)
	Watcher        cause.Watcher // may be nil

	srqs transport.XRCSRQs // see XRCDomain.CreateQP
}

// QP is a queue pair.
type QP struct {
	client           *Client
	worker           *linkWorker
	onEngine         *engine.QP
	config           transport.Config
	leaveTrace       func() // nil unless it is traced
	number           wire.QPN
	slot             int
	kind             rdma.QPType
	caps             rdma.QPCaps
	sq               abi.Ring
	sendMap, recvMap Mapping

	control   sync.Mutex // serialises Modify and Destroy, and guards the fields below
	routes    []*route   // of its paths, as of the last Modify
	destroyed bool
}

func (spec *QPSpec) check() error {
	if !slices.Contains([]rdma.QPType{rdma.QPTypeRC, rdma.QPTypeUC, rdma.QPTypeUD, rdma.QPTypeXRCSend}, spec.Type) && spec.srqs == nil {
		return fmt.Errorf("a client has no QPs of type %v: %w", spec.Type, unix.EOPNOTSUPP)
	}
	if spec.SendCQ == nil || spec.RecvCQ == nil {
		return fmt.Errorf("a QP needs a send CQ and a receive CQ: %w", unix.EINVAL)
	}
	caps := &spec.Caps
	if spec.SRQ != nil || spec.Type.XRC() {
		caps.MaxRecvWR, caps.MaxRecvSGE = 0, 0
	}
	return cmp.Or(
		cause.CheckSize("max_send_wr", caps.MaxSendWR, 0, MaxWR),
		cause.CheckSize("max_recv_wr", caps.MaxRecvWR, 0, MaxWR),
		cause.CheckSize("max_send_sge", caps.MaxSendSGE, 0, MaxSGE),
		cause.CheckSize("max_recv_sge", caps.MaxRecvSGE, 0, MaxSGE),
		cause.CheckSize("max_inline_data", caps.MaxInline, 0, MaxInline),
	)
}

// CreateQP makes a queue pair in the RESET state, on the worker that has the fewest.
func (c *Client) CreateQP(spec QPSpec) (*QP, error) {
	if err := spec.check(); err != nil {
		return nil, err
	}
	q := &QP{client: c, kind: spec.Type, caps: spec.Caps, slot: -1}
	q.worker = slices.MinFunc(c.dev.workers, func(a, b *linkWorker) int { return int(a.qps.Load() - b.qps.Load()) })
	q.worker.qps.Add(1)
	rq, err := q.makeRings(spec)
	if err == nil {
		err = q.takeNumbers()
	}
	if err != nil {
		q.free()
		return nil, err
	}
	d := c.dev
	q.config = transport.Config{
		Type: spec.Type, Number: q.number, PD: spec.PD, Memory: c.space, SQ: q.sq, RQ: rq, SRQs: spec.srqs,
		SendCQ: spec.SendCQ.queue, RecvCQ: spec.RecvCQ.queue, MaxSendSGE: q.caps.MaxSendSGE, MaxInline: q.caps.MaxInline,
		SignalAll: spec.SignalAll, MaxMessage: d.cfg.MaxMessage, Watcher: spec.Watcher, Tracer: c.newTracer(),
		OnEvent:       orIgnore(spec.OnEvent),
		OnFirstPacket: func() { d.noteFirstPacket(q.number) },
		OnFailure: func(why string) {
			d.noteFailure("qpn", uint32(q.number), "pid", c.owner.PID, "comm", c.owner.Program, "cause", why)
		},
	}
	q.onEngine = c.workers[q.worker.index].NewQP(q.slot, q.config)
	q.worker.Do(engine.Request{QP: q.onEngine, Run: engine.Control.AddQP})
	if c.track != nil {
		q.leaveTrace = c.track.OnFinish(q.endTrace)
	}
	d.mu.Lock()
	d.link.QPs.Set(uint32(q.number), q.onEngine)
	d.mu.Unlock()
	if q.kind == rdma.QPTypeUD {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.datagramQPs[q] = struct{}{}
	}
	return q, nil
}

// copiedEntryBytes leaves a send queue entry room for a copy of 288 bytes.
const copiedEntryBytes = 512

func (q *QP) makeRings(spec QPSpec) (rq *transport.RecvQueue, err error) {
	rings, caps := q.client.rings, &q.caps
	// The gather list and the inline data share their room, and each may use all of it.
	caps.MaxSendSGE = max(1, caps.MaxSendSGE, (caps.MaxInline+abi.SGEBytes-1)/abi.SGEBytes)
	caps.MaxInline = caps.MaxSendSGE * abi.SGEBytes
	entryBytes := max(abi.SendWQEBytes+caps.MaxInline, copiedEntryBytes)
	// The receive queue comes first, as in the order in which clients map them.
	if spec.SRQ != nil {
		rq = spec.SRQ.queue
	} else {
		var ring abi.Ring
		ring, q.recvMap, err = rings.alloc(caps.MaxRecvWR, recvEntryBytes(caps.MaxRecvSGE))
		if err != nil {
			return nil, err
		}
		caps.MaxRecvWR, rq = ring.Cap(), transport.NewRecvQueue(ring, spec.PD, caps.MaxRecvSGE)
	}
	q.sq, q.sendMap, err = rings.alloc(caps.MaxSendWR, entryBytes)
	caps.MaxSendWR = q.sq.Cap()
	return rq, err
}

func (q *QP) takeNumbers() error {
	c := q.client
	c.mu.Lock()
	defer c.mu.Unlock()
	slot, ok := c.slots[q.worker.index].take(abi.QPSlots)
	if !ok {
		return fmt.Errorf("a client has at most %d QPs on each worker: %w", abi.QPSlots, unix.ENOMEM)
	}
	q.slot, c.qps[q] = slot, struct{}{}
	d := c.dev
	d.mu.Lock()
	defer d.mu.Unlock()
	number, ok := d.link.QPs.Add()
	if !ok {
		return fmt.Errorf("the link has no QP number left: %w", unix.ENOMEM)
	}
	q.number = wire.QPN(number)
	return d.port.Steer(q.number, true)
}

// free undoes CreateQP, as far as that came.
func (q *QP) free() {
	c := q.client
	d := c.dev
	if q.number != 0 {
		d.mu.Lock()
		_ = d.port.Steer(q.number, false) // the engine drops what still comes
		d.link.QPs.Delete(uint32(q.number))
		d.mu.Unlock()
	}
	c.rings.release(q.sendMap)
	c.rings.release(q.recvMap)
	q.worker.qps.Add(-1)
	if q.slot >= 0 {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.slots[q.worker.index].put(q.slot)
		delete(c.qps, q)
		delete(c.datagramQPs, q)
	}
}

// Number is the QPN. No number comes back before 16 million others were tried,
// so a destroyed QP's completions and packets cannot pass for a new one's.
func (q *QP) Number() wire.QPN { return q.number }

// Handle is the QP's number in the doorbell area.
func (q *QP) Handle() uint32 { return abi.QPHandle(q.worker.index, q.slot) }

// Caps returns the real sizes, which may be larger than those asked for.
func (q *QP) Caps() rdma.QPCaps { return q.caps }

// SendMapping is where the send queue is.
func (q *QP) SendMapping() Mapping { return q.sendMap }

// RecvMapping is where the receive queue is. It is zero for a QP on an SRQ.
func (q *QP) RecvMapping() Mapping { return q.recvMap }

// change runs f once the QP has no copy under way, unless the QP is destroyed or the copy stays blocked.
func (q *QP) change(f func(engine.Control) error) (err error) {
	ran := q.worker.DoWithin(copyPatience, engine.Request{QP: q.onEngine, Run: func(c engine.Control) {
		err = errDestroyed
		if !c.Destroyed() {
			err = f(c)
		}
	}})
	if !ran {
		return errBlocked
	}
	return err
}

// Modify changes the attributes in mask, or none.
func (q *QP) Modify(a rdma.QPAttr, mask rdma.AttrMask) error {
	q.control.Lock()
	defer q.control.Unlock()
	d := q.client.dev
	held := len(q.routes)
	err := q.addRoutes(a, mask)
	destination := func(now rdma.QPAttr) *engine.Destination {
		r := q.routes[slices.IndexFunc(q.routes, func(r *route) bool { return r.leads(now.Address) })]
		return r.destination(d.flowOf(now.Address, wire.SourcePort(now.Address.FlowLabel, q.number, now.DestQP), true))
	}
	var now rdma.QPAttr
	if err == nil {
		err = q.change(func(c engine.Control) error {
			err := c.Modify(a, mask, destination)
			now = c.Status(q.onEngine).Attr
			return err
		})
	}
	var kept []*route
	for i, r := range q.routes {
		if err != nil && i < held || err == nil && (r.leads(now.Address) || r.leads(now.AltAddress)) && !slices.Contains(kept, r) {
			kept = append(kept, r)
		} else {
			d.dropRoute(r)
		}
	}
	q.routes = kept
	return err
}

// addRoutes resolves the addresses of a change.
func (q *QP) addRoutes(a rdma.QPAttr, mask rdma.AttrMask) error {
	addresses, d := a.Addresses(mask), q.client.dev
	if len(addresses) == 0 {
		return nil
	}
	// Resolving may take long, so see first that the rest is in order.
	if err := q.change(func(c engine.Control) error { return c.Check(a, mask) }); err != nil {
		return err
	}
	for _, address := range addresses {
		r, err := d.routeFor(address)
		if err != nil {
			return err
		}
		q.routes = append(q.routes, r)
		if mtu := int(d.link.PathMTU.Load()); mask&rdma.AttrPathMTU != 0 && a.PathMTU.Bytes() > mtu && !r.hop.Load().Local {
			return fmt.Errorf("path MTU %d does not fit the link, whose largest is %d; raise the MTU of %s, or choose a smaller path MTU: %w",
				a.PathMTU.Bytes(), mtu, d.cfg.Interface, unix.EINVAL)
		}
	}
	return nil
}

// Status returns a snapshot. That of a destroyed QP is in the error state.
func (q *QP) Status() (s QPStatus) {
	q.worker.Do(engine.Request{QP: q.onEngine, DuringCopy: true, Run: func(c engine.Control) { s = c.Status(q.onEngine) }})
	return s
}

// Fail puts the QP in the error state, with a fatal event. If a copy stays blocked, that happens when it ends.
func (q *QP) Fail(why string) {
	fail := engine.Request{QP: q.onEngine, Run: func(c engine.Control) {
		if !c.Destroyed() {
			c.Fail(why)
		}
	}}
	if !q.worker.DoWithin(copyPatience, fail) {
		q.worker.Submit(fail)
	}
}

// Destroy frees the QP, after the UD or UC sends that were posted before have left.
// It fails with ETIMEDOUT, and leaves the QP as it was, if a copy stays blocked on the program's pages.
func (q *QP) Destroy() error {
	if !q.kind.Reliable() {
		drain(q)
	}
	err := q.change(func(c engine.Control) error {
		c.Destroy()
		return nil
	})
	if errors.Is(err, errBlocked) {
		return err
	}
	q.forget()
	return nil
}

// forget frees what is left of a QP that its engine has destroyed.
func (q *QP) forget() {
	q.control.Lock()
	defer q.control.Unlock()
	if !q.destroyed {
		q.destroyed = true
		if q.leaveTrace != nil {
			q.leaveTrace()
		}
		for _, r := range q.routes {
			q.client.dev.dropRoute(r)
		}
		q.client.dev.detachAll(q)
		q.free()
	}
}
