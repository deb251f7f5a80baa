package cm

import (
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// A duel sets stock programs on kernel rxe against this package's peers on roced.
type duel struct {
	rxe, roced         *testnet.Host
	enter              string // what precedes a command on roced's side
	rxeAddr, rocedAddr netip.Addr
	port               uint16 // each case takes a new one
}

// stockPort is rping's default, and the only port that udaddy has.
const stockPort = 7174

var (
	rpingFlags  = fmt.Sprintf("-V -S %d", pingLen)
	udaddyFlags = fmt.Sprintf("-C %d -S %d", rounds, dataLen)
)

func (d *duel) run(t *testing.T, name string, test func(duel, *testing.T)) {
	d.port++
	t.Run(name, func(t *testing.T) {
		test(duel{d.rxe.In(t), d.roced.In(t), d.enter, d.rxeAddr, d.rocedAddr, d.port}, t)
	})
}

func (d duel) kernelServer(words ...any) *testnet.Proc {
	p := d.rxe.Start(words...)
	p.Until("the kernel's listener", func() bool {
		return strings.Contains(d.rxe.Run("rdma resource show cm_id state LISTEN"), fmt.Sprint(":", d.port))
	})
	return p
}

func (d duel) rocedServer(role string) *testnet.Proc {
	p := d.roced.Start(d.enter, peer, role, fmt.Sprint(":", d.port))
	p.Expect("listening")
	return p
}

func (d duel) rocedClient(role string) *testnet.Proc {
	return d.roced.Start(d.enter, peer, role, testnet.Quote(at(d.rxeAddr, d.port)))
}

// The stock server ends only when the client's DREQ has reached it.
func (d duel) rpingFromRoced(t *testing.T) {
	server := d.kernelServer("rping -s -v", rpingFlags, "-a", d.rxeAddr, "-p", d.port)
	d.rocedClient("rping-client").Wait()
	if out := server.Wait(); strings.Count(out, "server ping data") != rounds || !strings.Contains(out, "DISCONNECT EVENT") {
		t.Errorf("rping said:\n%s", out)
	}
}

func (d duel) rpingToRoced(t *testing.T) {
	server := d.rocedServer("rping-server")
	if out := d.rxe.Run("rping -c -v -C", rounds, rpingFlags, "-a", d.rocedAddr, "-p", d.port); strings.Count(out, "ping data: rdma-ping") != rounds {
		t.Errorf("rping said:\n%s", out)
	}
	server.Wait()
}

func (d duel) kernelServerDisconnects(*testing.T) {
	server := d.kernelServer("exec rping -s", rpingFlags, "-a", d.rxeAddr, "-p", d.port)
	client := d.rocedClient("rping-client-stays")
	client.Expect("rounds done")
	server.Kill()
	client.Wait()
}

func (d duel) rocedServerDisconnects(*testing.T) {
	server := d.rocedServer("rping-server-leaves")
	client := d.rxe.Start("exec rping -c", rpingFlags, "-a", d.rocedAddr, "-p", d.port)
	server.Wait()
	client.Expect("client DISCONNECT EVENT")
}

func (d duel) udaddyFromRoced(*testing.T) {
	d.port = stockPort
	server := d.kernelServer("udaddy", udaddyFlags, "-b", d.rxeAddr)
	d.rocedClient("udaddy-client").Wait()
	server.Wait()
}

func (d duel) udaddyToRoced(*testing.T) {
	d.port = stockPort
	server := d.rocedServer("udaddy-server")
	d.rxe.Run("udaddy", udaddyFlags, "-s", d.rocedAddr)
	server.Wait()
}

func (d duel) closedPorts(t *testing.T) {
	d.port = stockPort
	for _, role := range []string{"rping-client", "udaddy-client"} {
		if out, _ := d.rocedClient(role).Result(); !strings.Contains(out, "nothing listens on that port") {
			t.Errorf("%s said:\n%s", role, out)
		}
	}
	for command, want := range map[string]string{
		"rping -c -C 1 -a": "RDMA_CM_EVENT_REJECTED, error 8",
		"udaddy -s":        "RDMA_CM_EVENT_UNREACHABLE, error: 1",
	} {
		if out, _ := d.rxe.Try(command, d.rocedAddr); !strings.Contains(out, want) {
			t.Errorf("%s said:\n%s", command, out)
		}
	}
}

func TestKernel(t *testing.T) {
	t.Parallel()
	testKernel(t, testnet.VM{})
}

func testKernel(t *testing.T, vm testnet.VM) {
	testnet.Product(t)
	sw := testnet.NewSwitch(t, testnet.Link{Cut: true})
	h := start(t, sw.AddHost())
	guest := sw.AddGuest(vm)
	d := &duel{rxe: guest, roced: h.Host, port: 7200}
	for family, addrs := range map[string][2]netip.Addr{"IPv4": {guest.Addr4, h.Addr4}, "IPv6": {guest.Addr6, h.Addr6}} {
		d.rxeAddr, d.rocedAddr = addrs[0], addrs[1]
		d.run(t, family+"/rping from roced", duel.rpingFromRoced)
		d.run(t, family+"/rping to roced", duel.rpingToRoced)
		d.run(t, family+"/the kernel's server disconnects", duel.kernelServerDisconnects)
		d.run(t, family+"/roced's server disconnects", duel.rocedServerDisconnects)
		d.run(t, family+"/udaddy from roced", duel.udaddyFromRoced)
		d.run(t, family+"/udaddy to roced", duel.udaddyToRoced)
		d.run(t, family+"/closed ports", duel.closedPorts)
	}

	d.rxeAddr, d.rocedAddr = guest.Addr4, h.Addr4
	t.Run("rocectl ping", func(t *testing.T) { pingKernel(t, sw, h.Host, guest) })
	d.run(t, "roced's first REQ, REP, RTU and DREQ are lost", func(d duel, t *testing.T) {
		defer sw.Heal()
		for _, attribute := range []int{0x10, 0x13, 0x14, 0x15} {
			loseOnce(sw, h.Addr4, attribute)
		}
		d.rpingFromRoced(t)
		d.port += 100
		d.rpingToRoced(t)
		if hits := sw.Hits(); hits != 4 {
			t.Errorf("%d messages were lost, not 4", hits)
		}
	})
	d.run(t, "the kernel waits on an MRA and reads a reject", func(d duel, t *testing.T) {
		listener := h.listen(t, fmt.Sprint(":", d.port))
		before := h.daemon.In(t).Counter("cm_duplicates")
		client := d.rxe.Start("rping -c -C 1 -a", d.rocedAddr, "-p", d.port)
		request, err := listener.Request(patient(t))
		testnet.Check(t, err)
		client.Until("the REQ to be repeated", func() bool { return h.daemon.In(t).Counter("cm_duplicates") > before })
		testnet.Check(t, request.Reject(nil))
		client.Expect("RDMA_CM_EVENT_REJECTED, error 28")
		_, err = h.node.Dial(patient(t), at(d.rxeAddr, d.port), verbs.ConnConfig{})
		wantError(t, err, syscall.ECONNREFUSED, "reason 8")
	})
	d.run(t, "roced's link has the smaller MTU", func(d duel, t *testing.T) {
		d.roced.Run("ip link set eth0 mtu 1000")
		dev, err := h.node.Open("")
		testnet.Check(t, err)
		testnet.Eventually(t, "the new MTU", func() bool {
			port, err := dev.Port()
			return err == nil && port.MTU == 512
		})
		d.rpingFromRoced(t)
		h.listen(t, fmt.Sprint(":", d.port))
		d.rxe.Start("rping -c -C 1 -a", d.rocedAddr, "-p", d.port).Expect("RDMA_CM_EVENT_REJECTED, error 26")
		h.daemon.Expect("theirs=1024 ours=512")
	})
	t.Run("VLAN", func(t *testing.T) { vlanInGuest(t, guest.In(t)) })
}

// loseOnce drops the first CM message of one kind from a host.
func loseOnce(sw *testnet.Switch, from netip.Addr, attribute int) {
	sw.Rule(fmt.Sprintf("ip saddr %v @th,64,8 0x64 @th,352,16 %#x numgen inc mod 1000000 == 0 counter drop", from, attribute))
}

// vlanInGuest runs roced in the guest too, because only the guest's kernel is sure to have 802.1Q devices.
func vlanInGuest(t *testing.T, guest *testnet.Host) {
	guest.Run(`
		ip netns add far
		ip link add near0 up type veth peer name eth0 netns far
		ip link add link near0 name near0.100 up type vlan id 100
		ip address add 198.51.100.1/24 dev near0.100
		ip address add 2001:db8:100::1/64 dev near0.100 nodad
		ip -n far -batch - <<-END
			link set eth0 up
			link add link eth0 name eth0.100 up type vlan id 100
			address add 198.51.100.2/24 dev eth0.100
			address add 2001:db8:100::2/64 dev eth0.100 nodad
		END
		rdma link add rxe1 type rxe netdev near0`)
	d := &duel{rxe: guest, roced: guest, enter: "ip netns exec far", port: 7400}
	guest.RocedUnder(d.enter)
	d.rxeAddr, d.rocedAddr = netip.MustParseAddr("198.51.100.1"), netip.MustParseAddr("198.51.100.2")
	d.run(t, "IPv4/rping from roced", duel.rpingFromRoced)
	d.run(t, "IPv4/udaddy to roced", duel.udaddyToRoced)
	d.rxeAddr, d.rocedAddr = netip.MustParseAddr("2001:db8:100::1"), netip.MustParseAddr("2001:db8:100::2")
	d.run(t, "IPv6/rping to roced", duel.rpingToRoced)
}
