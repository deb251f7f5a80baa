package verbs

import (
	"fmt"
	"math"
	"runtime"
	"sync/atomic"
	"syscall"

	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/rdma"
)

// Access says what may be done to a region, a window or through a QP. Reading
// local memory is always allowed.
type Access uint32

// The access rights. AccessRemoteWrite and AccessRemoteAtomic need AccessLocalWrite.
const (
	AccessLocalWrite      Access = Access(rdma.AccessLocalWrite) // receives, and the results of READs and atomics
	AccessRemoteWrite     Access = Access(rdma.AccessRemoteWrite)
	AccessRemoteRead      Access = Access(rdma.AccessRemoteRead)
	AccessRemoteAtomic    Access = Access(rdma.AccessRemoteAtomic)
	AccessBindWindow      Access = Access(rdma.AccessMWBind)
	AccessZeroBased       Access = Access(rdma.AccessZeroBased) // peers address a window of type 2 from 0
	AccessOnDemand        Access = Access(rdma.AccessOnDemand)  // pages need not be mapped until they are used
	AccessFlushGlobal     Access = Access(rdma.AccessFlushGlobal)
	AccessFlushPersistent Access = Access(rdma.AccessFlushPersistent)
)

// A PD is a protection domain: a QP reaches only the regions of its own.
type PD struct {
	obj     object
	impl    backend.PD
	regions map[*Region]struct{} // guarded by the device's mu
}

// AllocPD makes a protection domain.
func (d *Device) AllocPD() (*PD, error) {
	pd := &PD{regions: map[*Region]struct{}{}}
	return created(pd, d.control("allocate PD", func() (err error) {
		pd.impl, err = d.impl.AllocPD()
		if err == nil {
			d.adopt(&pd.obj, kindPD, pd.impl.Close)
		}
		return err
	}))
}

func created[T any](v *T, err error) (*T, error) {
	if err != nil {
		return nil, err
	}
	return v, nil
}

// Device returns the device that holds pd.
func (pd *PD) Device() *Device { return pd.obj.dev }

// Close frees the protection domain.
func (pd *PD) Close() error { return pd.obj.close() }

// An SGE is a span of local memory, for a work request to gather from or scatter to.
type SGE struct {
	Addr   uint64
	Length uint32
	Key    uint32 // the L_Key
}

// Remote is a place in a peer's memory. The peer gets it from [Region.Remote]
// or [QP.PostBind], and sends it over by any means.
type Remote struct {
	Addr uint64
	Key  uint32 // the R_Key
}

// Add returns the place offset bytes further on.
func (r Remote) Add(offset int) Remote { return Remote{r.Addr + uint64(offset), r.Key} }

// A Region is memory that the device may reach.
type Region struct {
	obj        object
	impl       backend.Region
	mem        []byte
	addr       uint64
	lkey, rkey uint32
	pin        runtime.Pinner
}

// maxAlloc keeps an absurd size from reaching the allocator, which would end the program.
func maxAlloc() uint64 {
	var info syscall.Sysinfo_t
	if err := syscall.Sysinfo(&info); err != nil {
		return math.MaxInt
	}
	return (info.Totalram + info.Totalswap) * uint64(info.Unit)
}

// Alloc makes a region of size zeroed bytes, aligned to a page. The node maps
// the same memory, so this is faster than [PD.Register].
func (pd *PD) Alloc(size int, access Access) (*Region, error) {
	if limit := maxAlloc(); size <= 0 || uint64(size) > limit {
		return nil, fmt.Errorf("verbs: allocate region: size %d is not from 1 to this host's %d bytes: %w", size, limit, syscall.EINVAL)
	}
	r := &Region{}
	return created(r, pd.obj.control("allocate region", func() (err error) {
		r.impl, r.mem, err = pd.impl.Alloc(size, rdma.Access(access))
		if err == nil {
			r.mem = r.mem[:size:size]
			r.adopt(pd)
		}
		return err
	}))
}

