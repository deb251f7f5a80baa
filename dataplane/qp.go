package dataplane

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// QPStatus is a snapshot of a QP.
type QPStatus = transport.Status

// QPStats are a QP's counters.
type QPStats = transport.Stats

// QPSpec describes a queue pair.
type QPSpec struct {
	Type           rdma.QPType
	PD             uint32
	SendCQ, RecvCQ *CQ
	SRQ            *SRQ
	Caps           rdma.QPCaps
	SignalAll      bool
	OnEvent        func(rdma.EventType)
}

// QP is a queue pair.
type QP struct {
	member           *member
	number           wire.QPN
	slot             int
	kind             rdma.QPType
	pd               uint32
	caps             rdma.QPCaps
	sq               abi.Ring
	sendMap, recvMap Mapping

	control   sync.Mutex // serialises Modify and Destroy
	destroyed bool

	// The worker's own.
	transport *transport.QP
	to        *destination // nil until a connected QP has an address
	mtu       int
	gone      bool
	rungAt    uint32 // the send queue's producer index at the last doorbell
	scheduling
}

func (spec *QPSpec) check() error {
	if spec.Type != rdma.QPTypeRC && spec.Type != rdma.QPTypeUC && spec.Type != rdma.QPTypeUD {
		return fmt.Errorf("QP type %v is none of RC, UC and UD: %w", spec.Type, unix.EOPNOTSUPP)
	}
	if spec.SendCQ == nil || spec.RecvCQ == nil {
		return fmt.Errorf("a QP needs a send CQ and a receive CQ: %w", unix.EINVAL)
	}
	caps := &spec.Caps
	if spec.SRQ != nil {
		caps.MaxRecvWR, caps.MaxRecvSGE = 0, 0
	}
	return cmp.Or(
		checkRange("max_send_wr", caps.MaxSendWR, 0, MaxWR),
		checkRange("max_recv_wr", caps.MaxRecvWR, 0, MaxWR),
		checkRange("max_send_sge", caps.MaxSendSGE, 0, MaxSGE),
		checkRange("max_recv_sge", caps.MaxRecvSGE, 0, MaxSGE),
		checkRange("max_inline_data", caps.MaxInline, 0, MaxInline),
	)
}

// CreateQP makes a queue pair in the RESET state, on the worker that has the fewest.
func (c *Client) CreateQP(spec QPSpec) (*QP, error) {
	if err := spec.check(); err != nil {
		return nil, err
	}
	q := &QP{kind: spec.Type, pd: spec.PD, caps: spec.Caps, slot: -1}
	q.timerIndex = noTimer
	q.member = slices.MinFunc(c.members, func(a, b *member) int { return int(a.worker.load.Load() - b.worker.load.Load()) })
	q.member.worker.load.Add(1)
	rq, err := q.makeRings(spec)
	if err == nil {
		err = q.takeNumbers()
	}
	if err != nil {
		q.free()
		return nil, err
	}
	d, w := c.dev, q.member.worker
	q.transport = transport.New(transport.Config{
		Type: spec.Type, Number: q.number, PD: spec.PD, Memory: c.space, SQ: q.sq, RQ: rq,
		SendCQ: spec.SendCQ.queue, RecvCQ: spec.RecvCQ.queue, MaxSendSGE: q.caps.MaxSendSGE, MaxInline: q.caps.MaxInline,
		SignalAll: spec.SignalAll, MaxMessage: d.cfg.MaxMessage, MaxWindow: w.window, MaxWindowBytes: maxWindowBytes,
		OnEvent:       orIgnore(spec.OnEvent),
		OnFirstPacket: func() { d.noteFirstPacket(q.number) },
		OnFailure:     func(cause string) { d.noteFailure("qpn", uint32(q.number), "cause", cause) },
	})
	w.do(func() { q.member.seat(q.slot, q) })
	d.mu.Lock()
	d.qps.Set(uint32(q.number), q)
	d.mu.Unlock()
	if q.kind == rdma.QPTypeUD {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.datagramQPs[q] = struct{}{}
	}
	return q, nil
}

