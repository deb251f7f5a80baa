package wire

import (
	"hash/crc32"
	"math"
	"time"
)

// The CRC's polynomial divides x^300 + x^155 + x^117 + x^89 + 1 (Sam Russell,
// "Chorba", 2024). So a bit of the input can be traded for the bits that lie 145,
// 183, 211 and 300 further on, which takes only shifts. That beats hash/crc32
// where the processor has no carry-less multiplication, or emulates it.

const (
	shiftBytes = 40 // five words hold those 300 bits
	// minShifted is where shifting starts to pay for its last five words, which go by table.
	minShifted = 3 * shiftBytes
)

// trade adds a word to the four that lie two to five words further on, and returns those.
func trade(w, a, b, c uint64) (_, _, _, _ uint64) {
	return a ^ w<<17 ^ w<<55, b ^ w>>47 ^ w>>9 ^ w<<19, c ^ w>>45 ^ w<<44, w >> 20
}

// crcShifted adds whole 32-bit words, at least shiftBytes of them.
func crcShifted(crc uint32, p []byte) uint32 {
	odd := len(p) % shiftBytes
	a, p := uint64(crcShort(crc, p[:odd])), p[odd:]
	var b, c, d, e uint64
	for ; len(p) >= 2*shiftBytes; p = p[shiftBytes:] {
		c, d, e, a = trade(le.Uint64(p)^a, c, d, e)
		d, e, a, b = trade(le.Uint64(p[8:])^b, d, e, a)
		e, a, b, c = trade(le.Uint64(p[16:])^c, e, a, b)
		a, b, c, d = trade(le.Uint64(p[24:])^d, a, b, c)
		b, c, d, e = trade(le.Uint64(p[32:])^e, b, c, d)
	}
	crc = 0
	for i, carried := range [...]uint64{a, b, c, d, e} {
		crc = crc8(crc, le.Uint64(p[8*i:])^carried)
	}
	return crc
}

// shiftsWin is settled by a race, since an emulator shows the same features as the processor that it plays.
var shiftsWin = !haveFold && fastest(crcShifted) < fastest(crcLibrary)

func crcLibrary(c uint32, b []byte) uint32 { return ^crc32.Update(^c, crc32.IEEETable, b) }

func fastest(sum func(uint32, []byte) uint32) time.Duration {
	best, payload := time.Duration(math.MaxInt64), make([]byte, 1024)
	for range 8 {
		start := time.Now()
		sum(sum(sum(0, payload), payload), payload)
		best = min(best, time.Since(start))
	}
	return best
}
