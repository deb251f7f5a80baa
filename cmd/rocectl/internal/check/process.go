package check

import (
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"os"
	"sort"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
)

// process is one that has opened a device, or uses one that it inherited.
type process struct {
	pid        int
	name, host string
	node       *node
	parent     *process // from which it was forked, with its sites and devices
	socket     int
	waiting    *message // read, and not yet answered

	catchingUp, ended bool

	stderr, maps, memory *os.File // nil if it has none to give, or has ended
	mappings             []mapping

	sites   map[uint32]*site
	devices map[uint64]*device
	pinned  uint64 // bytes, as a kernel would count them
}

func (p *process) String() string { return fmt.Sprintf("%s (PID %d)", p.name, p.pid) }

func (p *process) close() {
	unix.Close(p.socket)
	_, _, _ = p.stderr.Close(), p.maps.Close(), p.memory.Close()
	p.ended, p.stderr, p.maps, p.memory, p.mappings = true, nil, nil, nil, nil
}

// site returns nil for an unknown one.
func (p *process) site(number uint32) *site {
	for ; p != nil; p = p.parent {
		if s := p.sites[number]; s != nil {
			return s
		}
	}
	return nil
}

func (p *process) device(context uint64) *device {
	for ; p != nil; p = p.parent {
		if d := p.devices[context]; d != nil {
			return d
		}
	}
	return nil
}

// mapping is a line of /proc/PID/maps.
type mapping struct {
	start, end, offset uint64
	shared             bool
	path               string
}

// readMaps keeps what it had if the process has gone.
func (p *process) readMaps() {
	text, _ := io.ReadAll(io.NewSectionReader(p.maps, 0, math.MaxInt64))
	if len(text) > 0 {
		p.mappings = nil
	}
	for line := range strings.Lines(string(text)) {
		var m mapping
		var rights string
		if _, err := fmt.Sscanf(line, "%x-%x %s %x", &m.start, &m.end, &rights, &m.offset); err != nil {
			continue
		}
		m.shared = strings.Contains(rights, "s")
		if i := strings.IndexByte(line, '/'); i >= 0 {
			m.path = strings.TrimSuffix(line[i:], "\n")
		}
		p.mappings = append(p.mappings, m)
	}
}

func (p *process) mappingAt(address uint64) mapping {
	i := sort.Search(len(p.mappings), func(i int) bool { return p.mappings[i].end > address })
	if i == len(p.mappings) || p.mappings[i].start > address {
		return mapping{}
	}
	return p.mappings[i]
}

const maxTrackBytes = 64 << 20

// request is a work request that a track still holds.
type request struct {
	empty  bool
	done   bool // the program has polled its completion
	id     uint64
	slot   uint32
	opcode rdma.WROpcode
	sges   []rdma.SGE
	site   *site
}

// requests reads a track, newest first. The program may be changing it, so the result is only a clue.
func (p *process) requests(track uint64) (found []request) {
	var t postedRing
	postedBytes := uint32(binary.Size(posted{}))
	if abi.Unmarshal(p.read(track, binary.Size(t)), &t) != nil || t.EntryBytes < postedBytes || uint64(t.Room)*uint64(t.EntryBytes) > maxTrackBytes {
		return nil
	}
	entries := p.read(t.Entries, int(t.Room*t.EntryBytes))
	for i := range uint32(len(entries)) / t.EntryBytes {
		entry := entries[(t.Tail-1-i)%t.Room*t.EntryBytes:][:t.EntryBytes]
		var h posted
		if abi.Unmarshal(entry, &h) != nil || h.Site == 0 && i >= t.Tail-t.Head {
			break
		}
		r := request{h.Empty, h.Done || i >= t.Tail-t.Head, h.ID, h.Slot, rdma.WROpcode(h.Opcode), make([]rdma.SGE, h.SGEs), p.site(h.Site)}
		if abi.Unmarshal(entry[postedBytes:], r.sges) == nil {
			found = append(found, r)
		}
	}
	return found
}

// read returns all of the bytes or none.
func (p *process) read(address uint64, length int) []byte {
	b := make([]byte, length)
	if _, err := p.memory.ReadAt(b, int64(address)); err != nil {
		return nil
	}
	return b
}

func (r request) overlaps(buffer cause.Range) bool {
	for _, sge := range r.sges {
		if buffer.Overlaps(cause.Range{Start: sge.Addr, Length: uint64(sge.Length)}) {
			return true
		}
	}
	return false
}
