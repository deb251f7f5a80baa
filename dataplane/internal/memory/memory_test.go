package memory

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/rdma"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(err error) { must(0, err) }

const allAccess = rdma.AccessLocalWrite | rdma.AccessRemoteWrite | rdma.AccessRemoteRead | rdma.AccessRemoteAtomic

func addrOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

func mapPages(t *testing.T, fd, pages, flags int) []byte {
	b := must(unix.Mmap(fd, 0, pages*int(pageSize), unix.PROT_READ|unix.PROT_WRITE, flags))
	t.Cleanup(func() { check(unix.Munmap(b)) })
	return b
}

func privatePages(t *testing.T, pages int) []byte {
	return mapPages(t, -1, pages, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
}

func self() *Process {
	return must(OpenProcess(must(os.OpenFile("/proc/self/mem", os.O_RDWR, 0)), must(os.Open("/proc/self/maps"))))
}

func newSpace(t *testing.T, from AddressSpace) *Space {
	s := NewSpace(from, false)
	t.Cleanup(s.Close)
	return s
}

func bothWays(t *testing.T, test func(*testing.T, *Process)) {
	t.Run("file", func(t *testing.T) { test(t, self()) })
	t.Run("PID", func(t *testing.T) {
		p := self()
		p.UsePID(os.Getpid(), addrOf(privatePages(t, 1)))
		test(t, p)
		if !p.byPID.usable.Load() {
			t.Error("the copies did not go by PID")
		}
	})
}

func spanOf(s *Space, spec RegionSpec, b []byte) Span {
	spec.Addr, spec.IOVA, spec.Length, spec.Access = addrOf(b), addrOf(b), uint64(len(b)), spec.Access|allAccess
	return must(s.Local(0, must(s.Register(spec)).Key(), addrOf(b), len(b), 0))
}

func (sp Span) part(offset, length int) Span { return Span{sp.grant, sp.addr + uint64(offset), length} }

// forbid makes a page one that neither way can write, on any kernel.
func forbid(page []byte) {
	zero := must(os.Open("/dev/zero"))
	defer zero.Close()
	must(unix.MmapPtr(int(zero.Fd()), 0, unsafe.Pointer(&page[0]), uintptr(pageSize), unix.PROT_READ, unix.MAP_SHARED|unix.MAP_FIXED))
}

func TestAFailedStoreStopsOnlyItsOwnQP(t *testing.T) {
	bothWays(t, func(t *testing.T, p *Process) {
		mem, page := privatePages(t, 3), int(pageSize)
		sp := spanOf(newSpace(t, p), RegionSpec{}, mem)
		forbid(mem[page:])
		var b Batch
		var unlucky, other Stage
		data := []byte("0123456789abcdef")
		unlucky.Store(&b, sp.part(page-16, 16), data, false, 1)
		unlucky.Store(&b, sp.part(page, 16), data, false, 2) // adjoins the first
		other.Store(&b, sp.part(0, 16), data, true, 3)
		unlucky.Store(&b, sp.part(2*page, 16), data, false, 4)
		b.Run()
		_, otherFailed := other.Failure()
		if tag, failed := unlucky.Failure(); !failed || tag != 2 || otherFailed {
			t.Errorf("failed: %v at store %d, and the other QP: %v", failed, tag, otherFailed)
		}
		if !bytes.HasPrefix(mem[page-16:], data) || !bytes.HasPrefix(mem, data) || mem[2*page] != 0 {
			t.Error("the wrong stores were made")
		}
	})
}

func TestMoreLoadsThanOneCallTakes(t *testing.T) {
	bothWays(t, func(t *testing.T, p *Process) {
		const loads = maxSegments + 100
		mem, stride := privatePages(t, 2*loads), 2*int(pageSize)
		sp := spanOf(newSpace(t, p), RegionSpec{}, mem)
		var b Batch
		var st Stage
		for i := range loads {
			binary.NativeEndian.PutUint64(mem[i*stride:], uint64(i))
			st.Load(&b, sp.part(i*stride, 8))
		}
		if data, err := st.View(sp.part(0, 8), 8); data != nil || err != nil {
			t.Fatalf("before the run: %v, %v", data, err)
		}
		b.Run()
		for i := range loads {
			if data := must(st.View(sp.part(i*stride, 8), 8)); binary.NativeEndian.Uint64(data) != uint64(i) {
				t.Fatalf("load %d gave %x", i, data)
			}
		}
	})
}

type recorder struct {
	*Process
	lengths []int
}

func (r *recorder) Write(segments []Segment, counts *Counts) int {
	for _, s := range segments {
		r.lengths = append(r.lengths, len(s.Data))
	}
	return r.Process.Write(segments, counts)
}

// onBothProcessors runs a test with the stores that amd64 needs, and with those that arm64 needs.
func onBothProcessors(t *testing.T, test func(*testing.T)) {
	defer func(own bool) { storesKeepOrder = own }(storesKeepOrder)
	for name, keepOrder := range map[string]bool{"amd64": true, "arm64": false} {
		storesKeepOrder = keepOrder
		t.Run(name, test)
	}
}

func TestEachWRITEsTailStartsASegment(t *testing.T) {
	onBothProcessors(t, func(t *testing.T) {
		r := &recorder{Process: self()}
		page := privatePages(t, 1)
		r.UsePID(os.Getpid(), addrOf(page))
		sp := spanOf(newSpace(t, r), RegionSpec{}, privatePages(t, 1))
		var b Batch
		var st Stage
		st.Store(&b, sp.part(0, 1024), make([]byte, 1024), false, 0)
		st.Store(&b, sp.part(1024, 1024), make([]byte, 1024), true, 0)
		st.Store(&b, sp.part(2048, 67), make([]byte, 67), true, 0) // its tail lies in two cache lines
		st.Store(&b, sp.part(2115, 25), make([]byte, 25), true, 0) // it ends with an aligned word of 4 bytes
		b.Run()
		want, joined := []int{2040, 8, 59, 5, 3, 17, 8}, uint64(6)
		if !storesKeepOrder { // each segment needs a range of its own, after which the kernel has a barrier
			want, joined = []int{2040, 8, 59, 7, 1, 17, 4, 4}, 0
		}
		if !slices.Equal(r.lengths, want) || b.Counts.Joined != joined {
			t.Errorf("segments of %v bytes, %d of them joined; want %v and %d", r.lengths, b.Counts.Joined, want, joined)
		}
	})
}

// Without its canary page, a PID counts as leading to another address space.
func TestACopyByPIDNeedsTheCanary(t *testing.T) {
	p, canary, mem := self(), privatePages(t, 1), privatePages(t, 1)
	defer p.Close()
	p.UsePID(os.Getpid(), addrOf(canary))
	check(unix.Mprotect(canary, unix.PROT_NONE)) // the mem file still reads it
	segments := []Segment{{addrOf(mem), []byte("data")}}
	if _, ok := p.copyByPID(unix.SYS_PROCESS_VM_WRITEV, segments, new(Counts)); ok || mem[0] != 0 {
		t.Fatal("it was made")
	}
	if p.Write(segments, new(Counts)) != 4 || string(mem[:4]) != "data" {
		t.Error("the mem file did not take over")
	}
}

func TestAtomicsOnOneWordByEveryWay(t *testing.T) {
	fd := must(unix.MemfdCreate("test", unix.MFD_ALLOW_SEALING))
	file := os.NewFile(uintptr(fd), "test")
	defer file.Close()
	check(file.Truncate(int64(pageSize)))
	must(unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK))
	first, second := mapPages(t, fd, 1, unix.MAP_SHARED), mapPages(t, fd, 1, unix.MAP_SHARED)
	old := self()
	old.canQuery = false
	ways := []Span{
		spanOf(newSpace(t, self()), RegionSpec{}, first),
		spanOf(newSpace(t, old), RegionSpec{}, second),
		spanOf(newSpace(t, nil), RegionSpec{Shared: &SharedPages{File: file, Addr: addrOf(first), Length: pageSize}}, first),
	}
	if s := newSpace(t, self()); s.OnDemand() {
		ways = append(ways, spanOf(s, RegionSpec{Access: rdma.AccessOnDemand}, second))
	}
	const additions = 20_000
	seen := make([][]uint64, len(ways))
	var running sync.WaitGroup
	for i, sp := range ways {
		seen[i] = make([]uint64, additions)
		running.Go(func() {
			for n := range additions {
				var b Batch
				new(Stage).Update(&b, sp.part(8, 8), Atomic{Op: FetchAdd, SwapAdd: 1}, &seen[i][n], 0)
				b.Run()
			}
		})
	}
	running.Wait()
	for want, got := range slices.Sorted(slices.Values(slices.Concat(seen...))) {
		if got != uint64(want) {
			t.Fatalf("the additions returned %d in place of %d", got, want)
		}
	}
}

