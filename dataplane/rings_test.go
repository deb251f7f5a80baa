package dataplane

import (
	"testing"

	"golang.org/x/sys/unix"
)

func TestFreedRingsLoseTheirPages(t *testing.T) {
	const limit = 16 << 20
	f := must(newRingFile(limit))
	defer f.close()
	resident := func() int64 {
		var stat unix.Stat_t
		check(unix.Fstat(int(f.file.Fd()), &stat))
		return stat.Blocks * 512
	}
	for _, depth := range []int{1023, 2047, 4095} { // no ring can take an earlier one's place
		var rings []Mapping
		for _, m, err := f.alloc(depth, 64); err == nil; _, m, err = f.alloc(depth, 64) {
			clear(f.mem[m.Offset:][:m.Size])
			rings = append(rings, m)
		}
		if got := resident(); got < limit/2 || got > limit+maxKeptBytes {
			t.Errorf("%d rings of depth %d, and those before, take %d bytes", len(rings), depth, got)
		}
		for _, m := range rings {
			f.release(m)
		}
	}
	if left := resident(); left > maxKeptBytes {
		t.Errorf("%d bytes are left", left)
	}
}
