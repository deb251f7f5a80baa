package engine

import (
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/roced/roced/internal/wire"
)

// Switch joins links of one process in memory, by their IP addresses. Its zero value has no links.
type Switch struct {
	mu    sync.Mutex // orders the changes
	table atomic.Pointer[switchTable]
}

// switchTable has the links at each address and in each group. It never changes, so senders read it without a lock.
type switchTable struct{ links map[netip.Addr][]*Link }

// SetAddresses replaces the addresses and groups by which a link is reached. The link must have all its engines.
func (s *Switch) SetAddresses(link *Link, addrs []netip.Addr) {
	s.mu.Lock()
	defer s.mu.Unlock()
	links := map[netip.Addr][]*Link{}
	if old := s.table.Load(); old != nil {
		links = maps.Clone(old.links)
	}
	for _, addr := range link.onSwitch {
		links[addr] = slices.DeleteFunc(slices.Clone(links[addr]), func(other *Link) bool { return other == link })
		if len(links[addr]) == 0 {
			delete(links, addr)
		}
	}
	link.onSwitch = slices.Compact(slices.SortedFunc(slices.Values(addrs), netip.Addr.Compare))
	for _, addr := range link.onSwitch {
		links[addr] = append(slices.Clone(links[addr]), link)
	}
	s.table.Store(&switchTable{links})
}

func (t *switchTable) linksAt(headers wire.IPUDP) []*Link {
	if t == nil {
		return nil
	}
	_, dst := headers.Addrs()
	return t.links[dst]
}

// reaches reports whether a switch passes a packet from one link to another.
func (l *Link) reaches(to *Link, p *wire.Packet) bool {
	return to != l && !l.Down.Load() && !to.Down.Load() && len(p.Payload) <= int(to.PathMTU.Load())
}