func (q *QP) makeRings(spec QPSpec) (rq *transport.RecvQueue, err error) {
	rings, caps := q.member.client.rings, &q.caps
	// The gather list and the inline data share their room, and each may use all of it.
	caps.MaxSendSGE = max(1, caps.MaxSendSGE, (caps.MaxInline+abi.SGEBytes-1)/abi.SGEBytes)
	caps.MaxInline = caps.MaxSendSGE * abi.SGEBytes
	if q.sq, q.sendMap, err = rings.alloc(caps.MaxSendWR, abi.SendWQEBytes+caps.MaxInline); err != nil {
		return nil, err
	}
	caps.MaxSendWR = q.sq.Cap()
	if spec.SRQ != nil {
		return spec.SRQ.queue, nil
	}
	var ring abi.Ring
	ring, q.recvMap, err = rings.alloc(caps.MaxRecvWR, recvEntryBytes(caps.MaxRecvSGE))
	caps.MaxRecvWR = ring.Cap()
	return transport.NewRecvQueue(ring, spec.PD, caps.MaxRecvSGE), err
}

func (q *QP) takeNumbers() error {
	c := q.member.client
	c.mu.Lock()
	defer c.mu.Unlock()
	slot, ok := q.member.slots.take(abi.QPSlots)
	if !ok {
		return fmt.Errorf("a client has at most %d QPs on each worker: %w", abi.QPSlots, unix.ENOMEM)
	}
	q.slot, c.qps[q] = slot, struct{}{}
	d := c.dev
	d.mu.Lock()
	defer d.mu.Unlock()
	number, ok := d.qps.Add()
	if !ok {
		return fmt.Errorf("the link has no QP number left: %w", unix.ENOMEM)
	}
	q.number = wire.QPN(number)
	return d.port.Steer(q.number, true)
}

// free undoes CreateQP, as far as that came.
func (q *QP) free() {
	c := q.member.client
	d := c.dev
	if q.number != 0 {
		d.mu.Lock()
		_ = d.port.Steer(q.number, false) // the engine drops what still comes
		d.qps.Delete(uint32(q.number))
		d.mu.Unlock()
	}
	c.rings.release(q.sendMap)
	c.rings.release(q.recvMap)
	q.member.worker.load.Add(-1)
	if q.slot >= 0 {
		c.mu.Lock()
		defer c.mu.Unlock()
		q.member.slots.put(q.slot)
		delete(c.qps, q)
		delete(c.datagramQPs, q)
	}
}

// Number is the QPN. No number comes back before 16 million others were tried,
// so a destroyed QP's completions and packets cannot pass for a new one's.
func (q *QP) Number() wire.QPN { return q.number }

// Handle is the QP's number in the doorbell area.
func (q *QP) Handle() uint32 { return abi.QPHandle(q.member.worker.index, q.slot) }

// Caps returns the real sizes, which may be larger than those asked for.
func (q *QP) Caps() rdma.QPCaps { return q.caps }

// SendMapping is where the send queue is.
func (q *QP) SendMapping() Mapping { return q.sendMap }

// RecvMapping is where the receive queue is. It is zero for a QP on an SRQ.
func (q *QP) RecvMapping() Mapping { return q.recvMap }

// onWorker runs f as a turn of the QP, and reports false if the QP is destroyed.
func (q *QP) onWorker(f func(*transport.Turn)) (ran bool) {
	w := q.member.worker
	w.do(func() {
		if ran = !q.gone; ran {
			w.out.serve(q)
			f(w.turn)
			w.account(q)
		}
	})
	return ran
}

