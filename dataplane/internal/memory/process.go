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

	"golang.org/x/sys/unix"
)

var pageSize = uint64(os.Getpagesize())

// process reaches a client's address space through descriptors that the client
// opened itself. They grant only what it has, and die with that address space.
type process struct {
	mem, maps     *os.File
	memFD, mapsFD int
	canQuery      bool // the kernel has PROCMAP_QUERY (Linux 6.11)
}

func openProcess(mem, maps *os.File) (*process, error) {
	p := &process{mem: mem, maps: maps}
	if !isProcFile(mem, "mem") || !isProcFile(maps, "maps") {
		p.close()
		return nil, fmt.Errorf("the client's descriptors are not its /proc/self/mem and /proc/self/maps: %w", unix.EBADF)
	}
	p.memFD, p.mapsFD = int(mem.Fd()), int(maps.Fd())
	_, errno := queryMapping(p.mapsFD, 0, 0)
	p.canQuery = errno == 0 || errno == unix.ENOENT
	return p, nil
}

// isProcFile keeps a client from having the daemon write, with its privileges, to some other file.
func isProcFile(f *os.File, name string) bool {
	var fs unix.Statfs_t
	if f == nil || unix.Fstatfs(int(f.Fd()), &fs) != nil || fs.Type != unix.PROC_SUPER_MAGIC {
		return false
	}
	// A file that is the root of a bind mount goes by the mount point's name.
	var stx unix.Statx_t
	if unix.Statx(int(f.Fd()), "", unix.AT_EMPTY_PATH, 0, &stx) == nil && stx.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 {
		return false
	}
	target, err := os.Readlink(fmt.Sprint("/proc/self/fd/", f.Fd()))
	dir, base := path.Split(target)
	_, notPID := strconv.Atoi(path.Base(dir))
	return err == nil && base == name && notPID == nil
}

func (p *process) close() {
	_, _ = p.mem.Close(), p.maps.Close() // nothing is buffered
}

func (p *process) read(b []byte, addr uint64) bool {
	n, _ := unix.Pread(p.memFD, b, int64(addr))
	return n == len(b)
}

func (p *process) write(b []byte, addr uint64) bool {
	n, _ := unix.Pwrite(p.memFD, b, int64(addr))
	return n == len(b)
}

// mapping is a range of addresses with the same protection.
type mapping struct{ start, end uint64 }

// covers reports whether every page of a range has the given protection.
// It leaves the last mapping that it saw in known, and trusts what it finds there.
func (p *process) covers(known *mapping, addr, length uint64, protection uint64) bool {
	for end := addr + length; addr < end; addr = known.end {
		if addr >= known.start && addr < known.end {
			continue
		}
		m, errno := queryMapping(p.mapsFD, addr, protection)
		if errno != 0 {
			return false
		}
		*known = m
	}
	return true
}

// mayWrite is needed because /proc/self/mem writes through read-only pages.
// An older kernel cannot be asked cheaply, and has only the check at registration.
func (p *process) mayWrite(known *mapping, addr uint64, length int) bool {
	return !p.canQuery || p.covers(known, addr, uint64(length), mappingWritable)
}

func (p *process) checkMapped(addr, length uint64, write bool) error {
	protection, letters, want := uint64(mappingReadable), "r", "readable"
	if write {
		protection, letters, want = mappingReadable|mappingWritable, "rw", "writable"
	}
	if p.canQuery && p.covers(new(mapping), addr, length, protection) || !p.canQuery && p.listed(addr, addr+length, letters) {
		return nil
	}
	return fmt.Errorf("the %d bytes at %#x are not all mapped and %s: %w", length, addr, want, unix.EFAULT)
}

// listed is covers for older kernels, from the text of the maps file.
func (p *process) listed(addr, end uint64, letters string) bool {
	lines := bufio.NewScanner(io.NewSectionReader(p.maps, 0, math.MaxInt64))
	for addr < end && lines.Scan() {
		var m mapping
		var protection string
		if _, err := fmt.Sscanf(lines.Text(), "%x-%x %s", &m.start, &m.end, &protection); err != nil || m.start > addr {
			return false
		}
		if m.end > addr && strings.HasPrefix(protection, letters) {
			addr = m.end
		}
	}
	return addr >= end
}
