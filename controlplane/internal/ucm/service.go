// Package ucm is rdma_cm: it connects by IP address and port, on top of package
// cm, and serves the kernel's rdma_cm command set to clients.
//
// One mutex guards a Service with all its links, channels and IDs. Nothing that
// can block runs under it: routes are looked up and MADs are sent outside it,
// and what waits for a next hop does so on a goroutine of its own.
package ucm

import (
	"cmp"
	cryptorand "crypto/rand"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/cm"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/settings"
)

// Service is the rdma_cm of one node. Its methods, and those of its links and
// channels, may be called from any goroutine.
type Service struct {
	config Config

	mu        sync.Mutex
	rand      *rand.Rand
	links     []*Link
	channels  map[uint32]*Channel // by token
	clients   map[Owner]*client
	ids       map[uint32]*id
	groups    map[uint32]*group
	ports     map[portKey]map[*id]struct{}
	undrained []*outbox // made in this critical section
	handle    uint32    // the last one given out
	logSince  time.Time // when logCount was last reset
	logCount  int
}

// client is the account of one process, over all its channels.
type client struct {
	owner    Owner
	program  string // as in /proc/PID/comm
	channels int
	objects  int      // IDs, memberships and resolutions under way
	events   int      // unread
	latest   *cm.Conn // the last connection that it made
}

// New returns a Service with no links.
func New(config Config) *Service {
	config.Limits = config.Limits.WithDefaults()
	config.Log = cmp.Or(config.Log, slog.New(slog.DiscardHandler))
	var seed [32]byte
	_, _ = cryptorand.Read(seed[:]) // never fails
	return &Service{
		config: config, rand: rand.New(rand.NewChaCha8(seed)),
		handle:   rand.Uint32N(1 << 23), // a program may still hold IDs of an earlier roced
		channels: map[uint32]*Channel{}, clients: map[Owner]*client{},
		ids: map[uint32]*id{}, groups: map[uint32]*group{}, ports: map[portKey]map[*id]struct{}{},
	}
}

// SetLimits changes the limits. What is already above them stays.
func (s *Service) SetLimits(limits settings.Limits) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.config.Limits = limits.WithDefaults()
	for _, l := range s.links {
		l.manager.SetMaxHalfOpen(s.config.Limits.CMHalfOpen)
	}
}

// unlock ends a critical section that may have given a Manager work, and then sends the MADs that came of it.
func (s *Service) unlock() {
	for _, l := range s.links {
		l.takeOutput()
	}
	boxes := s.undrained
	s.undrained = nil
	s.mu.Unlock()
	for _, box := range boxes {
		box.drain(false)
	}
}

// logCause logs a cause that an event has no room for, at a rate that clients and peers cannot raise.
func (s *Service) logCause(msg string, args ...any) {
	const perSecond = 10
	if time.Since(s.logSince) > time.Second {
		s.logSince, s.logCount = time.Now(), 0
	}
	s.logCount++
	if s.logCount <= perSecond {
		s.config.Log.Info(msg, args...)
	}
}

// Entries lists the IDs that have an address, in the order of their handles.
func (s *Service) Entries() []Entry {
	s.mu.Lock()
	defer s.mu.Unlock()
	entries := make([]Entry, 0, len(s.ids))
	for _, id := range s.ids {
		if id.state != idle && id.state != boundToIB {
			entries = append(entries, id.entry())
		}
	}
	slices.SortFunc(entries, func(a, b Entry) int { return cmp.Compare(a.ID, b.ID) })
	return entries
}

// newHandle charges c for one more ID or membership, and gives it a handle.
func (s *Service) newHandle(c *client) (uint32, error) {
	limits := s.config.Limits
	if c.objects >= limits.ClientCMIDs {
		return 0, abi.Errorf(unix.ENOMEM, "this process has %d rdma_cm IDs; destroy some, or raise max-client-cm-ids", c.objects)
	}
	if n := len(s.ids) + len(s.groups); n >= limits.CMIDs {
		return 0, abi.Errorf(unix.ENOMEM, "this node has %d rdma_cm IDs; destroy some, or raise max-cm-ids", n)
	}
	c.objects++
	for {
		s.handle = (s.handle + 1) & 0x7fffffff // librdmacm keeps handles in an int
		if s.ids[s.handle] == nil && s.groups[s.handle] == nil {
			return s.handle, nil
		}
	}
}

// roomForEvents guards the commands that a client could repeat to make events without end.
func (s *Service) roomForEvents(c *client) error {
	if c.events >= 4*s.config.Limits.ClientCMIDs {
		return abi.Errorf(unix.ENOBUFS, "this process has %d unread rdma_cm events; read them, or raise max-client-cm-ids", c.events)
	}
	return nil
}
