package cm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/roced/roced/tests/internal/rawpeer"
	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

func TestConnect(t *testing.T) {
	t.Parallel()
	a, b := pair(t)
	far, near := b.listen(t, ":7471"), a.listen(t, ":7471")
	linkLocal := strings.Split(strings.Fields(b.Run("ip -6 -brief address show eth0 scope link"))[2], "/")[0]
	index := strings.TrimSpace(a.Run("cat /sys/class/net/eth0/ifindex"))
	for address, l := range map[string]*verbs.Listener{
		at(b.Addr4, 7471): far, at(b.Addr6, 7471): far, fmt.Sprintf("[%s%%%s]:7471", linkLocal, index): far,
		at(a.Addr4, 7471): near, at(a.Addr6, 7471): near, "127.0.0.1:7471": near,
	} {
		t.Run(address, func(t *testing.T) {
			client, server := a.connect(t, l, address)
			if client.RemoteAddr().String() != address || client.LocalAddr().Port() != server.RemoteAddr().Port() {
				t.Errorf("%v to %v is seen as %v to %v", client.LocalAddr(), client.RemoteAddr(), server.RemoteAddr(), server.LocalAddr())
			}
			transfer(t, client.QP(), server.QP())
			testnet.Check(t, server.QP().PostRecv(verbs.RecvWR{}))
			testnet.Check(t, client.Close())
			_, err := server.QP().RecvCQ().Next(patient(t))
			wantError(t, err, verbs.StatusFlushed, "")
			awaitEnd(t, server, verbs.ErrDisconnected)
			testnet.Check(t, server.Close())
		})
	}

	t.Run("own address without the CM", func(t *testing.T) {
		x, y := manualQP(t, a), manualQP(t, a)
		testnet.Check(t, x.Connect(endpoint(t, y)))
		testnet.Check(t, y.Connect(endpoint(t, x)))
		transfer(t, x, y)
	})

	t.Run("private data", func(t *testing.T) {
		ctx := patient(t)
		hello, welcome, sorry := bytes.Repeat([]byte("h"), 56), bytes.Repeat([]byte("w"), 196), bytes.Repeat([]byte("s"), 148)
		dial := func() (*verbs.Conn, error) {
			return a.node.Dial(ctx, at(b.Addr4, 7471), verbs.ConnConfig{PrivateData: hello})
		}
		dialed := background(dial)
		request, err := far.Request(ctx)
		testnet.Check(t, err)
		testnet.Check(t, request.Reject(sorry))
		var reject *verbs.RejectError
		if _, err := dialed(); !errors.As(err, &reject) || reject.Reason != 28 || !bytes.Equal(reject.PrivateData, sorry) {
			t.Errorf("got %v, %+v", err, reject)
		}
		dialed = background(dial)
		server, err := far.Accept(ctx, verbs.ConnConfig{PrivateData: welcome})
		testnet.Check(t, err)
		client, err := dialed()
		testnet.Check(t, err)
		if !bytes.Equal(server.PrivateData(), hello) || !bytes.Equal(client.PrivateData(), welcome) {
			t.Errorf("got %q and %q", server.PrivateData(), client.PrivateData())
		}
		if listing := b.Run("rocectl cm"); !strings.Contains(listing, "LISTEN") || !strings.Contains(listing, client.LocalAddr().String()) {
			t.Errorf("rocectl cm lists:\n%s", listing)
		}
		hello = append(hello, 0)
		_, err = dial()
		wantError(t, err, syscall.EINVAL, "57 bytes of private data are more than the 56")
	})

	t.Run("a peer that gives up is passed over", func(t *testing.T) {
		before := b.daemon.In(t).Counters()
		ctx, cancel := context.WithCancel(patient(t))
		dialed := background(func() (*verbs.Conn, error) { return a.node.Dial(ctx, at(b.Addr4, 7471), verbs.ConnConfig{}) })
		testnet.Eventually(t, "the REQ", func() bool { return b.daemon.In(t).Counter("cm_requests_rcvd") > before["cm_requests_rcvd"] })
		cancel()
		_, err := dialed()
		wantError(t, err, context.Canceled, "")
		testnet.Eventually(t, "the REJ", func() bool { return b.daemon.In(t).Counter("cm_rejects_rcvd") > before["cm_rejects_rcvd"] })
		client, server := a.connect(t, far, at(b.Addr4, 7471))
		transfer(t, client.QP(), server.QP())
	})

	t.Run("a burst", func(t *testing.T) {
		var group sync.WaitGroup
		ctx := patient(t)
		errs := make([]error, 600)
		for i := range len(errs) / 2 {
			group.Go(func() { _, errs[2*i] = far.Accept(ctx, verbs.ConnConfig{}) })
			group.Go(func() { _, errs[2*i+1] = a.node.Dial(ctx, at(b.Addr4, 7471), verbs.ConnConfig{}) })
		}
		group.Wait()
		testnet.Check(t, errors.Join(errs...))
	})
}

