package lab

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"strings"

	"github.com/roced/roced/internal/fault"
)

// MaxHosts is how many addresses the lab's subnet has.
const MaxHosts = 254

// Host is one host of a lab.
type Host struct {
	Name   string
	Addr   netip.Addr
	RunDir string
}

// hosts lists the hosts of a lab whose directory is dir.
func (c Config) hosts(dir string) []Host {
	hosts := make([]Host, c.Hosts)
	for i := range hosts {
		name := fmt.Sprint("h", i+1)
		hosts[i] = Host{name, netip.AddrFrom4([4]byte{192, 0, 2, byte(i + 1)}), cmp.Or(c.RunDir, filepath.Join(dir, name))}
	}
	return hosts
}

// Faults returns an empty set of faults for a host of the lab.
func (c Config) Faults(host string) *fault.Set {
	table := map[string][]netip.Addr{}
	for _, h := range c.hosts("") {
		table[h.Name] = []netip.Addr{h.Addr, h.addr6(), h.linkLocal()}
	}
	return fault.NewSet(fault.Config{Host: host, Hosts: table, Seed: c.Seed})
}

func (h Host) number() byte { return h.Addr.As4()[3] }

func (h Host) mac() net.HardwareAddr { return net.HardwareAddr{2, 0, 0, 0, 0, h.number()} }

// addr6 reads like the IPv4 address: h12 has 2001:db8::12.
func (h Host) addr6() netip.Addr { return netip.MustParseAddr(fmt.Sprint("2001:db8::", h.number())) }

// linkLocal is the address that the kernel derives from mac.
func (h Host) linkLocal() netip.Addr {
	return netip.AddrFrom16([16]byte{0: 0xfe, 0x80, 11: 0xff, 0xfe, 15: h.number()})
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
