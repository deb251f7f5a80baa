package memory

import (
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
)

const (
	remoteChanges = rdma.AccessRemoteWrite | rdma.AccessRemoteAtomic
	knownAccess   = rdma.AccessFlushPersistent<<1 - 1 | rdma.AccessOptional
)

// RegionSpec describes memory to register. An implicit on-demand region, which
// covers the whole address space, has Addr 0 and Length math.MaxUint64.
type RegionSpec struct {
	PD                 uint32
	Addr, Length, IOVA uint64
	Access             rdma.Access
	Shared             *SharedPages
	Dmabuf             *os.File // if set, Addr is an offset in that. The caller closes it
	ForkedChild        *Process // whose memory it is; nil for the client's own
	Unbacked           bool     // the client could not fault the pages in
	SameRange          bool     // for Replace: the range is not registered anew, so the region keeps its pages
}

// SharedPages says that the client's addresses from Addr on are a sealed memfd
// at Offset. They may cover only part of a region. The caller closes the file.
type SharedPages struct {
	File                 *os.File
	Offset, Addr, Length uint64
}

// Region is a registered range of memory.
type Region struct {
	space      *Space
	from       AddressSpace // nil if only the mapped part can be reached
	child      *Process
	pid        int
	placement  *placement
	known      atomic.Pointer[knownMappings]
	key        uint32
	windows    int
	onDemand   bool
	mapped     []byte // the part that the engine reaches with plain loads and stores
	mappedAddr uint64
	mapping    []byte  // to unmap
	sharedFile Mapping // of the mapped part, unless the client is local
	release    sync.Once
}

// Register checks a range and gives it a key.
func (s *Space) Register(spec RegionSpec) (*Region, error) {
	return s.register(spec, func(*Region) (uint32, error) {
		key, err := s.newKey()
		return key | rand.Uint32()&tagMask, err
	})
}

// Replace registers a range under the region's key, or changes nothing. The old
// region is then revoked, and accesses to it may still be under way.
func (r *Region) Replace(spec RegionSpec) (*Region, error) {
	return r.space.register(spec, func(next *Region) (uint32, error) {
		if !r.hasKey() {
			return 0, fmt.Errorf("the region's key is revoked; deregister it again: %w", unix.EINVAL)
		}
		if err := r.checkUnbound(); err != nil {
			return 0, err
		}
		if spec.SameRange && next.onDemand == r.onDemand {
			next.placement = r.placement
		} else {
			r.space.moves -= len(r.placement.moves)
		}
		return r.key, nil
	})
}

