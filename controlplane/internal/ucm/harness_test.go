package ucm

import (
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/cm"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/settings"
	"github.com/roced/roced/internal/wire"
)

// network is a LAN of nodes in memory. Tests run it in a synctest bubble, where timeouts take no time.
type network struct {
	t     *testing.T
	nodes []*node
	token uint32

	mu   sync.Mutex
	drop func(cm.Message) bool
}

// node n has the addresses 192.0.2.n, 2001:db8::n and fe80::n on interface 2.
type node struct {
	*Service
	net      *network
	link     *Link
	addrs    []Address
	qps      map[wire.QPN]Owner
	received atomic.Bool // whether its QPs have had a packet
}

// onNetwork runs a test with two nodes, and checks that closing its channels leaves nothing behind.
func onNetwork(t *testing.T, limits settings.Limits, test func(a, b *node)) {
	synctest.Test(t, func(t *testing.T) {
		w := &network{t: t}
		test(w.add(1, limits), w.add(2, limits))
		w.setDrop(nil)
		for _, n := range w.nodes {
			for _, ch := range n.channels {
				ch.Close()
			}
		}
		time.Sleep(5 * time.Minute)
		synctest.Wait()
		for _, n := range w.nodes {
			left := len(n.ids) + len(n.groups) + len(n.ports) + len(n.clients) + len(n.link.claims) + len(n.link.outbox) + n.link.waiting
			if !n.link.removed {
				left += n.link.manager.Len()
			}
			if left != 0 {
				t.Errorf("left over: %+v, with %d connections", n.Service, n.link.manager.Len())
			}
		}
	})
}

func (w *network) setDrop(drop func(cm.Message) bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.drop = drop
}

func (w *network) add(number byte, limits settings.Limits) *node {
	n := &node{net: w, qps: map[wire.QPN]Owner{}}
	for i, ip := range []netip.Addr{
		netip.AddrFrom16([16]byte{0xfe, 0x80, 15: number}),
		netip.AddrFrom4([4]byte{192, 0, 2, number}),
		netip.AddrFrom16([16]byte{0x20, 1, 0xd, 0xb8, 15: number}),
	} {
		n.addrs = append(n.addrs, Address{IP: ip, Index: 2, GIDIndex: i, PathMTU: 1024})
	}
	n.Service = New(Config{Limits: limits, Route: n.route, HasAddress: n.hasAddress, Faults: fault.NewSet(fault.Config{})})
	n.link = n.AddLink(LinkConfig{
		Name: "rxe_test", GUID: uint64(number), NextHop: w.nextHop,
		DeviceIndex: func() uint32 { return 7 },
		Lingers:     func(wire.QPN) bool { return false },
		QPOwner: func(qpn wire.QPN) (Owner, bool) {
			owner, exists := n.qps[qpn]
			return owner, exists
		},
		Received: func(wire.QPN) bool { return n.received.Load() },
	})
	n.link.SetAddresses(n.addrs)
	w.nodes = append(w.nodes, n)
	return n
}

func (n *node) route(_, dst netip.Addr, _ int) (Route, error) {
	for _, a := range n.addrs {
		if netip.PrefixFrom(a.IP, 24).Contains(dst) || dst.IsMulticast() && a.IP.Is4() {
			return Route{Source: a.IP, Index: a.Index}, nil
		}
	}
	if dst == netip.MustParseAddr("198.51.100.1") { // through an interface that is not roced's
		return Route{Source: foreign, Index: 3}, nil
	}
	return Route{}, unix.ENETUNREACH
}

// foreign is every node's address on an interface that is not roced's.
var foreign = netip.MustParseAddr("198.51.100.2")

func (n *node) hasAddress(ip netip.Addr) bool { return ip == foreign || n.net.owner(ip) == n }

func (n *node) setMTU(bytes int) {
	for i := range n.addrs {
		n.addrs[i].PathMTU = bytes
	}
	n.link.SetAddresses(n.addrs)
}