// Register makes a region of b, which may be on the Go heap or a mapping of
// the program's own. A mapping must outlive the region. Unless the region is
// on demand, Register faults its pages in, or fails with EFAULT.
func (pd *PD) Register(b []byte, access Access) (*Region, error) {
	if len(b) == 0 {
		return nil, fmt.Errorf("verbs: register region: the slice is empty: %w", syscall.EINVAL)
	}
	return pd.register(b[:len(b):len(b)], uint64(len(b)), access)
}

// RegisterImplicit makes an on-demand region of the whole address space. Name
// memory in it with [Region.Locate]. With remote rights, its key opens the whole
// process to the peer.
func (pd *PD) RegisterImplicit(access Access) (*Region, error) {
	return pd.register(nil, math.MaxUint64, access|AccessOnDemand)
}

func (pd *PD) register(b []byte, length uint64, access Access) (*Region, error) {
	r := &Region{mem: b}
	return created(r, pd.obj.control("register region", func() (err error) {
		r.impl, err = pd.impl.Register(backend.AddressOf(b), length, rdma.Access(access))
		if err == nil {
			r.adopt(pd)
		}
		return err
	}))
}

func (r *Region) adopt(pd *PD) {
	if r.mem != nil {
		r.pin.Pin(&r.mem[0])
	}
	r.addr = backend.AddressOf(r.mem)
	r.lkey, r.rkey = r.impl.Keys()
	dev := pd.obj.dev
	dev.adopt(&r.obj, kindRegion, func() error {
		err := r.impl.Close()
		if err == nil {
			r.pin.Unpin()
			dev.mu.Lock()
			defer dev.mu.Unlock()
			delete(pd.regions, r)
		}
		return err
	}, &dev.handles)
	dev.mu.Lock()
	defer dev.mu.Unlock()
	pd.regions[r] = struct{}{}
}

// Bytes returns the region's memory. After Close it is safe to touch, but
// what [PD.Alloc] gave has lost its contents.
func (r *Region) Bytes() []byte { return r.mem }

// SGE names length bytes at offset. A span that leaves the region fails the
// request that uses it.
func (r *Region) SGE(offset, length int) SGE {
	return SGE{r.addr + uint64(offset), uint32(min(uint64(length), math.MaxUint32)), r.lkey}
}

// Locate names b, which lies in the region. With an implicit region, the caller
// keeps b reachable until the request completes.
func (r *Region) Locate(b []byte) SGE {
	if neverTrue {
		heapOnly = b // a slice on a goroutine's stack could move
	}
	return r.SGE(int(backend.AddressOf(b)-r.addr), len(b))
}

var (
	neverTrue bool
	heapOnly  []byte //nolint:unused // only assigned, so that a slice escapes
)

// Remote returns what a peer needs to reach the byte at offset.
func (r *Region) Remote(offset int) Remote { return Remote{r.addr, r.rkey}.Add(offset) }

// Close deregisters the region. Once it returns, the device does not touch the memory.
func (r *Region) Close() error { return r.obj.close() }

// A WindowType says what a window is tied to.
type WindowType int

// The types of window.
const (
	// WindowType1 serves every QP of its PD. Binding it again revokes the old key.
	WindowType1 WindowType = 1
	// WindowType2 serves the QP that bound it, until either end invalidates its key.
	WindowType2 WindowType = 2
)

// A Window grants a peer part of a region under a key of its own, which is
// quick to revoke. Bind it with [QP.PostBind].
type Window struct {
	obj  object
	impl backend.Window
	key  atomic.Uint32
}

// AllocWindow makes an unbound window.
func (pd *PD) AllocWindow(typ WindowType) (*Window, error) {
	w := &Window{}
	return created(w, pd.obj.control("allocate window", func() (err error) {
		if typ != WindowType1 && typ != WindowType2 {
			return fmt.Errorf("type %d is neither 1 nor 2: %w", typ, syscall.EINVAL)
		}
		w.impl, err = pd.impl.AllocWindow(int(typ))
		if err == nil {
			w.key.Store(w.impl.Key())
			pd.obj.dev.adopt(&w.obj, kindWindow, w.impl.Close, &pd.obj.dev.handles)
		}
		return err
	}))
}

// Close frees the window and revokes its key.
func (w *Window) Close() error { return w.obj.close() }
