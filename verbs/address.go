package verbs

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
)

// An Address is the path to a peer or to a multicast group. Only Dest is required.
type Address struct {
	Dest netip.Addr
	// Source is one of [Port.Addrs]. By default it is the one that shares the
	// longest prefix with Dest.
	Source       netip.Addr
	TrafficClass uint8  // the IP header's DSCP and ECN bits
	HopLimit     uint8  // to a multicast group, where 0 means 64; unicast takes the route's, as in Linux
	FlowLabel    uint32 // 20 bits
	// ServiceLevel is from 0 to 15. A NIC takes the Ethernet priority from it, and roced has no use for it.
	ServiceLevel uint8
}

// resolve finds the address's row of the GID table.
func (a Address) resolve(port backend.Port) (rdma.Address, error) {
	dest, source := plain(a.Dest), plain(a.Source)
	if !dest.IsValid() {
		return rdma.Address{}, fmt.Errorf("the address has no destination: %w", syscall.EINVAL)
	}
	if err := cause.CheckSize("ServiceLevel", int(a.ServiceLevel), 0, 15); err != nil {
		return rdma.Address{}, err
	}
	usable := slices.DeleteFunc(slices.Clone(port.GIDs), func(g backend.GIDEntry) bool {
		return g.Addr.Is4() != dest.Is4() || source.IsValid() && g.Addr != source
	})
	if len(usable) == 0 {
		from := "any address"
		if source.IsValid() {
			from = source.String()
		}
		return rdma.Address{}, fmt.Errorf("cannot reach %v from %s of a device that has %v: %w",
			dest, from, addrsOf(port), syscall.EADDRNOTAVAIL)
	}
	best := slices.MaxFunc(usable, func(x, y backend.GIDEntry) int { return affinity(x.Addr, dest) - affinity(y.Addr, dest) })
	return rdma.Address{
		Src: best.Addr, GIDIndex: best.Index, Dst: dest,
		TrafficClass: a.TrafficClass, HopLimit: cmp.Or(a.HopLimit, 64), FlowLabel: a.FlowLabel, ServiceLevel: a.ServiceLevel,
	}, nil
}

// affinity ranks a source address for dest: by scope, and then by common prefix.
func affinity(source, dest netip.Addr) int {
	if source.IsLinkLocalUnicast() != dest.IsLinkLocalUnicast() {
		return -1
	}
	bits := source.BitLen()
	for !netip.PrefixFrom(source, bits).Contains(dest) {
		bits--
	}
	return bits
}

// An AH is an address handle: where a UD request goes.
type AH struct {
	obj  object
	impl backend.AH
}

// CreateAH resolves the path to a, which may take as long as ARP does.
func (pd *PD) CreateAH(a Address) (*AH, error) {
	ah, dev := &AH{}, pd.obj.dev
	return created(ah, pd.obj.control("create address handle", func() error {
		path, err := dev.resolve(a)
		if err != nil {
			return err
		}
		ah.impl, err = pd.impl.CreateAH(path)
		if err == nil {
			dev.adopt(&ah.obj, kindAH, ah.impl.Close, &pd.obj.dev.handles)
		}
		return err
	}))
}

// resolve is called within a control call.
func (d *Device) resolve(a Address) (rdma.Address, error) {
	port, err := d.impl.Port()
	if err != nil {
		return rdma.Address{}, err
	}
	return a.resolve(port)
}

// Close destroys the handle. Requests that use it must have completed.
func (ah *AH) Close() error { return ah.obj.close() }

// GRHSize is the number of bytes that precede the message in a UD receive buffer.
const GRHSize = 40

// ReplyAddress reads the header at the start of a UD receive buffer, and returns
// the way back to the sender.
func ReplyAddress(received []byte) (Address, error) {
	if len(received) < GRHSize {
		return Address{}, fmt.Errorf("verbs: a GRH has %d bytes, not %d: %w", GRHSize, len(received), syscall.EINVAL)
	}
	var a Address
	// An IPv4 header fills the last 20 bytes, and hardware leaves anything before it.
	switch v4 := received[20:GRHSize]; {
	case v4[0] == 0x45 && (received[0]>>4 != 6 || checksumHolds(v4)):
		a = Address{Dest: netip.AddrFrom4([4]byte(v4[12:])), Source: netip.AddrFrom4([4]byte(v4[16:])), TrafficClass: v4[1]}
	case received[0]>>4 == 6:
		a = Address{Dest: netip.AddrFrom16([16]byte(received[8:])), Source: netip.AddrFrom16([16]byte(received[24:]))}
		a.TrafficClass = received[0]<<4 | received[1]>>4
	default:
		return Address{}, fmt.Errorf("verbs: the buffer does not start with a GRH: %w", syscall.EINVAL)
	}
	a.TrafficClass &^= 3 // the ECN bits tell of the way here
	if a.Source.IsMulticast() {
		a.Source = netip.Addr{}
	}
	return a, nil
}

func checksumHolds(header []byte) bool {
	sum := 0
	for pair := range slices.Chunk(header, 2) {
		sum += int(pair[0])<<8 | int(pair[1])
	}
	return sum%0xffff == 0
}
