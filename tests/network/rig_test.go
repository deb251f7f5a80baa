// Package network_test runs nodes on networks that change under them, and
// checks the daemon as its operator meets it.
package network_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"net/netip"
	"regexp"
	"slices"
	"testing"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

func TestMain(m *testing.M) { testnet.Main(m) }

// eachMode runs a test for each way that packets leave: by socket after generic
// XDP (the default on veth), by AF_XDP, and by socket alone.
func eachMode(t *testing.T, test func(t *testing.T, mode string)) {
	t.Parallel()
	for _, mode := range []string{"auto", "native", "off"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			test(t, "--xdp-mode="+mode)
		})
	}
}

func bounded(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
	t.Cleanup(cancel)
	return ctx
}

func expectMatch(t *testing.T, text, pattern string) {
	t.Helper()
	if !regexp.MustCompile(pattern).MatchString(text) {
		t.Errorf("want %s in:\n%s", pattern, text)
	}
}

// expectFailure runs a script that must end with that status and say why.
func expectFailure(t *testing.T, h *testnet.Host, status int, pattern string, words ...any) {
	t.Helper()
	out, got := h.Try(words...)
	if got != status {
		t.Errorf("%v: exit status %d, want %d", words, got, status)
	}
	expectMatch(t, out, pattern)
}

// awaitLink waits until the node's link on an interface satisfies cond.
func awaitLink(t *testing.T, n *testnet.Node, netdev, what string, cond func(admin.Link) bool) (link admin.Link) {
	t.Helper()
	n.Until(netdev+" "+what, func() bool {
		links, err := n.Admin.Links(t.Context())
		testnet.Check(t, err)
		i := slices.IndexFunc(links, func(l admin.Link) bool { return l.Netdev == netdev })
		if i >= 0 {
			link = links[i]
		}
		return i >= 0 && cond(link)
	})
	return link
}

func awaitState(t *testing.T, n *testnet.Node, netdev, state string) admin.Link {
	t.Helper()
	return awaitLink(t, n, netdev, "to be "+state, func(l admin.Link) bool { return l.State == state })
}

func gidIndex(l admin.Link, addr netip.Addr) int {
	for _, gid := range l.GIDs {
		if gid.Addr == addr {
			return gid.Index
		}
	}
	return -1
}

// client is a program with a device open.
type client struct {
	t      *testing.T
	node   *verbs.Node
	device *verbs.Device
	pd     *verbs.PD
}

func open(t *testing.T, h *testnet.Host, netdev string) *client {
	t.Helper()
	c := &client{t: t}
	var err error
	c.node, err = verbs.OpenNode(h.RunDir)
	testnet.Check(t, err)
	t.Cleanup(func() { _ = c.node.Close() })
	c.device, err = c.node.Open(netdev)
	testnet.Check(t, err)
	c.pd, err = c.device.AllocPD()
	testnet.Check(t, err)
	return c
}

func (c *client) port() verbs.Port {
	c.t.Helper()
	port, err := c.device.Port()
	testnet.Check(c.t, err)
	return port
}

// awaitEvent skips events of other types.
func (c *client) awaitEvent(want verbs.EventType) {
	c.t.Helper()
	for ctx := bounded(c.t); ; {
		event, err := c.device.NextEvent(ctx)
		if err != nil {
			c.t.Fatalf("waiting for %v: %v", want, err)
		}
		if event.Type == want {
			return
		}
	}
}

// end is a QP with memory that its peer may read and write.
type end struct {
	qp     *verbs.QP
	memory *verbs.Region
}

const messageSize = 10_001 // several packets at any MTU

func newEnd(t *testing.T, qp *verbs.QP) end {
	t.Helper()
	memory, err := qp.PD().Alloc(2*messageSize, verbs.AccessLocalWrite|verbs.AccessRemoteWrite|verbs.AccessRemoteRead)
	testnet.Check(t, err)
	return end{qp, memory}
}

// session is a connection.
type session struct {
	t        *testing.T
	from, to end
}

