package memory

import (
	"bufio"
	"fmt"
	"io"
	"math"
	"os"
	"path"
	"strconv"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

var pageSize = uint64(os.Getpagesize())

// Process is the AddressSpace of a client, reached through descriptors that the client
// opened itself. They grant only what it has, and die with that address space.
type Process struct {
	mem, maps     *os.File
	memFD, mapsFD int
	pid           int  // as the client's /proc has it
	canQuery      bool // the kernel has PROCMAP_QUERY (Linux 6.11)
	byPID         byPID

	forked bool
	left   atomic.Bool
}

// AsForkedChild marks a process that has inherited its client by fork, and returns it. For nil it returns one that has left.
// The client and its regions can outlive such a process, and accesses to those regions then fail.
func AsForkedChild(p *Process) *Process {
	if p == nil {
		p = new(Process)
		p.Leave()
	}
	p.forked = true
	return p
}

// Leave makes all later accesses fail. Close follows once none is under way.
func (p *Process) Leave() { p.left.Store(true) }

// OpenProcess takes over the client's /proc/self/mem and /proc/self/maps.
func OpenProcess(mem, maps *os.File) (*Process, error) {
	p := &Process{mem: mem, maps: maps, pid: pidOf(mem, "mem")}
	if p.pid == 0 || pidOf(maps, "maps") == 0 {
		p.Close()
		return nil, fmt.Errorf("the client's descriptors are not its /proc/self/mem and /proc/self/maps: %w", unix.EBADF)
	}
	p.memFD, p.mapsFD = int(mem.Fd()), int(maps.Fd())
	_, errno := queryMapping(p.mapsFD, 0, 0)
	p.canQuery = errno == 0 || errno == unix.ENOENT
	return p, nil
}

// pidOf returns 0 unless f is /proc/PID/name. That keeps a client from having
// the daemon write, with its privileges, to some other file.
func pidOf(f *os.File, name string) int {
	var fs unix.Statfs_t
	if f == nil || unix.Fstatfs(int(f.Fd()), &fs) != nil || fs.Type != unix.PROC_SUPER_MAGIC {
		return 0
	}
	// A file that is the root of a bind mount goes by the mount point's name.
	var stx unix.Statx_t
	if unix.Statx(int(f.Fd()), "", unix.AT_EMPTY_PATH, 0, &stx) == nil && stx.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 {
		return 0
	}
	target, err := os.Readlink(fmt.Sprint("/proc/self/fd/", f.Fd()))
	dir, base := path.Split(target)
	dir, _, _ = strings.Cut(dir, "/task/") // a thread's file counts as its process's
	pid, notPID := strconv.Atoi(path.Base(dir))
	if err != nil || base != name || notPID != nil {
		return 0
	}
	return pid
}

// PID is part of AddressSpace.
func (p *Process) PID() int { return p.pid }

// OnDemand is part of AddressSpace.
func (p *Process) OnDemand() bool { return p.canQuery }

// Ended is part of AddressSpace. The file is then empty, where an unmapped address gives an error.
// The client outlives a forked child, and must hear of its failures.
func (p *Process) Ended() bool {
	if p.forked {
		return false
	}
	n, err := unix.Pread(p.memFD, make([]byte, 1), 0)
	return n == 0 && err == nil
}

// Close is part of AddressSpace.
func (p *Process) Close() {
	_, _ = p.mem.Close(), p.maps.Close() // nothing is buffered
}

// Read is part of AddressSpace.
func (p *Process) Read(segments []Segment, check bool, counts *Counts) int {
	if p.left.Load() {
		return 0
	}
	// Like a NIC, the mem file still reads a page that the program has made unreadable for itself.
	if copied, ok := p.copyByPID(unix.SYS_PROCESS_VM_READV, segments, counts); ok && (check || copied == totalLength(segments)) {
		return copied
	}
	var protection uint64
	if check {
		protection = mappingReadable
	}
	return p.copyByFile(unix.SYS_PREADV, segments, protection, counts)
}

func totalLength(segments []Segment) (bytes int) {
	for _, s := range segments {
		bytes += len(s.Data)
	}
	return bytes
}

// Write is part of AddressSpace.
func (p *Process) Write(segments []Segment, counts *Counts) int {
	if p.left.Load() {
		return 0
	}
	if copied, ok := p.copyByPID(unix.SYS_PROCESS_VM_WRITEV, segments, counts); ok {
		return copied
	}
	return p.copyByFile(unix.SYS_PWRITEV, segments, mappingWritable, counts)
}

// allowed returns how many of a range's first bytes have the given protection.
// It leaves the last mapping that it saw in known, and trusts what it finds there.
func (p *Process) allowed(known *Mapping, start uint64, length int, protection uint64) int {
	for addr := start; addr < start+uint64(length); addr = known.End {
		if known.holds(addr) {
			continue
		}
		m, errno := queryMapping(p.mapsFD, addr, protection)
		if errno != 0 {
			return int(addr - start)
		}
		*known = m
	}
	return length
}

// MappingAt is part of AddressSpace.
func (p *Process) MappingAt(addr uint64) Mapping {
	if p.left.Load() {
		return Mapping{}
	}
	if p.canQuery {
		m, _ := queryMapping(p.mapsFD, addr, 0) // it is zero if there is none
		return m
	}
	for lines := bufio.NewScanner(io.NewSectionReader(p.maps, 0, math.MaxInt64)); lines.Scan(); {
		var m Mapping
		var protection, device string
		_, err := fmt.Sscanf(lines.Text(), "%x-%x %s %x %s %d", &m.Start, &m.End, &protection, &m.Offset, &device, &m.Inode)
		if err == nil && m.holds(addr) {
			m.Shared = strings.HasSuffix(protection, "s")
			return m
		}
	}
	return Mapping{}
}
