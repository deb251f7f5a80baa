package ucm

import (
	"cmp"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/roced/roced/controlplane/internal/cm"
	"github.com/roced/roced/internal/wire"
)

// Link is a device of a Service.
type Link struct {
	s       *Service
	config  LinkConfig
	senders sync.WaitGroup // counts the outboxes

	manager   *cm.Manager
	addresses []Address
	timer     *time.Timer
	deadline  time.Time // of timer; zero while it is stopped
	removed   bool
	claims    map[wire.QPN]*claim
	outbox    map[cm.Endpoints]*outbox
	waiting   int // MADs in the outbox
	stats     linkStats
}

// AddLink adds a device, which has no addresses yet.
func (s *Service) AddLink(config LinkConfig) *Link {
	s.mu.Lock()
	defer s.mu.Unlock()
	l := &Link{s: s, config: config, claims: map[wire.QPN]*claim{}, outbox: map[cm.Endpoints]*outbox{}}
	l.manager = l.newManager()
	l.timer = time.AfterFunc(time.Hour, l.expire)
	l.timer.Stop()
	s.links = append(s.links, l)
	return l
}

func (l *Link) newManager() *cm.Manager {
	return cm.NewManager(cm.Config{
		GUID: l.config.GUID, MaxReadDepth: cmp.Or(l.config.MaxReadDepth, 128), MaxHalfOpen: l.s.config.Limits.CMHalfOpen, Rand: l.s.rand,
		PathMTU: l.pathMTU,
	})
}

// Forget drops all connections, as a loss of power does. Their IDs keep the old manager, whose messages nobody sends.
func (l *Link) Forget() {
	l.s.mu.Lock()
	defer l.s.mu.Unlock()
	stats := l.manager.Stats
	l.manager = l.newManager()
	l.manager.Stats = stats
}

// SetAddresses replaces the link's addresses. As in the kernel, an ID keeps an
// address that has gone, and works again if it comes back.
func (l *Link) SetAddresses(addresses []Address) {
	l.s.mu.Lock()
	defer l.s.mu.Unlock()
	l.addresses = slices.Clone(addresses)
}

// address finds ip on the link, on the given interface unless index is 0.
func (l *Link) address(ip netip.Addr, index int) (Address, bool) {
	for _, a := range l.addresses {
		if a.IP == ip && (index == 0 || index == a.Index) {
			return a, true
		}
	}
	return Address{}, false
}

func (s *Service) findAddress(ip netip.Addr, index int) (*Link, Address) {
	for _, l := range s.links {
		if a, ok := l.address(ip, index); ok {
			return l, a
		}
	}
	return nil, Address{}
}

// Receive takes a MAD that arrived on QP 1.
func (l *Link) Receive(src, dst netip.Addr, mad []byte) {
	l.s.mu.Lock()
	defer l.s.unlock()
	if l.removed {
		return
	}
	if err := l.manager.Receive(time.Now(), cm.Endpoints{Local: dst, Remote: src}, mad); err != nil {
		l.s.config.Log.Debug("dropped a MAD", "link", l.config.Name, "from", src, "err", err)
	}
}

// FirstPacket says that a QP has received a packet, which stands in for a lost RTU.
func (l *Link) FirstPacket(qpn wire.QPN) {
	l.s.mu.Lock()
	defer l.s.unlock()
	if conn := l.manager.AwaitingRTU(qpn); conn != nil && !l.removed {
		_ = conn.DataArrived(time.Now()) // cannot fail in that state
	}
}

func (l *Link) expire() {
	l.s.mu.Lock()
	defer l.s.unlock()
	if !l.removed {
		l.deadline = time.Time{}
		l.manager.Expire(time.Now())
	}
}

// Remove tells the peers and the IDs of the link that it has gone. After it
// returns, no MAD is sent.
func (l *Link) Remove() {
	s := l.s
	s.mu.Lock()
	if !l.removed {
		for _, id := range s.ids {
			if id.link == l {
				id.loseDevice()
			}
		}
		l.takeOutput()
		l.removed = true
		l.timer.Stop()
		s.links = slices.DeleteFunc(s.links, func(other *Link) bool { return other == l })
	}
	s.unlock()
	l.senders.Wait()
}

// takeOutput delivers the Manager's events, queues its MADs and sets its timer.
func (l *Link) takeOutput() {
	for events := l.manager.Events(); len(events) > 0; events = l.manager.Events() {
		for _, e := range events {
			if e.Kind == cm.Request {
				l.offer(&request{link: l, conn: e.Conn, params: e.Params})
			} else if owner, ok := e.Conn.Owner.(interface{ deliver(cm.Event) }); ok {
				owner.deliver(e)
			}
		}
	}
	for _, p := range l.manager.Packets() {
		l.enqueue(p)
	}
	// A timer that fires early only comes here again.
	if next := l.manager.Deadline(); !next.IsZero() && (l.deadline.IsZero() || next.Before(l.deadline)) {
		l.deadline = next
		l.timer.Reset(time.Until(next))
	}
}
