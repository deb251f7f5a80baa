package transport

import (
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/roced/roced/internal/wire"
)

const (
	// MaxHeldBytes bounds the memory in which all of a link's QPs keep early packets.
	MaxHeldBytes = 64 << 20
	// Packets that have waited for so long without another coming are given up. Their sender finds that out.
	maxHoldTime = 10 * time.Second

	// blockPackets is a word of a report's bitmap.
	blockPackets = 64
)

// HeldBytes counts towards MaxHeldBytes. A link's workers share it.
type HeldBytes struct{ atomic.Int64 }

// block has room for the packets whose PSNs differ in their last six bits.
type block struct {
	present  uint64
	packets  [blockPackets]wire.Packet
	payloads []byte
}

// spareBlocks has a pool for each path MTU, by its logarithm.
var spareBlocks [13]sync.Pool

// blockBytes allows 128 bytes for the headers of each packet.
func blockBytes(mtu int) int64 { return int64(blockPackets * (mtu + 128)) }

// reorderBuffer keeps packets that came early, until it is their turn. Nothing is ever
// placed or carried out ahead of its turn, so programs see the order that they would without it.
type reorderBuffer struct {
	mtu    int
	budget *HeldBytes
	base   wire.PSN // of the first block
	blocks []*block // nil where no packet has come
	count  int
	heldAt Time // of the latest packet
}

// find returns the block and the place of a packet that is held, or nil.
func (b *reorderBuffer) find(psn wire.PSN) (*block, int) {
	i := psn.Sub(b.base)
	if i < 0 || i/blockPackets >= len(b.blocks) {
		return nil, 0
	}
	in := b.blocks[i/blockPackets]
	if in == nil || in.present>>(i%blockPackets)&1 == 0 {
		return nil, 0
	}
	return in, i % blockPackets
}

func (b *reorderBuffer) has(psn wire.PSN) bool {
	in, _ := b.find(psn)
	return in != nil
}

// hold copies a packet that is ahead of the expected one and not held yet. It reports false if there is no room.
func (b *reorderBuffer) hold(now Time, p *wire.Packet, expected wire.PSN) bool {
	if len(p.Payload) > b.mtu || p.PSN.Sub(expected) > longestFlight(b.mtu)+maxReadPackets {
		return false
	}
	if b.count == 0 {
		b.base = expected &^ (blockPackets - 1)
	}
	i := p.PSN.Sub(b.base)
	if i < 0 {
		return false
	}
	if i/blockPackets >= len(b.blocks) || b.blocks[i/blockPackets] == nil {
		if !b.addBlock(i / blockPackets) {
			return false
		}
	}
	in, at := b.blocks[i/blockPackets], i%blockPackets
	in.packets[at] = *p
	in.packets[at].Payload = in.payloads[at*b.mtu:][:len(p.Payload)]
	copy(in.packets[at].Payload, p.Payload)
	in.present |= 1 << at
	b.count++
	b.heldAt = now
	return true
}

func (b *reorderBuffer) pool() *sync.Pool { return &spareBlocks[bits.TrailingZeros(uint(b.mtu))] }

func (b *reorderBuffer) addBlock(i int) bool {
	if size := blockBytes(b.mtu); b.budget.Add(size) > MaxHeldBytes {
		b.budget.Add(-size)
		return false
	}
	for len(b.blocks) <= i {
		b.blocks = append(b.blocks, nil)
	}
	in, _ := b.pool().Get().(*block)
	if in == nil {
		in = &block{payloads: make([]byte, blockPackets*b.mtu)}
	}
	b.blocks[i] = in
	return true
}

// next gives up the packets before the expected one, and returns that one if it is held.
// It stays valid until the next call.
func (b *reorderBuffer) next(expected wire.PSN) *wire.Packet {
	passed := expected.Sub(b.base)
	if b.count == 0 || passed < 0 {
		return nil
	}
	b.dropBlocks(min(passed/blockPackets, len(b.blocks)))
	if len(b.blocks) > 0 && b.blocks[0] != nil {
		old := b.blocks[0].present & (1<<(passed%blockPackets) - 1)
		b.blocks[0].present &^= old
		b.count -= bits.OnesCount64(old)
	}
	if b.count == 0 {
		b.release()
	}
	if in, at := b.find(expected); in != nil {
		return &in.packets[at]
	}
	return nil
}

func (b *reorderBuffer) dropBlocks(n int) {
	for _, in := range b.blocks[:n] {
		if in != nil {
			b.count -= bits.OnesCount64(in.present)
			in.present = 0
			b.pool().Put(in)
			b.budget.Add(-blockBytes(b.mtu))
		}
	}
	b.blocks, b.base = slices.Delete(b.blocks, 0, n), b.base.Add(n*blockPackets)
}

func (b *reorderBuffer) release() { b.dropBlocks(len(b.blocks)) }

// appendBitmap adds up to so many words of a report.
func (b *reorderBuffer) appendBitmap(bitmap []uint64, words int) []uint64 {
	for _, in := range b.blocks[:min(words, len(b.blocks))] {
		var word uint64
		if in != nil {
			word = in.present
		}
		bitmap = append(bitmap, word)
	}
	return bitmap
}

func (b *reorderBuffer) deadline() Time {
	if b.count == 0 {
		return Never
	}
	return b.heldAt + maxHoldTime
}

func (b *reorderBuffer) expire(now Time) {
	if now >= b.deadline() {
		b.release()
	}
}