// register calls takeKey with mu held.
func (s *Space) register(spec RegionSpec, takeKey func(*Region) (uint32, error)) (*Region, error) {
	if err := s.checkSpec(spec); err != nil {
		return nil, err
	}
	r := &Region{space: s, from: s.from, child: spec.ForkedChild, pid: s.pid, placement: new(placement), onDemand: spec.Access&rdma.AccessOnDemand != 0}
	if spec.ForkedChild != nil {
		r.from, r.pid = spec.ForkedChild, spec.ForkedChild.PID()
	}
	if err := r.reach(spec); err != nil {
		r.Release()
		return nil, err
	}
	if spec.Access&rdma.AccessZeroBased != 0 {
		spec.IOVA = 0
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	key, err := takeKey(r)
	if err != nil {
		r.Release()
		return nil, err
	}
	r.key = key
	s.keys.Set(key>>tagBits, grant{
		key: r.key, pd: spec.PD, access: spec.Access, iova: spec.IOVA, length: spec.Length, addr: spec.Addr, region: r,
	})
	return r, nil
}

func (s *Space) checkSpec(spec RegionSpec) error {
	switch a := spec.Access; {
	case a&^knownAccess != 0:
		return cause.Errorf(cause.BadAccess, unix.EINVAL, "unknown access flags %v", a&^knownAccess)
	case a&remoteChanges != 0 && a&rdma.AccessLocalWrite == 0:
		return cause.Errorf(cause.BadAccess, unix.EINVAL, "remote write and atomic access need local write access; add LOCAL_WRITE to %v", a)
	case a&rdma.AccessFlushPersistent != 0:
		return fmt.Errorf("roced cannot make memory persistent, so it refuses %v: %w", rdma.AccessFlushPersistent, unix.EOPNOTSUPP)
	case a&rdma.AccessOnDemand != 0 && !s.OnDemand():
		return fmt.Errorf("on-demand paging needs Linux 6.11 and a client in another process: %w", unix.EOPNOTSUPP)
	case spec.Length > math.MaxUint64-max(spec.Addr, spec.IOVA):
		return fmt.Errorf("%d bytes at %#x wrap around the address space: %w", spec.Length, max(spec.Addr, spec.IOVA), unix.EINVAL)
	case spec.Unbacked:
		want := "readable"
		if a.NeedsWriting() {
			want = "writable"
		}
		return &cause.Cause{Kind: cause.NotMapped, Errno: unix.EFAULT, Range: cause.Range{Start: spec.Addr, Length: spec.Length}, Names: want}
	}
	return nil
}

// reach maps what can be mapped, and checks that there is a way to the rest.
func (r *Region) reach(spec RegionSpec) error {
	s := r.space
	if spec.Dmabuf != nil {
		return r.mapDmabuf(spec)
	}
	if spec.Shared != nil {
		if err := r.share(spec.Shared); err != nil {
			return err
		}
	}
	switch {
	case spec.Length == 0 || within(spec.Addr, spec.Length, r.mappedAddr, uint64(len(r.mapped))):
		return nil
	case s.local && spec.ForkedChild == nil && spec.Shared == nil && spec.Length <= math.MaxInt:
		r.mapped, r.mappedAddr = localBytes(spec.Addr, int(spec.Length)), spec.Addr
	case r.from == nil:
		return fmt.Errorf("only shared memory can be registered: the program could not open /proc/self/mem, "+
			"as happens where /proc is not mounted: %w", unix.EPERM)
	}
	return nil
}

// share maps a client's file, once sure that touching it can neither fault nor block.
func (r *Region) share(pages *SharedPages) error {
	fd := int(pages.File.Fd())
	var fs unix.Statfs_t
	var st unix.Stat_t
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || seals&unix.F_SEAL_SHRINK == 0 || unix.Fstatfs(fd, &fs) != nil || fs.Type != unix.TMPFS_MAGIC {
		return fmt.Errorf("shared memory must be a memfd of ordinary pages, sealed against shrinking: %w", unix.EINVAL)
	}
	if unix.Fstat(fd, &st) != nil || pages.Length == 0 || !within(pages.Offset, pages.Length, 0, uint64(st.Size)) {
		return fmt.Errorf("%d bytes at offset %d are not inside the shared file of %d bytes: %w", pages.Length, pages.Offset, st.Size, unix.EINVAL)
	}
	skip := pages.Offset % pageSize
	if (pages.Addr-skip)%pageSize != 0 {
		return fmt.Errorf("address %#x and file offset %#x differ within a page: %w", pages.Addr, pages.Offset, unix.EINVAL)
	}
	r.mapping, err = unix.Mmap(fd, int64(pages.Offset-skip), int(skip+pages.Length), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return fmt.Errorf("map %d bytes of shared memory: %w", pages.Length, err)
	}
	r.mapped, r.mappedAddr = r.mapping[skip:], pages.Addr
	r.sharedFile = Mapping{pages.Addr, pages.Addr + pages.Length, true, st.Ino, pages.Offset}
	return nil
}

// Key is the region's L_Key and R_Key.
func (r *Region) Key() uint32 { return r.key }

// Revoke makes the key invalid. Accesses that were checked before may still be under way.
func (r *Region) Revoke() error {
	r.space.mu.Lock()
	defer r.space.mu.Unlock()
	if err := r.checkUnbound(); err != nil {
		return err
	}
	if r.hasKey() { // not so when it is repeated
		r.space.keys.Delete(r.key >> tagBits)
		r.space.moves -= len(r.placement.moves)
	}
	return nil
}

func (r *Region) hasKey() bool {
	g := r.space.keys.Get(r.key >> tagBits)
	return g != nil && g.region == r && g.window == nil
}

func (r *Region) checkUnbound() error {
	if r.windows > 0 {
		return cause.Busy("memory region", "bound memory windows", r.windows)
	}
	return nil
}

// Release unmaps a revoked region, once no access is under way. It may be called again.
func (r *Region) Release() {
	r.release.Do(func() {
		if r.mapping != nil {
			_ = unix.Munmap(r.mapping) // fails only for a range that is not mapped
		}
	})
}
