//go:build !purego

package wire

import (
	"hash/crc32"

	"golang.org/x/sys/cpu"
)

var haveFold = cpu.X86.HasAVX512F && cpu.X86.HasAVX512VL && cpu.X86.HasAVX512VPCLMULQDQ && cpu.X86.HasBMI2

var haveFold256 = cpu.X86.HasAVX2 && hasVPCLMULQDQ()

// hasVPCLMULQDQ asks the processor, since package cpu tells only of those with AVX-512.
func hasVPCLMULQDQ() bool

// foldConstants is read by fold and fold256. Each pair moves a 128-bit lane forward by
// some bits without changing the CRC of the whole.
var foldConstants = [...][2]uint64{
	forward(384), forward(256), forward(128), {}, // the lanes of a block onto its last
	forward(512),                     // one block on
	forward(2048),                    // four blocks on
	{power(96), power(64)},           // 128 bits down to 64
	{0x1f7011641, crc32.IEEE<<1 | 1}, // Barrett reduction: x^64 divided by the polynomial, and the polynomial
	forward(1024),                    // two blocks on
}

func forward(bits int) [2]uint64 { return [2]uint64{power(bits + 32), power(bits - 32)} }

// power is x to the n, placed for a reflected carry-less multiplication.
func power(n int) uint64 {
	v := uint32(polyOne)
	for range n {
		v = timesX(v)
	}
	return uint64(v) << 1
}

// fold adds n bytes, a positive multiple of four, to the CRC, 64 at a time.
// Unless dst is nil it stores them there in the same pass.
//
//go:noescape
func fold(c uint32, dst, src *byte, n int) uint32

// fold256 is fold for processors without AVX-512, and takes a positive multiple of fold256Bytes.
//
//go:noescape
func fold256(c uint32, dst, src *byte, n int) uint32