func manualQP(t *testing.T, h *host) *verbs.QP {
	dev, err := h.node.Open("")
	testnet.Check(t, err)
	pd, err := dev.AllocPD()
	testnet.Check(t, err)
	qp, err := pd.CreateQP(verbs.QPConfig{})
	testnet.Check(t, err)
	return qp
}

func endpoint(t *testing.T, qp *verbs.QP) verbs.Endpoint {
	e, err := qp.Endpoint()
	testnet.Check(t, err)
	return e
}

func TestFailuresNameTheirCause(t *testing.T) {
	t.Parallel()
	a, b := pair(t)
	ctx := patient(t)
	a.Run("ip link add other up type veth peer name other1; ip link set other1 up; ip address add 198.51.100.1/24 dev other")
	for _, c := range []struct {
		address string
		target  error
		cause   string
	}{
		{at(b.Addr4, 7471), syscall.ECONNREFUSED, "nothing listens on that port"},
		{"192.0.2.99:7471", syscall.EHOSTUNREACH, "does not answer ARP"},
		{"203.0.113.1:7471", syscall.ENETUNREACH, "network is unreachable"},
		{"198.51.100.2:7471", verbs.ErrNoDevice, "on the route"},
	} {
		_, err := a.node.Dial(ctx, c.address, verbs.ConnConfig{})
		wantError(t, err, c.target, c.cause)
	}
	if a.daemon.Counter("cm_unresolved") != 1 || b.daemon.Counter("cm_no_listener") != 1 {
		t.Errorf("counters %v and %v", a.daemon.Counters(), b.daemon.Counters())
	}

	listener := b.listen(t, ":7471")
	_, err := b.node.Listen(ctx, at(b.Addr4, 7471))
	wantError(t, err, syscall.EADDRINUSE, "7471")
	_, err = b.node.Listen(ctx, at(a.Addr4, 7472))
	wantError(t, err, verbs.ErrNoDevice, a.Addr4.String())
	_, err = b.node.ResolveFrom(ctx, a.Addr4, at(a.Addr4, 7471))
	wantError(t, err, verbs.ErrNoDevice, a.Addr4.String())
	b.listen(t, ":999")
	b.Run("chmod a+rx", b.RunDir, "; chmod a+rw", b.RunDir+"/verbs.sock")
	if out, _ := b.Try("setpriv --reuid 65534 --regid 65534 --clear-groups rocectl run -- rping -s -p 998"); !strings.Contains(out, "Permission denied") {
		t.Errorf("an ordinary user on port 998 got:\n%s", out)
	}

	client, server := a.connect(t, listener, at(b.Addr4, 7471))
	b.daemon.Stop()
	awaitEnd(t, client, verbs.ErrDisconnected)
	awaitEnd(t, server, verbs.ErrDeviceLost)
	_, err = listener.Request(ctx)
	wantError(t, err, verbs.ErrDeviceLost, "")
	b.Roced()
	a.connect(t, b.listen(t, ":7471"), at(b.Addr4, 7471))
}

func TestMalformedMADsAreCounted(t *testing.T) {
	a, b := testnet.Pair(t, testnet.Link{})
	daemon := b.Roced()
	sender := rawpeer.Open(t, a, b, false)
	send := func(size int, start ...byte) {
		deth := []byte{0x80, 1, 0, 0, 0, 0, 0, 1}
		sender.Send(rawpeer.Packet{Opcode: 0x64, DestQP: 1, Ext: deth, Payload: append(start, make([]byte, size-len(start))...)})
	}
	send(100, 1, 7, 2, 3)
	send(256, 2, 7, 2, 3)
	send(256, 1, 7, 1, 3)
	send(256, []byte{1, 7, 2, 3, 17: 0x14}...) // an RTU for no connection
	testnet.Eventually(t, "the counters", func() bool {
		c := daemon.Counters()
		return c["cm_malformed"] == 2 && c["cm_unsupported"] == 1 && c["cm_unexpected"] == 1
	})
}

