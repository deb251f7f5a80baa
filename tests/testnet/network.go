package testnet

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"strings"
	"syscall"
)

// Link describes a veth pair. Its zero value has MTU 1500 and one queue.
type Link struct {
	MTU    int
	Queues int
	// Cut makes the sender's kernel cut trains into frames, as a NIC does. Without it a train
	// crosses whole, and a switch loses, marks and captures it as one packet.
	Cut bool
}

func (l Link) mtu() int { return cmp.Or(l.MTU, 1500) }

// Connect joins two namespaces with a veth pair that is up and has no addresses but link-local.
func Connect(a *Host, aDev string, b *Host, bDev string, l Link) {
	a.t.Helper()
	options := func(h *Host, dev string) string {
		s := fmt.Sprintf("name %s mtu %d numrxqueues %[3]d numtxqueues %[3]d", dev, l.mtu(), max(l.Queues, 1))
		if dev == "eth0" && h.MAC != nil {
			s += " address " + h.MAC.String()
		}
		return s
	}
	up := func(h *Host, dev string) {
		if l.Cut {
			h.Run("ethtool -K", dev, "tx-udp-segmentation off")
		}
		h.Run("ip link set", dev, "up")
	}
	a.Run("ip link add", options(a, aDev), "type veth peer", options(b, bDev), "netns", b.Name)
	up(a, aDev)
	up(b, bDev)
	a.awaitCarrier(aDev)
	b.awaitCarrier(bDev)
}

// awaitCarrier waits until the kernel has acted on the carrier, which it may put off for a second.
func (h *Host) awaitCarrier(dev string) {
	h.t.Helper()
	h.Run("until [[ $(ip link show", dev, ") == *'state UP'* ]]; do sleep .02; done")
}

var subnets = [...]struct{ v4, v6 string }{{"192.0.2.", "2001:db8::"}, {"198.51.100.", "2001:db8:1::"}}

// number gives a host the addresses that end in n.
func (h *Host) number(subnet, n int) {
	h.Addr4 = netip.MustParseAddr(fmt.Sprint(subnets[subnet].v4, n))
	h.Addr6 = netip.MustParseAddr(fmt.Sprint(subnets[subnet].v6, n))
	h.MAC = net.HardwareAddr{2, 0, 0, 0, byte(subnet), byte(n)}
}

func (h *Host) addAddresses(dev string) {
	h.t.Helper()
	h.Run(fmt.Sprintf("ip address add %v/24 dev %s; ip address add %v/64 dev %[2]s nodad", h.Addr4, dev, h.Addr6))
}

func numberedHost(t T, subnet, n int) *Host {
	t.Helper()
	h := NewHost(t)
	h.number(subnet, n)
	return h
}

// Pair makes two hosts on one veth pair: 192.0.2.1 and 2001:db8::1, and the same ending in 2.
func Pair(t T, l Link) (a, b *Host) {
	t.Helper()
	return pair(NewHost(t), NewHost(t), l)
}

func pair(a, b *Host, l Link) (_, _ *Host) {
	a.t.Helper()
	a.number(0, 1)
	b.number(0, 2)
	Connect(a, "eth0", b, "eth0", l)
	a.addAddresses("eth0")
	b.addAddresses("eth0")
	return a, b
}

// SlowPair is [Pair] on a link that carries that many Mbit/s and drops nothing. Like a NIC, it
// holds each frame against its sender's buffer until the frame leaves. The veth under eth0 is "wire".
func SlowPair(t T, mbitPerSecond int) (a, b *Host) {
	t.Helper()
	a, b = numberedHost(t, 0, 1), numberedHost(t, 0, 2)
	Connect(a, "wire", b, "wire", Link{})
	for _, h := range []*Host{a, b} {
		h.Run("echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore") // only eth0 answers for its address
		h.Run("tc qdisc add dev wire root tbf burst 16k limit 100m rate", fmt.Sprint(mbitPerSecond, "mbit"))
		h.Run("ip link add link wire name eth0 address", h.MAC, "up type macvlan mode bridge")
		h.addAddresses("eth0")
		h.awaitCarrier("eth0")
	}
	return a, b
}

// Routed makes two hosts with a router between them: a is 192.0.2.1 and 2001:db8::1, b is
// 198.51.100.1 and 2001:db8:1::1. The router's eth0 faces a and its eth1 b; its addresses end in 254.
func Routed(t T, l Link) (a, router, b *Host) {
	t.Helper()
	a, router, b = numberedHost(t, 0, 1), NewHost(t), numberedHost(t, 1, 1)
	router.Run("cd /proc/sys/net; echo 1 >ipv4/ip_forward; echo 1 >ipv6/conf/all/forwarding")
	for _, subnet := range []int{1, 0} { // so that the router's fields are those of its eth0
		h, dev := [...]*Host{a, b}[subnet], fmt.Sprint("eth", subnet)
		router.number(subnet, 254)
		Connect(h, "eth0", router, dev, l)
		router.addAddresses(dev)
		h.addAddresses("eth0")
		h.Run("ip route add default via", router.Addr4, "; ip route add default via", router.Addr6)
	}
	return a, router, b
}

