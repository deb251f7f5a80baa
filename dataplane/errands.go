package dataplane

import (
	"sync"

	"github.com/roced/roced/internal/wire"
)

const (
	errandQueue = 4096
	// A worker runs this many between two steps.
	fewErrands = 16
)

// An errand is a MAD for the connection manager or, if it has a QPN, that QP's first packet.
type errand struct {
	mad MAD
	qpn wire.QPN
}

// errands is a link's worker.Errands. They run in order, since an RTU may come just before the first packet.
type errands struct {
	onMAD         func(MAD)
	onFirstPacket func(wire.QPN)
	queue         chan errand
	delegated     chan struct{}
	running       sync.Mutex
}

func newErrands(cfg Config) *errands {
	return &errands{onMAD: cfg.OnMAD, onFirstPacket: cfg.OnFirstPacket, queue: make(chan errand, errandQueue), delegated: make(chan struct{}, 1)}
}

func (e *errands) add(item errand) bool {
	if e.onMAD == nil {
		return true
	}
	select {
	case e.queue <- item:
		return true
	default:
		return false
	}
}

func (e *errands) noteMAD(mad MAD) bool { return e.add(errand{mad: mad}) }

// noteFirstPacket leaves room for MADs.
func (e *errands) noteFirstPacket(qpn wire.QPN) {
	if len(e.queue) < errandQueue/2 {
		e.add(errand{qpn: qpn})
	}
}

func (e *errands) Pending() bool { return len(e.queue) > 0 }

func (e *errands) RunSome() {
	if e.running.TryLock() {
		e.run(fewErrands)
		e.running.Unlock()
	}
	e.Delegate()
}

func (e *errands) Delegate() {
	if e.Pending() {
		select {
		case e.delegated <- struct{}{}:
		default:
		}
	}
}

// run is called with running held.
func (e *errands) run(most int) {
	for range min(len(e.queue), most) {
		if item := <-e.queue; item.qpn == 0 {
			e.onMAD(item.mad)
		} else {
			e.onFirstPacket(item.qpn)
		}
	}
}

// serve runs those that are delegated. Once it has returned, none runs any more.
func (e *errands) serve(closed <-chan struct{}) {
	for {
		select {
		case <-e.delegated:
			e.running.Lock()
			e.run(errandQueue)
			e.running.Unlock()
		case <-closed:
			e.running.Lock()
			return
		}
	}
}