func (n *node) counter(name string) uint64 {
	synctest.Wait()
	for _, c := range n.link.Counters() {
		if c.Name == name {
			return c.Value
		}
	}
	n.net.t.Fatalf("no counter %s", name)
	return 0
}

func (w *network) owner(ip netip.Addr) *node {
	for _, n := range w.nodes {
		for _, a := range n.addrs {
			if a.IP == ip {
				return n
			}
		}
	}
	return nil
}

// nextHop knows IPv6 neighbours at once, and IPv4 ones only if it may wait, so that both ways are tested.
func (w *network) nextHop(src, dst netip.Addr, wait bool) (Sender, error) {
	if !wait && (dst.Is4() || w.owner(dst) == nil) {
		return nil, unix.EAGAIN
	}
	if w.owner(dst) == nil {
		time.Sleep(3 * time.Second)
		return nil, unix.EHOSTUNREACH
	}
	return func(mads [][]byte) error { return w.send(src, dst, mads) }, nil
}

func (w *network) send(src, dst netip.Addr, mads [][]byte) error {
	for _, data := range mads {
		mad, err := cm.Parse(data[:cm.MADSize]) // a probe is longer
		if err != nil {
			return err
		}
		w.mu.Lock()
		lost := w.drop != nil && w.drop(mad.Message)
		w.mu.Unlock()
		if !lost {
			w.owner(dst).link.Receive(src, dst, data)
		}
	}
	return nil
}

// program speaks the command set as librdmacm does.
type program struct {
	t     *testing.T
	ch    *Channel
	ready atomic.Bool
}

func (n *node) open(owner Owner) *program {
	p := &program{t: n.net.t}
	n.net.token++
	p.ch = n.Open(owner, "test", n.net.token, p.ready.Store, func() {})
	return p
}

func (p *program) try(cmd abi.UCMCommand, req, resp any) error {
	data, err := p.ch.Command(abi.MarshalUCM(cmd, req, resp))
	if err == nil && resp != nil {
		err = abi.Unmarshal(data, resp)
	}
	return err
}

func (p *program) want(errno unix.Errno, err error) {
	p.t.Helper()
	if errno == 0 && err != nil || errno != 0 && !errors.Is(err, errno) {
		p.t.Fatalf("got %v, want %v", err, errno)
	}
}

func (p *program) do(cmd abi.UCMCommand, req, resp any) {
	p.t.Helper()
	p.want(0, p.try(cmd, req, resp))
}

func (p *program) create(space uint16) uint32 {
	p.t.Helper()
	var resp abi.HandleResp
	p.do(abi.UCMCreateID, abi.UCMCreateIDCmd{UID: 1, Space: space}, &resp)
	return resp.Handle
}

func (p *program) destroy(id uint32) (eventsReported uint32) {
	p.t.Helper()
	var resp abi.DestroyResp
	p.do(abi.UCMDestroyID, abi.UCMIDCmd{ID: id}, &resp)
	return resp.EventsReported
}

func sa(address string) abi.UCMSockaddr { return abi.NewUCMSockaddr(netip.MustParseAddrPort(address)) }

func (p *program) bind(id uint32, address string) error {
	return p.try(abi.UCMBindIP, abi.UCMBindCmd{ID: id, Addr: sa(address)}, nil)
}

func (p *program) setOption(id, name uint32, value any) {
	p.t.Helper()
	data := abi.Marshal(value)
	_, err := p.ch.Command(append(abi.MarshalUCM(abi.UCMSetOption, abi.UCMOptionCmd{ID: id, Name: name, Length: uint32(len(data))}, nil), data...))
	p.want(0, err)
}

func (p *program) listen(space uint16, address string, backlog uint32) uint32 {
	p.t.Helper()
	id := p.create(space)
	p.want(0, p.bind(id, address))
	p.do(abi.UCMListen, abi.UCMArgCmd{ID: id, Arg: backlog}, nil)
	return id
}