func TestMTUs(t *testing.T) {
	t.Parallel()
	x, y := testnet.Pair(t, testnet.Link{MTU: 4200})
	y.Run("ip link set eth0 mtu 1500")
	a, b := start(t, x), start(t, y)
	for _, hosts := range [][2]*host{{a, b}, {b, a}} {
		client, server := hosts[0].connect(t, hosts[1].listen(t, ":7471"), at(hosts[1].Addr4, 7471))
		for _, c := range []*verbs.Conn{client, server} {
			if attr, err := c.QP().Query(); err != nil || attr.PathMTU != 1024 {
				t.Errorf("path MTU %d, %v", attr.PathMTU, err)
			}
		}
		transfer(t, client.QP(), server.QP())
	}

	sender, receiver := manualQP(t, a), manualQP(t, b)
	testnet.Check(t, sender.Connect(endpoint(t, receiver), func(attr *verbs.QPAttr) { attr.PathMTU = 512 }))
	testnet.Check(t, receiver.Connect(endpoint(t, sender)))
	out, err := sender.PD().Alloc(4096, 0)
	testnet.Check(t, err)
	in, err := receiver.PD().Alloc(4096, verbs.AccessLocalWrite)
	testnet.Check(t, err)
	testnet.Check(t, receiver.PostRecv(verbs.RecvWR{Local: in.SGE(0, 4096)}))
	wantError(t, perform(patient(t), sender, verbs.SendWR{Local: out.SGE(0, 4096)}), verbs.StatusInvalidRequest, "")
	b.daemon.Expect(`(?i)path MTU`)
}

// Scripts take GID 0, which is link-local and cannot reach an IPv4 peer.
func TestUnusableGIDIsNamed(t *testing.T) {
	a, b := pair(t)
	b.Start("rocectl run -- ibv_rc_pingpong -g 1")
	b.AwaitTCP(18515)
	if out, status := a.Try("rocectl run -- ibv_rc_pingpong -g 0", b.Addr4); status == 0 {
		t.Fatalf("it connected:\n%s", out)
	}
	b.daemon.Expect(`GID.*` + b.Addr4.String() + `.*fe80::`)
}

func TestThroughARouterWithoutRTUs(t *testing.T) {
	t.Parallel()
	x, router, y := testnet.Routed(t, testnet.Link{})
	a, b := start(t, x), start(t, y)
	router.Run(`nft 'add table inet f; add chain inet f c { type filter hook forward priority 0; }; ` +
		`add rule inet f c udp dport 4791 @th,64,8 0x64 @th,352,16 0x14 drop'`)
	listener := b.listen(t, ":7471")
	for _, ip := range []netip.Addr{b.Addr4, b.Addr6} {
		ctx := patient(t)
		accepted := background(func() (*verbs.Conn, error) {
			return listener.Accept(ctx, verbs.ConnConfig{Prepare: func(qp *verbs.QP) error { return qp.PostRecv(verbs.RecvWR{}) }})
		})
		retries := b.daemon.Counter("cm_retries") + 3 // after which the next is two seconds away
		client, err := a.node.Dial(ctx, at(ip, 7471), verbs.ConnConfig{})
		testnet.Check(t, err)
		testnet.Eventually(t, "the REP to be repeated", func() bool { return b.daemon.Counter("cm_retries") >= retries })
		testnet.Check(t, perform(ctx, client.QP(), verbs.SendWR{}))
		_, err = accepted()
		testnet.Check(t, err)
		if b.daemon.Counter("cm_retries") > retries {
			t.Error("the connection was established only at the next retry")
		}
	}
}

// holdings waits until a host has no connection or QP, and returns what its daemon then holds.
func (h *host) holdings(t *testing.T) testnet.Usage {
	testnet.Eventually(t, "the connections to go", func() bool {
		return strings.Join(strings.Fields(h.Run("rocectl cm --json; rocectl qp --json")), "") == "[][]"
	})
	return h.daemon.Usage()
}

func TestChurnLeavesNothing(t *testing.T) {
	a, b := pair(t)
	churn(t, a, b, ownQueues, 4, 10)
	before := []testnet.Usage{a.holdings(t), b.holdings(t)}
	churn(t, a, b, ownQueues, 4, 200)
	for i, h := range []*host{a, b} {
		testnet.Eventually(t, "the descriptors to close", func() bool { return h.holdings(t).Descriptors <= before[i].Descriptors })
	}
}
