package abi

import (
	"encoding/binary"
	"sync/atomic"
)

// A Parcel is a few stores that a worker leaves to a thread of the client, which makes them without a system call.
// The completions that rest on them are in the CQs already, and the client takes none while any parcel is not empty.
//
//c:export
type Parcel struct {
	state  atomic.Uint32
	length uint32
	// Each store is its address and its length, in 64 bits each, and its bytes, padded to a multiple of 8.
	stores [ParcelBytes]byte
}

// ParcelBytes is the room for stores.
const ParcelBytes = 0xc00 - 8

//c:export
const (
	parcelEmpty     = iota
	parcelLeft      // by the worker. Whoever changes this makes the stores, and then empties the parcel
	parcelTaken     // by a thread of the client
	parcelReclaimed // by the worker
)

// Room returns the place for AppendStore.
func (p *Parcel) Room() []byte { return p.stores[:0] }

// AppendStore adds to a parcel's room. It returns nil if the store does not fit.
func AppendStore(room []byte, addr uint64, data []byte) []byte {
	end := len(room) + 16 + (len(data)+7)&^7
	if end > cap(room) {
		return nil
	}
	room = binary.NativeEndian.AppendUint64(binary.NativeEndian.AppendUint64(room, addr), uint64(len(data)))
	return append(room, data...)[:end]
}

// Leave offers the client what was appended.
func (p *Parcel) Leave(stores []byte) {
	p.length = uint32(len(stores))
	p.state.Store(parcelLeft)
}

// Reclaim reports whether the worker has the parcel back, with its stores not made.
func (p *Parcel) Reclaim() bool { return p.state.CompareAndSwap(parcelLeft, parcelReclaimed) }

// Empty reports whether the stores have been made.
func (p *Parcel) Empty() bool { return p.state.Load() == parcelEmpty }

// Clear says that they have.
func (p *Parcel) Clear() { p.state.Store(parcelEmpty) }
