package dataplane

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

func TestFreedRingsLoseTheirPages(t *testing.T) {
	const limit = 16 << 20
	f, _, err := newRingFile(limit, nil)
	check(err)
	defer f.close()
	resident := func() int64 {
		var stat unix.Stat_t
		check(unix.Fstat(int(f.file.Fd()), &stat))
		return stat.Blocks * 512
	}
	for _, depth := range []int{1023, 2047, 4095} { // no ring can take an earlier one's place
		var rings []Mapping
		for _, m, err := f.alloc(depth, 64); err == nil; _, m, err = f.alloc(depth, 64) {
			clear(f.bytes(m))
			rings = append(rings, m)
		}
		if got := resident(); got < limit/2 || got > limit {
			t.Errorf("%d rings of depth %d, and those before, take %d bytes", len(rings), depth, got)
		}
		for _, m := range rings {
			f.release(m)
		}
	}
	if left := resident(); left > 0 {
		t.Errorf("%d bytes are left", left)
	}
}

func TestTheRingFileGrowsWithItsRings(t *testing.T) {
	var mapped, mappings int64
	f, _, err := newRingFile(16<<30, func(bytes int64) error {
		mapped, mappings = mapped+bytes, mappings+1
		return nil
	})
	check(err)
	defer f.close()
	check(f.file.Truncate(3 << 20)) // as a client may
	seen := map[uint64]bool{}
	for range 2000 {
		_, m, err := f.alloc(1023, 512)
		check(err)
		size := must(f.file.Stat()).Size()
		if seen[m.Offset] || m.Offset < abi.DoorbellBytes || int64(m.Offset)+int64(m.Size) > size || max(size, mapped) > f.used*3/2+8<<20 {
			t.Fatalf("a ring at %+v, with %d bytes in use, %d mapped, and a file of %d", m, f.used, mapped, size)
		}
		seen[m.Offset] = true
	}
	if mappings > 40 || f.file.Truncate(0) == nil {
		t.Errorf("%d mappings; want a few dozen, and a file that cannot shrink", mappings)
	}
}
