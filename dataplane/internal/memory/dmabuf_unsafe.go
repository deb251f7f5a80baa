package memory

import (
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/cause"
)

// dmabuf is the AddressSpace of one dma-buf, whose addresses are its offsets. The engine maps it, but
// has the kernel make the copies: the driver that exports the pages may make an access wait, or fail.
type dmabuf struct {
	Mapping
	pages []byte
}

// mapDmabuf gives the region its buffer.
func (r *Region) mapDmabuf(spec RegionSpec) error {
	fd := int(spec.Dmabuf.Fd())
	var fs unix.Statfs_t
	var st unix.Stat_t
	if unix.Fstatfs(fd, &fs) != nil || fs.Type != unix.DMA_BUF_MAGIC || unix.Fstat(fd, &st) != nil || !within(spec.Addr, spec.Length, 0, uint64(st.Size)) {
		return fmt.Errorf("the descriptor is no dma-buf that has %d bytes at offset %d: %w", spec.Length, spec.Addr, unix.EINVAL)
	}
	protection, start, end := unix.PROT_READ, spec.Addr-spec.Addr%pageSize, spec.Addr+spec.Length
	if spec.Access.NeedsWriting() {
		protection |= unix.PROT_WRITE
	}
	pages, err := unix.Mmap(fd, int64(start), int(end-start), protection, unix.MAP_SHARED)
	if errno, failed := err.(unix.Errno); failed { //nolint:errorlint // Mmap gives nothing else
		return cause.Errorf(cause.Unsupported, errno, "roced reaches a dma-buf by mapping it, and its driver refuses that: %v", errno)
	}
	r.mapping, r.from = pages, &dmabuf{Mapping{start, end, true, st.Ino, start}, pages}
	return nil
}

// copy has the buffer on the call's local side, since only that may be memory which cannot be pinned.
func (d *dmabuf) copy(call func(int, []unix.Iovec, []unix.RemoteIovec, uint) (int, error), segments []Segment) (copied int) {
	for _, s := range segments {
		local := unix.Iovec{Base: &d.pages[s.Addr-d.Start]}
		local.SetLen(len(s.Data))
		n, _ := call(d.PID(), []unix.Iovec{local}, []unix.RemoteIovec{{Base: uintptr(unsafe.Pointer(&s.Data[0])), Len: len(s.Data)}}, 0)
		copied += max(n, 0)
		if n < len(s.Data) {
			break
		}
	}
	return copied
}

func (d *dmabuf) Read(segments []Segment, _ bool, _ *Counts) int {
	return d.copy(unix.ProcessVMWritev, segments)
}

func (d *dmabuf) Write(segments []Segment, _ *Counts) int {
	return d.copy(unix.ProcessVMReadv, segments)
}

func (d *dmabuf) MappingAt(uint64) Mapping { return d.Mapping }
func (*dmabuf) OnDemand() bool             { return false }
func (*dmabuf) Ended() bool                { return false }
func (*dmabuf) PID() int                   { return os.Getpid() }
func (*dmabuf) Close()                     {}

func (r *Region) isDmabuf() bool {
	_, is := r.from.(*dmabuf)
	return is
}