// connect joins two new QPs by hand, between the given addresses. adjust is for the sender.
func connect(a *client, aAddr netip.Addr, b *client, bAddr netip.Addr, adjust ...func(*verbs.QPAttr)) session {
	t := a.t
	t.Helper()
	var ends [2]end
	var points [2]verbs.Endpoint
	for i, c := range []*client{a, b} {
		qp, err := c.pd.CreateQP(verbs.QPConfig{})
		testnet.Check(t, err)
		ends[i] = newEnd(t, qp)
		points[i], err = qp.Endpoint()
		testnet.Check(t, err)
	}
	points[0].Addr, points[1].Addr = aAddr, bAddr
	for i := range ends {
		// Retries last half a minute, so that a slow change of the network is outlived.
		usual := func(attr *verbs.QPAttr) { attr.Address.Source, attr.Timeout = points[i].Addr, 20 }
		testnet.Check(t, ends[i].qp.Connect(points[1-i], append([]func(*verbs.QPAttr){usual}, adjust...)...))
		adjust = nil
	}
	return session{t, ends[0], ends[1]}
}

// dial joins two QPs through the connection manager.
func dial(a, b *client, to netip.Addr) session {
	t, ctx := a.t, bounded(a.t)
	t.Helper()
	address := netip.AddrPortFrom(to, 7471).String()
	listener, err := b.node.Listen(ctx, address)
	testnet.Check(t, err)
	defer listener.Close()
	var server *verbs.Conn
	accepted := make(chan error, 1)
	go func() {
		var err error
		server, err = listener.Accept(ctx, verbs.ConnConfig{})
		accepted <- err
	}()
	conn, err := a.node.Dial(ctx, address, verbs.ConnConfig{})
	testnet.Check(t, err)
	testnet.Check(t, <-accepted)
	return session{t, newEnd(t, conn.QP()), newEnd(t, server.QP())}
}

// try writes new data to the peer and reads it back.
func (s session) try() error {
	s.t.Helper()
	local := s.from.memory.Bytes()
	_, _ = rand.Read(local)
	for _, wr := range []verbs.SendWR{
		{Op: verbs.OpWrite, Local: s.from.memory.SGE(0, messageSize), Remote: s.to.memory.Remote(0)},
		{Op: verbs.OpRead, Local: s.from.memory.SGE(messageSize, messageSize), Remote: s.to.memory.Remote(0)},
	} {
		if err := s.from.qp.PostSend(wr); err != nil {
			return err
		}
		if _, err := s.from.qp.SendCQ().Next(bounded(s.t)); err != nil {
			return err
		}
	}
	if !bytes.Equal(local[:messageSize], local[messageSize:]) || !bytes.Equal(local[:messageSize], s.to.memory.Bytes()[:messageSize]) {
		s.t.Fatal("the data arrived changed")
	}
	return nil
}

func (s session) transfer() {
	s.t.Helper()
	testnet.Check(s.t, s.try())
}

func (s session) pathMTU() int {
	s.t.Helper()
	attr, err := s.from.qp.Query()
	testnet.Check(s.t, err)
	return attr.PathMTU
}

// pair is two hosts with a node each, and a program on each node.
type pair struct {
	a, b         *testnet.Host
	nodeA, nodeB *testnet.Node
	onA, onB     *client
}

func newPair(t *testing.T, args ...string) pair {
	t.Helper()
	a, b := testnet.Pair(t, testnet.Link{})
	return serve(t, a, b, args...)
}

func serve(t *testing.T, a, b *testnet.Host, args ...string) pair {
	t.Helper()
	p := pair{a: a, b: b, nodeA: a.Roced(args...), nodeB: b.Roced(args...)}
	p.onA, p.onB = open(t, a, "eth0"), open(t, b, "eth0")
	return p
}

func (p pair) connect4() session { return connect(p.onA, p.a.Addr4, p.onB, p.b.Addr4) }
func (p pair) connect6() session { return connect(p.onA, p.a.Addr6, p.onB, p.b.Addr6) }