// expect waits for the next event, as a program does: by the channel's readiness.
func (p *program) expect(typ rdma.CMEventType, status int32) (e abi.UCMEventResp) {
	p.t.Helper()
	for start := time.Now(); time.Since(start) < time.Minute; time.Sleep(10 * time.Millisecond) {
		synctest.Wait()
		if p.ready.Load() {
			break
		}
	}
	p.do(abi.UCMGetEvent, abi.ResponseCmd{}, &e)
	if e.Type != typ || e.Status != status {
		p.t.Fatalf("got event %d with status %d, want %d with %d", e.Type, e.Status, typ, status)
	}
	return e
}

func (p *program) expectNothing() {
	p.t.Helper()
	synctest.Wait()
	if p.ready.Load() {
		p.t.Error("the channel is readable")
	}
	p.want(unix.EAGAIN, p.try(abi.UCMGetEvent, abi.ResponseCmd{}, new(abi.UCMEventResp)))
}

func (p *program) resolve(space uint16, address string) uint32 {
	p.t.Helper()
	id := p.create(space)
	p.do(abi.UCMResolveIP, abi.UCMResolveCmd{ID: id, Dst: sa(address), TimeoutMS: 2000}, nil)
	return id
}

func (p *program) routed(space uint16, address string) uint32 {
	p.t.Helper()
	id := p.resolve(space, address)
	p.expect(rdma.CMAddrResolved, 0)
	p.do(abi.UCMResolveRoute, abi.UCMArgCmd{ID: id}, nil)
	p.expect(rdma.CMRouteResolved, 0)
	return id
}

// connectCmd makes up a QP number from the ID.
func connectCmd(id uint32, data string) abi.UCMConnectCmd {
	cmd := abi.UCMConnectCmd{ID: id, Param: abi.UCMConnParam{QPN: 100 + id, ResponderResources: 4, InitiatorDepth: 2, RetryCount: 6, RNRRetryCount: 5, Valid: 1}}
	cmd.Param.PrivateDataLen = uint8(copy(cmd.Param.PrivateData[:], data))
	return cmd
}

func (p *program) dial(space uint16, address, data string) uint32 {
	p.t.Helper()
	id := p.routed(space, address)
	p.do(abi.UCMConnect, connectCmd(id, data), nil)
	return id
}

func (p *program) accept(id uint32, data string) {
	p.t.Helper()
	cmd := abi.UCMAcceptCmd{UID: 2, UCMConnectCmd: connectCmd(id, data)}
	cmd.Param.ResponderResources, cmd.Param.InitiatorDepth, cmd.Param.RNRRetryCount = 2, 3, 7
	p.do(abi.UCMAccept, cmd, nil)
}

func (p *program) confirm(id uint32) abi.UCMEventResp {
	p.t.Helper()
	e := p.expect(rdma.CMConnectResponse, 0)
	p.do(abi.UCMAccept, abi.UCMAcceptCmd{UCMConnectCmd: abi.UCMConnectCmd{ID: id}}, nil)
	return e
}

// connect sets up a connection to server's listener at address.
func (p *program) connect(server *program, address string) (active, passive uint32) {
	p.t.Helper()
	active = p.dial(abi.UCMSpaceTCP, address, "")
	passive = server.expect(rdma.CMConnectRequest, 0).ID
	server.accept(passive, "")
	p.confirm(active)
	server.expect(rdma.CMEstablished, 0)
	return active, passive
}

func (p *program) route(id uint32) (r abi.UCMRouteResp) {
	p.t.Helper()
	p.do(abi.UCMQueryRoute, abi.UCMIDCmd{ID: id}, &r)
	return r
}

func (p *program) qpAttr(id uint32, state rdma.QPState) (a abi.UCMQPAttrResp) {
	p.t.Helper()
	p.do(abi.UCMInitQPAttr, abi.UCMIDCmd{ID: id, Arg: uint32(state)}, &a)
	return a
}

func param[T any](e abi.UCMEventResp) (v T) {
	_ = abi.Unmarshal(e.Param[:], &v)
	return v
}