// A Switch is a bridge, br0, in a namespace of its own. Faults and captures belong here,
// because AF_XDP bypasses nftables, the qdisc and tcpdump on its own host.
type Switch struct {
	*Host
	link  Link
	ports int
}

// NewSwitch makes a switch whose ports will all be like l.
func NewSwitch(t T, l Link) *Switch {
	t.Helper()
	s := &Switch{Host: NewHost(t), link: l}
	// The bridge must neither speak nor, through br_netfilter, judge the IP packets it forwards.
	s.Run(`echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6
		shopt -s nullglob; for knob in /proc/sys/net/bridge/bridge-nf-call-*; do echo 0 >$knob; done
		ip link add br0 up type bridge mcast_snooping 0
		nft 'add table bridge lab; add chain bridge lab faults { type filter hook forward priority 0; }'`)
	return s
}

func (s *Switch) nextPort(h *Host) {
	s.ports++
	h.number(0, s.ports)
	h.Port = fmt.Sprint("port", s.ports)
}

// AddHost plugs in a new host. The nth host or guest is 192.0.2.n and 2001:db8::n.
func (s *Switch) AddHost() *Host {
	s.t.Helper()
	h := NewHost(s.t)
	s.nextPort(h)
	Connect(h, "eth0", s.Host, h.Port, s.link)
	s.Run("ip link set", h.Port, "master br0")
	s.awaitCarrier("br0")
	h.addAddresses("eth0")
	return h
}

// Rule adds an nftables rule for the RoCE packets that cross, such as
// "ip saddr 192.0.2.1 @th,64,8 0x11 drop". The BTH starts at bit 64 of @th.
func (s *Switch) Rule(rule string) {
	s.t.Helper()
	s.Run("nft", Quote("add rule bridge lab faults udp dport 4791 "+rule))
}

// Lose drops that fraction of the RoCE packets at random, in every direction.
func (s *Switch) Lose(fraction float64) {
	s.t.Helper()
	s.Rule(fmt.Sprintf("numgen random mod 1000000 < %.0f counter drop", fraction*1e6))
}

// Mark sets CE on the ECN-capable IPv4 packets towards a host that exceed a rate.
func (s *Switch) Mark(towards *Host, packetsPerSecond int) {
	s.t.Helper()
	s.Rule(fmt.Sprintf("oifname %s ip ecn != not-ect limit rate over %d/second burst 32 packets counter ip ecn set ce",
		towards.Port, packetsPerSecond))
}

// Hits sums the counters of the rules: the packets lost or marked so far.
func (s *Switch) Hits() (sum int) {
	s.t.Helper()
	for _, after := range strings.Split(s.Run("nft list chain bridge lab faults"), "counter packets ")[1:] {
		var n int
		_, err := fmt.Sscan(after, &n)
		Check(s.t, err)
		sum += n
	}
	return sum
}

// Heal removes every rule.
func (s *Switch) Heal() {
	s.t.Helper()
	s.Run("nft flush chain bridge lab faults")
}

// Throttle makes the port towards a host a bottleneck with a 64 KiB queue.
func (s *Switch) Throttle(towards *Host, mbitPerSecond int) {
	s.t.Helper()
	s.Run("tc qdisc replace dev", towards.Port, "root tbf rate", fmt.Sprint(mbitPerSecond, "mbit"), "burst 16k limit 64k")
}

// Capture records the RoCE packets on an interface of a namespace. stop returns the pcap file.
// On a switch's port, a packet that a rule drops is seen only on its way in.
func (h *Host) Capture(dev string) (stop func() string) {
	h.t.Helper()
	file := filepath.Join(Dir(h.t), "roce.pcap")
	// Immediate mode would give each packet a slot of the full snap length, and overflow at once.
	dump := h.Start("nice -n -20 tcpdump -Z root -B 32768 -U -i", dev, "-w", file, "udp port 4791 or vlan")
	dump.Expect("listening on")
	return func() string {
		h.t.Helper()
		h.Run("sleep 1.5") // tcpdump takes a block that is not full after one second
		dump.Signal(syscall.SIGINT)
		dump.Wait()
		return file
	}
}

// RoceDump lists a capture's packets with tests/tools/roce-dump, and fails the test on a wrong ICRC.
func (h *Host) RoceDump(file string) string {
	h.t.Helper()
	return h.Run(Quote(Path(h.t, "tests/tools/roce-dump")), Quote(file))
}