func TestALockedWordHoldsUpNoOther(t *testing.T) {
	sp := spanOf(newSpace(t, self()), RegionSpec{}, privatePages(t, 2))
	locked := sp.part(0, 8)
	locked.wordID().tryLock()
	var waiting, free Batch
	var original uint64
	new(Stage).Update(&waiting, locked, Atomic{Op: AtomicWrite, SwapAdd: 5}, &original, 0)
	new(Stage).Update(&free, sp.part(int(pageSize), 8), Atomic{Op: AtomicWrite, SwapAdd: 5}, &original, 0)
	released := waiting.Try()
	if released == nil || free.Try() != nil {
		t.Fatal("the wrong atomic waits")
	}
	locked.wordID().unlock()
	<-released
	if waiting.Try() != nil {
		t.Error("it still waits")
	}
}

func TestRevokingTwiceSparesOtherKeys(t *testing.T) {
	s, mem := newSpace(t, self()), privatePages(t, 1)
	revoked, kept := spanOf(s, RegionSpec{}, mem).grant.region, spanOf(s, RegionSpec{}, mem).grant.region
	for range 2 {
		check(revoked.Revoke())
		revoked.Release()
	}
	_, err := s.Local(0, revoked.Key(), addrOf(mem), 1, 0)
	if _, keptErr := s.Local(0, kept.Key(), addrOf(mem), 1, 0); !errors.Is(err, ErrKey) || keptErr != nil {
		t.Errorf("the revoked key gives %v, and the other %v", err, keptErr)
	}
}

