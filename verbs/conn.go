package verbs

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/rdma"
)

// ConnConfig describes the QP that [Dial] or [Listener.Accept] makes. The zero value works.
type ConnConfig struct {
	Caps QPCaps
	// PrivateData goes to the peer: up to 56 bytes from Dial, and 196 from Accept.
	PrivateData []byte
	// Prepare, if set, is called before the peer can send. It is the place to post receives.
	Prepare func(*QP) error
}

// A Conn is a connection made through the connection manager, with an RC QP that is ready to send.
type Conn struct {
	id *cmID
	cmBinding
	qp          *QP
	ownsQP      bool
	privateData []byte
	closed      atomic.Bool
	stopped     sync.Once // the QP sends and receives no more
}

func newConn(id *cmID, place cmBinding, qp *QP, privateData []byte) *Conn {
	c := &Conn{id: id, cmBinding: place, qp: qp, privateData: privateData}
	context.AfterFunc(id.life, func() {
		c.stopped.Do(func() {
			c.flush()
			_ = id.impl.Disconnect() // fails only if the ID has gone, which tells the peer as well
		})
	})
	return c
}

// flush fails only for a QP that has gone.
func (c *Conn) flush() { _ = c.qp.Modify(QPAttr{State: StateError}, AttrState) }

// QP returns the connection's queue pair.
func (c *Conn) QP() *QP { return c.qp }

// PrivateData returns what the peer sent when it connected or accepted. The
// message carries no length, so the data is padded with zeros.
func (c *Conn) PrivateData() []byte { return c.privateData }

// LocalAddr returns this end's address and port.
func (c *Conn) LocalAddr() netip.AddrPort { return c.local }

// RemoteAddr returns the peer's address and port.
func (c *Conn) RemoteAddr() netip.AddrPort { return c.remote }

// Done is closed when the connection ends. The QP then goes to the error state,
// and its outstanding requests complete with [StatusFlushed].
func (c *Conn) Done() <-chan struct{} { return c.id.life.Done() }

// Err says why the connection has ended, such as [ErrDisconnected]. Until then it is nil.
func (c *Conn) Err() error { return context.Cause(c.id.life) }

// Close disconnects. It does not wait for sends, so take their completions
// first. If [Dial] or [Listener.Accept] made the QP, Close also closes it, with
// its CQs, its PD and that PD's regions.
func (c *Conn) Close() error {
	if c.closed.Swap(true) {
		return failed("close connection", ErrClosed)
	}
	c.stopped.Do(func() {
		c.id.end(ErrClosed)
		if !c.ownsQP {
			c.flush()
		}
	})
	defer c.id.destroy() // which tells the peer, once the QP is still
	if c.ownsQP {
		return closeWithPD(c.qp)
	}
	return nil
}

// newQP makes a QP in a PD of its own, so that one peer's keys are no use to another.
func (config ConnConfig) newQP(dev *Device) (*QP, error) {
	pd, err := dev.AllocPD()
	if err != nil {
		return nil, err
	}
	qp, err := pd.CreateQP(QPConfig{Caps: config.Caps})
	if err != nil {
		return nil, errors.Join(err, pd.Close())
	}
	if config.Prepare != nil {
		if err := config.Prepare(qp); err != nil {
			return nil, errors.Join(err, closeWithPD(qp))
		}
	}
	return qp, nil
}

// A handshake is Route.Connect or Request.Accept.
type handshake func(ctx context.Context, qp *QP, privateData []byte) (*Conn, error)

// own runs a handshake with a QP that then belongs to the connection.
func (connect handshake) own(ctx context.Context, qp *QP, privateData []byte) (*Conn, error) {
	c, err := connect(ctx, qp, privateData)
	if err != nil {
		return nil, errors.Join(err, closeWithPD(qp))
	}
	c.ownsQP = true
	return c, nil
}

// closeWithPD closes a QP with its PD and regions, but for those that are closed already.
func closeWithPD(qp *QP) error {
	dev := qp.pd.Device()
	dev.mu.Lock()
	regions := slices.Collect(maps.Keys(qp.pd.regions))
	dev.mu.Unlock()
	return errors.Join(closeAll(qp), closeAll(regions...), closeAll(qp.pd))
}

func (p cmBinding) checkQP(qp *QP, want QPType) error {
	if qp == nil || qp.typ != want {
		return invalid("it takes a QP of type %v", want)
	}
	if qp.obj.dev.offer != p.dev.offer {
		return invalid("the QP is on %s, and the peer is reached through %s", qp.obj.dev.offer.Name, p.dev.offer.Name)
	}
	return nil
}

// cmParams offers the peer all that the QP can do.
func (qp *QP) cmParams(privateData []byte) backend.CMParams {
	reads := uint8(qp.obj.dev.reads())
	return backend.CMParams{
		PrivateData: privateData, QPN: qp.Number(), SRQ: qp.srq != nil,
		ResponderResources: reads, InitiatorDepth: reads, RetryCount: 7, RNRRetryCount: 7,
	}
}

// ready takes qp from INIT to RTS with what the two ends have agreed.
func (id *cmID) ready(qp *QP) error {
	reads := uint8(qp.obj.dev.reads())
	for _, state := range []QPState{StateRTR, StateRTS} {
		a, err := id.impl.QPAttr(rdma.QPState(state))
		if err != nil {
			return id.explain(err)
		}
		a.State, a.MaxRdAtomic, a.MaxDestRdAtomic = rdma.QPState(state), min(a.MaxRdAtomic, reads), min(a.MaxDestRdAtomic, reads)
		a.MinRNRTimer = 12 // 0.64 ms; we let the peer retry for ever, so it need not wait rdma_cm's 655 ms
		if err := qp.obj.control("move QP to "+state.String(), func() error { return qp.modify(&a.QPAttr, a.Mask) }); err != nil {
			return err
		}
	}
	return nil
}