// Modify changes the attributes in mask, or none.
func (q *QP) Modify(a rdma.QPAttr, mask rdma.AttrMask) error {
	q.control.Lock()
	defer q.control.Unlock()
	d, w := q.member.client.dev, q.member.worker
	var spare *route // the one to drop in the end
	defer func() { d.dropRoute(spare) }()
	var err error
	if mask&rdma.AttrAV != 0 {
		// Resolving may take long, so see first that the rest is in order.
		if q.onWorker(func(*transport.Turn) { err = q.transport.Check(a, mask) }); err != nil {
			return err
		}
		if spare, err = d.useRoute(a.Address); err != nil {
			return err
		}
		if mtu := int(d.pathMTU.Load()); mask&rdma.AttrPathMTU != 0 && a.PathMTU.Bytes() > mtu && !spare.hop.Load().local {
			return fmt.Errorf("path MTU %d does not fit the link, whose largest is %d; raise the MTU of %s, or choose a smaller path MTU: %w",
				a.PathMTU.Bytes(), mtu, d.cfg.Interface, unix.EINVAL)
		}
	}
	err = errDestroyed
	q.onWorker(func(t *transport.Turn) {
		q.transport.Acknowledge(t)
		if err = q.transport.Modify(t, a, mask); err != nil {
			return
		}
		now := q.transport.Status()
		if q.mtu = now.Attr.PathMTU.Bytes(); spare != nil || now.Attr.State == rdma.QPReset {
			spare = q.connect(spare, now.Attr)
		}
		if now.SendQueued > 0 {
			w.schedule(q)
		}
	})
	return err
}

// connect points the QP along a route, or none, and returns the one that it had.
func (q *QP) connect(r *route, a rdma.QPAttr) (old *route) {
	w := q.member.worker
	if q.to != nil {
		old = q.to.route
		w.leavePeer(q)
	}
	q.to = nil
	if r != nil {
		sourcePort := wire.SourcePort(a.Address.FlowLabel, q.number, a.DestQP)
		q.to = &destination{route: r, flow: w.dev.flowOf(a.Address, sourcePort, true)}
		w.joinPeer(q, r.key.dst)
	}
	return old
}

// Status returns a snapshot. That of a destroyed QP is in the error state.
func (q *QP) Status() QPStatus {
	s := QPStatus{Attr: rdma.QPAttr{State: rdma.QPError, CurState: rdma.QPError}}
	q.onWorker(func(*transport.Turn) { s = q.transport.Status() })
	s.Worker = q.member.worker.index
	return s
}

// Fail puts the QP in the error state, with a fatal event.
func (q *QP) Fail(cause string) {
	q.onWorker(func(t *transport.Turn) {
		q.transport.Acknowledge(t)
		q.transport.Fail(t, cause)
	})
}

// Destroy frees the QP, after the UD or UC sends that were posted before have left.
// It fails with ETIMEDOUT, and leaves the QP as it was, if a copy stays blocked on the program's pages.
func (q *QP) Destroy() error {
	if q.kind != rdma.QPTypeRC {
		drain(q)
	}
	q.destroy()
	return nil
}

func (c *Client) drainDatagrams() {
	c.mu.Lock()
	senders := slices.Collect(maps.Keys(c.datagramQPs))
	c.mu.Unlock()
	drain(senders...)
}

// drainTime bounds the wait for sends that cannot leave.
const drainTime = time.Second

// drain lets the sends that are queued now leave. A NIC sends them within
// microseconds, so programs take an unreliable send for done once it is posted.
func drain(qps ...*QP) {
	end := time.Now().Add(drainTime)
	for _, q := range qps {
		for left, at := -1, uint32(0); left != 0 && time.Now().Before(end); {
			if left > 0 {
				time.Sleep(100 * time.Microsecond)
			}
			alive := q.onWorker(func(*transport.Turn) {
				s, now := q.transport.Status(), q.sq.Consumer()
				if left < 0 {
					left, at = s.SendQueued, now
				}
				left, at = max(left-q.sq.Distance(at, now), 0), now
				if s.Attr.State != rdma.QPRTS {
					left = 0
				}
				if left > 0 {
					q.member.worker.schedule(q)
				}
			})
			if !alive {
				break
			}
		}
	}
}

func (q *QP) destroy() {
	q.control.Lock()
	defer q.control.Unlock()
	if q.destroyed {
		return
	}
	q.destroyed = true
	d, w := q.member.client.dev, q.member.worker
	var old *route
	w.do(func() {
		w.out.serve(q)
		q.transport.Acknowledge(w.turn)
		old, q.gone = q.connect(nil, rdma.QPAttr{}), true
		w.timers.remove(q)
		q.member.seat(q.slot, nil)
	})
	d.dropRoute(old)
	d.detachAll(q)
	q.free()
}
