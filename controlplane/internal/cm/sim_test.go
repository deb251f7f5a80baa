package cm

import (
	"cmp"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/roced/roced/internal/wire"
)

var (
	epoch      = time.Unix(1e9, 0)
	clientEnds = Endpoints{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")}
	serverEnds = Endpoints{clientEnds.Remote, clientEnds.Local}
)

func newTestManager(seed uint64) *Manager {
	return NewManager(Config{GUID: seed, MaxReadDepth: 16, MaxHalfOpen: 4, Rand: rand.New(rand.NewPCG(seed, 0)), PathMTU: func(netip.Addr) uint8 { return 3 }})
}

// A scenario says what the two programs do. Its outcomes are the events that
// each must see, whichever single message goes astray.
type scenario struct {
	name           string
	datagram       bool
	serverMTU      uint8
	client, server program
	clientSees     []string
	serverSees     []string
}

type program struct {
	think      time.Duration // before it answers a request or a reply
	reject     bool
	disconnect time.Duration // after it is connected; 0: never
	exit       time.Duration // it releases the connection this long after it has one
	hasty      bool          // it disconnects as soon as it has accepted
	deaf       bool          // it does not answer a DREQ
}

const soon = time.Microsecond

var (
	clientFull = []string{"reply disconnected"}
	serverFull = []string{"request connected disconnected"}

	scenarios = []scenario{
		{name: "client disconnects", client: program{disconnect: soon}, clientSees: clientFull, serverSees: serverFull},
		{name: "server disconnects", server: program{disconnect: soon}, clientSees: clientFull, serverSees: serverFull},
		{name: "server disconnects before the RTU", server: program{hasty: true}, clientSees: clientFull, serverSees: serverFull},
		{name: "DREQs cross", client: program{disconnect: time.Minute + latency}, server: program{disconnect: time.Minute}, clientSees: clientFull, serverSees: serverFull},
		{name: "stays up", clientSees: []string{"reply"}, serverSees: []string{"request connected"}},
		{name: "slow server", server: program{think: 3 * time.Minute, disconnect: soon}, clientSees: clientFull, serverSees: serverFull},
		{name: "slow client", client: program{think: 3 * time.Minute, disconnect: soon}, clientSees: clientFull, serverSees: serverFull},
		{name: "deaf server", client: program{disconnect: soon}, server: program{deaf: true}, clientSees: clientFull, serverSees: serverFull},
		{name: "smaller MTU", serverMTU: 3, client: program{disconnect: soon}, clientSees: clientFull, serverSees: serverFull},
		{name: "server rejects", server: program{reject: true}, clientSees: []string{"rejected:28"}, serverSees: []string{"request"}},
		{name: "slow server rejects", server: program{think: time.Minute, reject: true}, clientSees: []string{"rejected:28"}, serverSees: []string{"request"}},
		{name: "client rejects", client: program{reject: true}, clientSees: []string{"reply"}, serverSees: []string{"request rejected:28"}},
		{name: "client exits", client: program{exit: time.Minute}, clientSees: []string{"reply"}, serverSees: serverFull},
		{name: "client gives up", client: program{exit: soon}, server: program{think: time.Second}, clientSees: []string{""},
			serverSees: []string{"", "request rejected:4", "request rejected:6"}},
		{name: "server exits after its REP", server: program{exit: soon}, serverSees: []string{"request"},
			clientSees: []string{"reply disconnected", "reply rejected:28", "rejected:28"}},
		{name: "SIDR", datagram: true, clientSees: []string{"connected"}, serverSees: []string{"request"}},
		{name: "SIDR rejected", datagram: true, server: program{reject: true}, clientSees: []string{"rejected:2"}, serverSees: []string{"request"}},
	}
)

const latency = 100 * time.Microsecond

// A fate gives the delays of the copies of the nth packet that arrive.
type fate func(n int) []time.Duration

type host struct {
	program
	m    *Manager
	ends Endpoints
	qpn  wire.QPN
	conn *Conn // the first that its program saw
	seen []string
	late []*Conn // from copies of a request that outlived all memory of it
}

type action struct {
	at time.Time
	do func()
}

type sim struct {
	t        rapid.TB
	scenario scenario
	fate     fate
	now      time.Time
	hosts    [2]*host
	agenda   []action
	sent     int
}

func newSim(t rapid.TB, sc scenario, f fate) *sim {
	client := &host{program: sc.client, m: newTestManager(1), ends: clientEnds, qpn: 11}
	server := &host{program: sc.server, m: newTestManager(2), ends: serverEnds, qpn: 22}
	s := &sim{t: t, scenario: sc, fate: f, now: epoch, hosts: [2]*host{client, server}}
	service := Service{Endpoints: clientEnds, ID: 7, MTU: 5, Datagram: sc.datagram}
	conn, err := client.m.Connect(s.now, service, Params{QPN: client.qpn, ResponderResources: 2, InitiatorDepth: 99})
	if err != nil {
		t.Fatal(err)
	}
	s.adopt(client, conn)
	s.settle()
	return s
}

func (s *sim) after(d time.Duration, do func()) {
	s.agenda = append(s.agenda, action{s.now.Add(d), do})
}

func (s *sim) adopt(h *host, c *Conn) {
	h.conn = c
	if h.exit != 0 {
		s.after(h.exit, func() { c.Release(s.now) })
	}
}

// settle lets the programs see their events, and puts packets on the wire.
func (s *sim) settle() {
	for i, h := range s.hosts {
		for events := h.m.Events(); len(events) > 0; events = h.m.Events() {
			for _, e := range events {
				s.react(h, e)
			}
		}
		peer := s.hosts[1-i]
		for _, p := range h.m.Packets() {
			delays := []time.Duration{0}
			if s.fate != nil {
				delays = s.fate(s.sent)
			}
			s.sent++
			for _, d := range delays {
				s.after(latency+d, func() { _ = peer.m.Receive(s.now, peer.ends, p.Data) })
			}
		}
	}
}

func (s *sim) react(h *host, e Event) {
	c := e.Conn
	if e.Kind == Request && c.Service.MTU > cmp.Or(s.scenario.serverMTU, maxMTU) {
		c.RejectMTU(s.now, s.scenario.serverMTU)
		return
	}
	if e.Kind == Request && h.conn == nil {
		defer s.adopt(h, c)
		h.conn = c
	} else if e.Kind == Request {
		h.late = append(h.late, c)
	}
	see := func(what string) {
		if c == h.conn {
			h.seen = append(h.seen, what)
		}
	}
	switch e.Kind {
	case Request, Reply:
		see(map[EventKind]string{Request: "request", Reply: "reply"}[e.Kind])
		s.after(h.think, func() { s.answer(h, e) })
	case Connected:
		see("connected")
		s.connected(h, c)
	case Rejected:
		see(fmt.Sprint("rejected:", e.Status))
	case TimedOut:
		see("timed-out")
	case Disconnected:
		see("disconnected")
		if !h.deaf {
			c.Disconnect(s.now)
		}
	}
}

// answer ignores errors, as the peer may have given up meanwhile.
func (s *sim) answer(h *host, e Event) {
	switch {
	case h.reject:
		_ = e.Conn.Reject(s.now, ReasonConsumer, nil)
	case e.Kind == Request:
		_ = e.Conn.Accept(s.now, Params{QPN: h.qpn, ResponderResources: e.Params.ResponderResources, InitiatorDepth: 1})
		if h.hasty {
			e.Conn.Disconnect(s.now)
		}
	case e.Conn.Confirm() == nil:
		s.connected(h, e.Conn)
	}
}

func (s *sim) connected(h *host, c *Conn) {
	if h.disconnect != 0 {
		s.after(h.disconnect, func() { c.Disconnect(s.now) })
	}
}

// step does the next thing that is due, and reports whether there was one.
func (s *sim) step() bool {
	slices.SortStableFunc(s.agenda, func(a, b action) int { return a.at.Compare(b.at) })
	var next action
	if len(s.agenda) > 0 {
		next = s.agenda[0]
	}
	timer := false
	for _, h := range s.hosts {
		if at := h.m.Deadline(); !at.IsZero() && (next.do == nil || at.Before(next.at)) {
			next, timer = action{at, func() { h.m.Expire(at) }}, true
		}
	}
	if next.do == nil {
		return false
	}
	if !timer {
		s.agenda = s.agenda[1:]
	}
	s.now = next.at
	next.do()
	s.settle()
	return true
}

func (s *sim) run() {
	s.settle()
	for s.step() {
		if s.now.Sub(epoch) > time.Hour || s.sent > 1000 {
			s.t.Fatalf("still going after %v and %d packets", s.now.Sub(epoch), s.sent)
		}
	}
}

// agree checks that the ends have the same view, once all is quiet.
func (s *sim) agree() {
	client, server := s.hosts[0].conn, s.hosts[1].conn
	var up []*Conn
	for _, c := range append(s.hosts[1].late, server) {
		if c != nil && c.State == Established {
			up = append(up, c)
		}
	}
	if len(up) > 1 || (client.State == Established) != (len(up) == 1) {
		s.t.Fatalf("the client is %v, and the server has %d established", client.State, len(up))
	}
	if server == nil || !server.connected {
		return
	}
	a, b := client.QP, server.QP
	if !client.connected || a.RemoteQPN != b.LocalQPN || b.RemoteQPN != a.LocalQPN || a.SendPSN != b.ReceivePSN || b.SendPSN != a.ReceivePSN ||
		a.InitiatorDepth != 16 || b.ResponderResources != 16 || a.ResponderResources != 1 || b.InitiatorDepth != 1 {
		s.t.Fatalf("the QPs do not match: %+v and %+v", a, b)
	}
	if want := cmp.Or(s.scenario.serverMTU, maxMTU); client.Service.MTU != want || server.Service.MTU != want {
		s.t.Fatalf("the MTUs are %d and %d, want %d", client.Service.MTU, server.Service.MTU, want)
	}
}

// finish releases what the programs hold, and checks that nothing is left.
func (s *sim) finish() {
	s.fate = nil
	for _, h := range s.hosts {
		for _, c := range append(h.late, h.conn) {
			if c != nil {
				c.Release(s.now)
			}
		}
	}
	s.run()
	for _, h := range s.hosts {
		if m := h.m; len(m.byID)+len(m.byRequest)+len(m.byQP)+len(m.replied)+len(m.timers) != 0 || m.halfOpen != 0 {
			s.t.Fatalf("left over: %d IDs, %d requests, %d QPs, %d timers, %d half-open", len(m.byID), len(m.byRequest), len(m.byQP), len(m.timers), m.halfOpen)
		}
	}
}

func TestEachMessageAstray(t *testing.T) {
	faults := map[string][]time.Duration{
		"lost": {}, "doubled": {0, 0}, "doubled late": {0, 500 * time.Millisecond}, "doubled very late": {0, 10 * time.Minute},
		"overtaken": {3 * latency}, "delayed": {500 * time.Millisecond}, "delayed very long": {10 * time.Minute},
	}
	for _, sc := range scenarios {
		clean := newSim(t, sc, nil)
		clean.run()
		for name, delays := range faults {
			for victim := range clean.sent {
				t.Run(fmt.Sprintf("%s/packet %d %s", sc.name, victim, name), func(t *testing.T) {
					s := newSim(t, sc, func(n int) []time.Duration {
						if n == victim {
							return delays
						}
						return []time.Duration{0}
					})
					s.run()
					for i, want := range [][]string{sc.clientSees, sc.serverSees} {
						if got := strings.Join(s.hosts[i].seen, " "); !slices.Contains(want, got) {
							t.Errorf("host %d saw %q, want one of %q", i, got, want)
						}
					}
					s.agree()
					s.finish()
				})
			}
		}
	}
}

// With many faults at once the outcome is open, but it must be the same at both ends.
func TestManyFaults(t *testing.T) {
	if seed := flag.Lookup("rapid.seed").Value; seed.String() == "0" {
		_ = seed.Set("1")
	}
	rapid.Check(t, func(t *rapid.T) {
		delay := rapid.SampledFrom([]time.Duration{0, 3 * latency, 300 * time.Millisecond, 3 * time.Second})
		fates := rapid.SliceOfN(rapid.SliceOfN(delay, 0, 3), 12, 12).Draw(t, "fates")
		// A REJ is never acknowledged, so losing it again and again can leave the peer connected.
		steady := slices.DeleteFunc(slices.Clone(scenarios), func(sc scenario) bool { return sc.server.exit != 0 })
		s := newSim(t, steady[rapid.IntRange(0, len(steady)-1).Draw(t, "scenario")], func(n int) []time.Duration {
			if n < len(fates) {
				return fates[n]
			}
			return []time.Duration{0}
		})
		s.run()
		s.agree()
		s.finish()
	})
}

func TestBlackHoleAfterEachMessage(t *testing.T) {
	for cut, want := range [][2]string{
		{"timed-out", ""},
		{"timed-out", "request timed-out"},
		{"reply disconnected", "request timed-out"},
		{"reply disconnected", "request connected"},
	} {
		s := newSim(t, scenarios[0], func(n int) []time.Duration { return make([]time.Duration, min(1, max(0, cut-n))) })
		s.run()
		if got := [2]string{strings.Join(s.hosts[0].seen, " "), strings.Join(s.hosts[1].seen, " ")}; got != want {
			t.Errorf("cut after %d packets: saw %q, want %q", cut, got, want)
		}
		if took := s.now.Sub(epoch); took > 35*time.Second {
			t.Errorf("cut after %d packets: quiet only after %v", cut, took)
		}
		s.finish()
	}
}
