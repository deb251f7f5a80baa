package memory

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// procmapQuery is the start of struct procmap_query of linux/fs.h. The kernel
// takes the fields that are left out as zero.
type procmapQuery struct {
	size, flags, addr        uint64
	start, end, mappingFlags uint64
	_, offset, inode         uint64
}

const (
	ioctlProcmapQuery = 0xc0686611
	mappingReadable   = 1
	mappingWritable   = 2
	mappingShared     = 8
)

// queryMapping finds the mapping that holds addr, if it has the given protection.
func queryMapping(mapsFD int, addr, protection uint64) (Mapping, unix.Errno) {
	q := procmapQuery{size: uint64(unsafe.Sizeof(procmapQuery{})), flags: protection, addr: addr}
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(mapsFD), ioctlProcmapQuery, uintptr(unsafe.Pointer(&q)))
	return Mapping{q.start, q.end, q.mappingFlags&mappingShared != 0, q.inode, q.offset}, errno
}

// process_vm_readv and process_vm_writev copy once where /proc/self/mem copies twice, check the
// protection by themselves, and take many segments. But they name a PID, whose address space is
// another after an exec, or once the number is reused. So the first segment of every call is the
// canary page, a page that the client has mapped at a random address: in any other address space the
// call fails there, before it has copied anything.
type byPID struct {
	pid     int
	canary  uint64
	usable  atomic.Bool
	aliveAt atomic.Int64 // when the mem file last showed that the address space still exists
}

const (
	// aliveFor keeps a client that has chosen a common address for its canary page from waiting for its PID to be reused.
	aliveFor = time.Millisecond
	// maxSegments leaves room for the canary page below the kernel's IOV_MAX.
	maxSegments = 1023
)

var started = time.Now()

// UsePID lets copies go by PID, for as long as that works. The caller has seen that it leads to this address space.
func (p *Process) UsePID(pid int, canary uint64) {
	p.byPID.pid, p.byPID.canary = pid, canary
	p.byPID.usable.Store(true)
}

type vectors struct {
	canary [1]byte
	local  []unix.Iovec
	remote []unix.RemoteIovec
}

var vectorPool = sync.Pool{New: func() any { return new(vectors) }}

func (v *vectors) reset() { v.local, v.remote = v.local[:0], v.remote[:0] }

func (v *vectors) adjoins(s Segment) bool {
	n := len(v.remote)
	return n > 0 && uint64(v.remote[n-1].Base)+uint64(v.remote[n-1].Len) == s.Addr
}

// add joins segments that adjoin in the client, because the kernel pins the pages of each range anew.
// They stay apart on our side, so it still copies one after the other.
func (v *vectors) add(s Segment, join bool) {
	v.local = append(v.local, unix.Iovec{Base: &s.Data[0], Len: uint64(len(s.Data))})
	if join && v.adjoins(s) {
		v.remote[len(v.remote)-1].Len += len(s.Data)
	} else {
		v.remote = append(v.remote, unix.RemoteIovec{Base: uintptr(s.Addr), Len: len(s.Data)})
	}
}

// addAligned cuts a long segment where its first page ends. The mem file copies a page's length
// at a time from the start of a segment, and would otherwise look up each page twice.
func (v *vectors) addAligned(s Segment, counts *Counts) {
	if head := -s.Addr % pageSize; head != 0 && uint64(len(s.Data)) > head+pageSize {
		v.add(Segment{s.Addr, s.Data[:head]}, true)
		counts.Aligned++
		s = Segment{s.Addr + head, s.Data[head:]}
	}
	v.add(s, true)
}

// copyByFile asks for the pages' protection first, because /proc/self/mem ignores it.
// An older kernel cannot be asked cheaply, and has only the check at registration.
func (p *Process) copyByFile(call uintptr, segments []Segment, protection uint64, counts *Counts) (copied int) {
	v := vectorPool.Get().(*vectors)
	defer vectorPool.Put(v)
	var known Mapping
	for len(segments) > 0 {
		v.reset()
		for len(segments) > 0 && len(v.local) < maxSegments && (len(v.local) == 0 || v.adjoins(segments[0])) {
			v.addAligned(segments[0], counts)
			segments = segments[1:]
		}
		addr, wanted := uint64(v.remote[0].Base), v.remote[0].Len
		if protection != 0 && p.canQuery {
			v.cut(p.allowed(&known, addr, wanted, protection))
		}
		n, _, _ := unix.Syscall6(call, uintptr(p.memFD), uintptr(unsafe.Pointer(&v.local[0])), uintptr(len(v.local)), uintptr(addr), 0, 0)
		copied += max(int(n), 0) // -1 on any error
		if int(n) < wanted {
			break
		}
	}
	return copied
}

// cut leaves so many bytes on our side.
func (v *vectors) cut(bytes int) {
	for i := range v.local {
		v.local[i].Len = min(v.local[i].Len, uint64(bytes))
		bytes -= int(v.local[i].Len)
	}
}

// copyByPID reports false if it has copied nothing, and the mem file must be used from now on.
func (p *Process) copyByPID(call uintptr, segments []Segment, counts *Counts) (copied int, ok bool) {
	if !p.byPID.usable.Load() {
		return 0, false
	}
	v := vectorPool.Get().(*vectors)
	defer vectorPool.Put(v)
	for part := range slices.Chunk(segments, maxSegments) {
		v.reset()
		v.add(Segment{p.byPID.canary, v.canary[:]}, false)
		wanted := copied
		for _, s := range part {
			// Within one range, the kernel puts no barrier between our segments. After each range it unpins
			// the pages, with an atomic operation that is one. The mem file does so after each segment.
			v.add(s, storesKeepOrder || call == unix.SYS_PROCESS_VM_READV)
			wanted += len(s.Data)
		}
		n, reached := p.callByPID(call, v)
		if !reached {
			p.byPID.usable.Store(false)
			return copied, copied > 0
		}
		counts.ByPID++
		counts.Joined += uint64(len(v.local) - len(v.remote))
		copied += n
		if copied < wanted {
			break
		}
	}
	return copied, true
}

func (p *Process) callByPID(call uintptr, v *vectors) (copied int, reached bool) {
	if now := time.Since(started); now-time.Duration(p.byPID.aliveAt.Load()) > aliveFor {
		if n, _ := unix.Pread(p.memFD, v.canary[:], int64(p.byPID.canary)); n != len(v.canary) {
			return 0, false
		}
		p.byPID.aliveAt.Store(int64(now))
	}
	n, _, errno := unix.Syscall6(call, uintptr(p.byPID.pid),
		uintptr(unsafe.Pointer(&v.local[0])), uintptr(len(v.local)), uintptr(unsafe.Pointer(&v.remote[0])), uintptr(len(v.remote)), 0)
	return int(n) - len(v.canary), errno == 0
}
