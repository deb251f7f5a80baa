package engine

import (
	"encoding/binary"
	"sync/atomic"
	"unsafe"

	"github.com/roced/roced/dataplane/internal/memory"
)

// The client's side of a bell, as docs/client-protocol.md has it.
const (
	turnAt, parcelAt                     = 12, 0x400
	turnThatUnpacks                      = 5
	parcelEmpty, parcelLeft, parcelTaken = 0, 1, 2
)

func (p *program) bellBytes(worker int) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(p.doorbells.Bell(worker))), 0x1000)
}

func (p *program) bellWord(worker, at int) *atomic.Uint32 {
	return (*atomic.Uint32)(unsafe.Pointer(&p.bellBytes(worker)[at]))
}

// giveTurns has some programs wait for the next step, and lets some take a parcel that they then are slow to finish.
func (n *node) giveTurns() {
	w, worker := n.host.world, n.engine.index
	for _, p := range n.host.unpackers {
		p.bellWord(worker, turnAt).Store(pick[uint32](w.rand, 0, turnThatUnpacks, turnThatUnpacks))
	}
}

// offerParcels follows a step. A program unpacks at once, or slowly, or not at all.
func (n *node) offerParcels() {
	w, worker := n.host.world, n.engine.index
	for _, p := range n.host.unpackers {
		if p.bellWord(worker, parcelAt).Load() != parcelLeft {
			continue
		}
		if fate := w.rand.IntN(4); fate > 0 {
			p.bellWord(worker, parcelAt).Store(parcelTaken)
			w.after(pick(w.rand, 0, 0, w.someTime()), func() { p.unpack(worker) })
		}
	}
}

func (p *program) unpack(worker int) {
	parcel, order := p.bellBytes(worker)[parcelAt:], binary.NativeEndian
	for stores := parcel[8:][:order.Uint32(parcel[4:])]; len(stores) > 0; {
		length := order.Uint64(stores[8:])
		(&addressSpace{host: p.host}).Write([]memory.Segment{{Addr: order.Uint64(stores), Data: stores[16:][:length]}})
		stores = stores[16+(length+7)&^7:]
	}
	p.bellWord(worker, parcelAt).Store(parcelEmpty)
}

// awaitsParcel reports whether the QP's completions must not be taken yet.
func (e *end) awaitsParcel() bool {
	worker := e.qp.owner.Load().index
	return e.qp.copying == placing && e.program.bellWord(worker, parcelAt).Load() != parcelEmpty && !e.world.ignoreParcels
}