func TestMoreAdjoiningWRITEsThanOneCallTakes(t *testing.T) {
	bothWays(t, func(t *testing.T, p *Process) {
		const size, pages = 16, 6
		mem, good := privatePages(t, pages), (pages-1)*int(pageSize)
		sp := spanOf(newSpace(t, p), RegionSpec{}, mem)
		forbid(mem[good:])
		var b Batch
		var st Stage
		var want []byte
		for at := 0; at < len(mem); at += size {
			want = binary.NativeEndian.AppendUint64(binary.NativeEndian.AppendUint64(want, uint64(at)), ^uint64(at))
			st.Store(&b, sp.part(at, size), want[at:], true, uint64(at))
		}
		b.Run()
		if tag, _ := st.Failure(); tag != uint64(good) || !bytes.Equal(mem[:good], want[:good]) {
			t.Errorf("the WRITE at %d has failed, want %d, or those before it are not in place", tag, good)
		}
	})
}

func TestLongStoresAtAnyOffset(t *testing.T) {
	bothWays(t, func(t *testing.T, p *Process) {
		const pages, length = 8, 10_000
		for _, offset := range []int{0, 1, 2048, int(pageSize) - 1} {
			mem, data := privatePages(t, pages), bytes.Repeat([]byte("eleven byte"), 2*length/11+1)[:2*length]
			sp := spanOf(newSpace(t, p), RegionSpec{}, mem)
			var b Batch
			var st Stage
			st.Store(&b, sp.part(offset, length), data[:length], false, 0)
			st.StorePieces(&b, sp.part(offset+length, length), data[length:], 1000, 1000, 0)
			b.Run()
			if !bytes.Equal(mem, slices.Concat(make([]byte, offset), data, make([]byte, len(mem)-offset-len(data)))) {
				t.Errorf("at offset %d the memory is not as stored", offset)
			}
		}
	})
}

func TestTailsAtEveryOffset(t *testing.T) { onBothProcessors(t, tailsAtEveryOffset) }

func tailsAtEveryOffset(t *testing.T) {
	data := []byte("0123456789abcdefghij")
	for offset := cacheLine - len(data); offset <= cacheLine; offset++ {
		for length := range data {
			mem := privatePages(t, 1)
			place(mem[offset:], data[:length], true)
			if !bytes.Equal(mem, slices.Concat(make([]byte, offset), data[:length], make([]byte, len(mem)-offset-length))) {
				t.Fatalf("%d bytes at offset %d are not as stored", length, offset)
			}
		}
	}
}

func TestMovesAgainstAModel(t *testing.T) {
	const size = 64
	random := rand.New(rand.NewPCG(1, 1))
	for range 100 {
		var p placement
		var model [size]uint64
		for i := range model {
			model[i] = uint64(i)
		}
		for range 10 {
			start, to := random.Uint64N(size), random.Uint64N(1<<40)
			end := start + 1 + random.Uint64N(size-start)
			p.add(move{start, end, to})
			for i := start; i < end; i++ {
				model[i] = to + i - start
			}
			for addr := range uint64(size) {
				now, n := p.locate(addr, int(size-addr))
				if now != model[addr] || model[int(addr)+n-1] != now+uint64(n-1) {
					t.Fatalf("%d bytes from %d lie at %#x by %v, want %#x", n, addr, now, p.moves, model[addr])
				}
			}
		}
	}
}

func TestTooManyMovesLoseOnlyThatRegion(t *testing.T) {
	s, mem := newSpace(t, self()), privatePages(t, 1)
	greedy, other := spanOf(s, RegionSpec{}, mem).grant.key, spanOf(s, RegionSpec{}, mem).grant.key
	s.Hold()
	s.Move(new(Process), other, addrOf(mem), pageSize, 0) // the region is not that process's
	for i := range uint64(maxMoves + 1) {
		s.Move(nil, greedy, i, 1, 0)
	}
	s.Resume()
	if lost, kept := s.Write(0, greedy, addrOf(mem), []byte{1}), s.Write(0, other, addrOf(mem), []byte{2}); !errors.Is(lost, ErrUnreached) || kept != nil || s.moves != 0 {
		t.Errorf("the writes give %v and %v, and %d moves are kept", lost, kept, s.moves)
	}
}
