// Package memory is a client's registered memory: regions, windows, keys and
// access checks, and the copies that reach memory which the daemon has not mapped.
//
// Keys belong to one client. A packet is checked against the keys of the client
// that owns its QP, so no key can lead into another client's memory.
package memory

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/ids"
	"github.com/roced/roced/internal/rdma"
)

// Why an access is refused.
var (
	ErrKey       = errors.New("no such key")
	ErrDomain    = errors.New("the key belongs to another protection domain or QP")
	ErrAccess    = errors.New("the key does not allow this access")
	ErrRange     = errors.New("the range is outside the key's memory")
	ErrUnreached = errors.New("the memory is unmapped or read-only, or its process is gone")
)

// A key is a table index above a tag of eight bits.
const (
	tagBits = 8
	tagMask = 1<<tagBits - 1
)

// grant is what one key allows. It never changes: a bind installs a new one.
type grant struct {
	key    uint32
	pd     uint32
	qpn    uint32 // the only QP that may use a type 2 window
	access rdma.Access
	iova   uint64 // the first address, as work requests and packets name it
	length uint64
	addr   uint64  // the same byte in the client's address space
	region *Region // nil if the key grants nothing
	window *Window
}

// Space is the memory of one client.
type Space struct {
	from  AddressSpace // nil if only mapped regions can be reached
	local bool
	pid   int

	mu    sync.Mutex // guards changes to keys, the regions' window counts, and moves
	keys  *ids.Table[grant]
	moves int // of all its regions

	moving sync.RWMutex // a batch has it for reading, and the client for writing while it moves pages
	holds  uint64       // how often the client has had it
}

// NewSpace takes over a client's address space, which may be nil. A local client shares the engine's.
func NewSpace(from AddressSpace, local bool) *Space {
	s := &Space{from: from, local: local, pid: os.Getpid(), keys: ids.New[grant]()}
	if from != nil {
		s.pid = from.PID()
	}
	return s
}

// OnDemand reports whether regions can be registered without their pages.
func (s *Space) OnDemand() bool { return !s.local && s.from != nil && s.from.OnDemand() }

// Close releases everything. No copy may be under way, and none may follow.
func (s *Space) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for g := range s.keys.All() {
		if g.window == nil && g.region != nil {
			g.region.Release()
		}
	}
	if s.from != nil {
		s.from.Close()
	}
}

// newKey is called with mu held.
func (s *Space) newKey() (uint32, error) {
	index, ok := s.keys.Add()
	if !ok {
		return 0, fmt.Errorf("a client has at most %d regions and windows: %w", ids.Max, unix.ENOMEM)
	}
	return index << tagBits, nil
}

// Span is a checked range of a client's memory. It holds until the worker ends its step, or the copy that it is staged for.
type Span struct {
	grant *grant
	addr  uint64
	Len   int
}

// Local checks an L_Key. Reading needs no access flag.
func (s *Space) Local(pd, key uint32, addr uint64, length int, need rdma.Access) (Span, error) {
	g := s.keys.Get(key >> tagBits)
	if g == nil || g.window != nil {
		return Span{}, ErrKey
	}
	return g.span(pd, key, addr, length, need)
}

// Remote checks an R_Key that arrived on a QP.
func (s *Space) Remote(pd, qpn, key uint32, addr uint64, length int, need rdma.Access) (Span, error) {
	g := s.keys.Get(key >> tagBits)
	switch {
	case g == nil:
		return Span{}, ErrKey
	case g.qpn != 0 && g.qpn != qpn:
		return Span{}, ErrDomain
	}
	return g.span(pd, key, addr, length, need)
}

// Write stores data under an L_Key. It blocks for as long as the client's pages do.
func (s *Space) Write(pd, key uint32, addr uint64, data []byte) error {
	sp, err := s.Local(pd, key, addr, len(data), rdma.AccessLocalWrite)
	if err != nil {
		return err
	}
	var b Batch
	var st Stage
	st.Store(&b, sp, data, true, 0)
	b.Run()
	if st.failed {
		return ErrUnreached
	}
	return nil
}

// Start returns the first address of a key's memory, or 0 if there is no such key.
func (s *Space) Start(key uint32) uint64 {
	if g := s.keys.Get(key >> tagBits); g != nil {
		return g.iova
	}
	return 0
}

func (g *grant) span(pd, key uint32, addr uint64, length int, need rdma.Access) (Span, error) {
	switch {
	case g.key != key || g.region == nil:
		return Span{}, ErrKey
	case g.pd != pd:
		return Span{}, ErrDomain
	case g.access&need != need:
		return Span{}, ErrAccess
	case !within(addr, uint64(length), g.iova, g.length):
		return Span{}, ErrRange
	}
	return Span{g, g.addr + (addr - g.iova), length}, nil
}

// within reports whether a range lies inside another, without overflow.
func within(addr, length, start, size uint64) bool {
	return addr >= start && length <= size && addr-start <= size-length
}

// Aligned reports whether the span starts on an eight-byte boundary of the client's memory.
func (sp Span) Aligned() bool { return sp.addr%8 == 0 }

// NeedsCopy reports whether the span's pages are in the client for certain, and the engine reaches them only by a system call.
func (sp Span) NeedsCopy() bool {
	return sp.mapped() == nil && !sp.grant.region.onDemand && !sp.grant.region.isDmabuf()
}

func (sp Span) skip(n int) Span { return Span{sp.grant, sp.addr + uint64(n), sp.Len - n} }

func (sp Span) from() AddressSpace { return sp.grant.region.from }

// holds reports whether the span has the first length bytes of another.
func (sp Span) holds(other Span, length int) bool {
	return within(other.addr, uint64(length), sp.addr, uint64(sp.Len)) && sp.grant.region == other.grant.region
}

// mapped returns the bytes if they are mapped here, else nil.
func (sp Span) mapped() []byte {
	r := sp.grant.region
	if !within(sp.addr, uint64(sp.Len), r.mappedAddr, uint64(len(r.mapped))) {
		return nil
	}
	return r.mapped[sp.addr-r.mappedAddr:][:sp.Len]
}
