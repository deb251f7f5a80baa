package lab

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"strings"
	"time"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/fault"
)

const (
	// MaxHosts is how many addresses a subnet has.
	MaxHosts = 254
	// MaxDevices is how many one host can have.
	MaxDevices = 16
	// MaxPorts is how many all hosts together can have, since each knows all others as its neighbours.
	MaxPorts = 256
)

// Host is one host of a lab.
type Host struct {
	Name   string
	Addr   netip.Addr // of its first interface
	RunDir string
}

// hosts lists the hosts of a lab whose directory is dir.
func (c Config) hosts(dir string) []Host {
	hosts := make([]Host, c.Hosts)
	for i := range hosts {
		name := fmt.Sprint("h", i+1)
		hosts[i] = Host{name, port{host: byte(i + 1)}.addr4(), cmp.Or(c.RunDir, filepath.Join(dir, name))}
	}
	return hosts
}

// Nodes returns a client of each host's node. A timeout of 0 is none.
func (l *Lab) Nodes(timeout time.Duration) (nodes []*admin.Client) {
	for _, h := range l.Hosts {
		node := admin.NewClient(h.RunDir)
		node.Host, node.Timeout = h.Name, timeout
		nodes = append(nodes, node)
	}
	return nodes
}

// port is an interface of a host, and so one of its devices. Those of all hosts that have the same rail share a subnet.
type port struct{ host, rail byte }

func (c Config) ports(h Host) []port {
	ports := make([]port, max(c.Devices, 1))
	for rail := range ports {
		ports[rail] = port{h.Addr.As4()[3], byte(rail)}
	}
	return ports
}

func (c Config) deviceName(p port) string { return fmt.Sprint(c.DeviceName, p.rail) }

func (p port) netdev() string { return fmt.Sprint("eth", p.rail) }

// name is that of its address in /etc/hosts, and of its other end on the switch.
func (p port) name() string { return fmt.Sprintf("h%d-%s", p.host, p.netdev()) }

func (p port) mac() net.HardwareAddr { return net.HardwareAddr{2, 0, 0, 0, p.rail, p.host} }

// addr4 is from the ranges for documentation and for benchmarks.
func (p port) addr4() netip.Addr {
	if p.rail == 0 {
		return netip.AddrFrom4([4]byte{192, 0, 2, p.host})
	}
	return netip.AddrFrom4([4]byte{198, 18, p.rail, p.host})
}

// addr6 reads like the IPv4 address: h12 has 2001:db8::12 and 2001:db8:1::12.
func (p port) addr6() netip.Addr {
	return netip.MustParseAddr(fmt.Sprintf("2001:db8:%d::%d", p.rail, p.host))
}

// linkLocal is the address that the kernel derives from mac.
func (p port) linkLocal() netip.Addr {
	return netip.AddrFrom16([16]byte{0: 0xfe, 0x80, 11: 0xff, 0xfe, 14: p.rail, p.host})
}

func (p port) addrs() []netip.Addr { return []netip.Addr{p.addr4(), p.linkLocal(), p.addr6()} }

// faultConfig is that of every host, but for its name.
func (c Config) faultConfig() fault.Config {
	config := fault.Config{Hosts: map[string][]netip.Addr{}, Seed: c.Seed}
	for _, h := range c.hosts("") {
		for _, p := range c.ports(h) {
			config.Hosts[h.Name] = append(config.Hosts[h.Name], p.addrs()...)
		}
	}
	return config
}

// CheckFault says what is wrong with a fault that is to be there when the lab starts.
func (c Config) CheckFault(text string) error {
	set, links := fault.NewSet(c.faultConfig()), map[string]string{loneNetdev: loneNetdev}
	for _, p := range c.ports(c.hosts("")[0]) {
		links[p.netdev()], links[c.deviceName(p)] = p.netdev(), p.netdev()
	}
	set.SetLinks(links)
	return set.Check(text)
}

// Find returns the host that has a name or an address.
func (l *Lab) Find(name string) (Host, error) {
	for _, h := range l.Hosts {
		if strings.EqualFold(name, h.Name) || name == h.Addr.String() {
			return h, nil
		}
	}
	if len(l.Hosts) == 1 {
		return Host{}, fmt.Errorf("the lab has no host %q, only h1; start it with --hosts", name)
	}
	return Host{}, fmt.Errorf("the lab has no host %q; it has h1 to h%d", name, len(l.Hosts))
}
