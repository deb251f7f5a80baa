package netwatch

import (
	"net/netip"
	"slices"
)

// MaxGIDs is the length of a GID table. Verbs name an entry in one byte.
const MaxGIDs = 256

// GID is an entry of a GID table. An empty one has the zero Addr.
type GID struct {
	Addr   netip.Addr
	Netdev string
	Index  int // of the interface
	VLAN   uint16
	// Derived marks an entry 0 that was made from the MAC address because the
	// interface has no link-local address. It reaches this node only.
	Derived bool
}

// GIDTable is a link's addresses by GID index. A table is never changed.
type GIDTable []GID

// Update returns the table for the present addresses of link and its VLANs,
// and how many of them found no room.
//
// Scripts hard-code indexes, so entry 0 is link-local, the first IPv4 address
// gets entry 1, and any other address keeps its index for as long as it exists.
func (t GIDTable) Update(link *Interface, vlans []*Interface) (next GIDTable, omitted int) {
	next = make(GIDTable, max(len(t), 2))
	next[0] = linkLocal(link)

	// Packets carry no interface, so an address that two share is listed once.
	unplaced := map[netip.Addr]GID{}
	var order []netip.Addr
	for _, i := range append([]*Interface{link}, vlans...) {
		gid := GID{Netdev: i.Name, Index: i.Index}
		if i != link { // a link that is itself a VLAN is tagged by the kernel
			gid.VLAN = i.VLAN
		}
		for _, gid.Addr = range i.Addrs {
			if _, seen := unplaced[gid.Addr]; !seen && gid.Addr != next[0].Addr {
				unplaced[gid.Addr] = gid
				order = append(order, gid.Addr)
			}
		}
	}
	for n := 1; n < len(t); n++ {
		next[n] = unplaced[t[n].Addr]
		delete(unplaced, t[n].Addr)
	}

	newIPv4 := slices.IndexFunc(order, func(a netip.Addr) bool { return a.Is4() && unplaced[a].Addr.IsValid() })
	if newIPv4 >= 0 && !next[1].Addr.Is4() {
		unplaced[next[1].Addr] = next[1]
		next[1] = unplaced[order[newIPv4]]
		delete(unplaced, next[1].Addr)
	}
	free := 1
	for _, addr := range order {
		gid, ok := unplaced[addr]
		if !ok {
			continue
		}
		for free < len(next) && next[free].Addr.IsValid() {
			free++
		}
		switch free {
		case MaxGIDs:
			omitted++
		case len(next):
			next = append(next, gid)
		default:
			next[free] = gid
		}
	}
	for !next[len(next)-1].Addr.IsValid() {
		next = next[:len(next)-1]
	}
	return next, omitted
}

func linkLocal(link *Interface) GID {
	m := link.MAC
	eui64 := netip.AddrFrom16([16]byte{0: 0xfe, 0x80, 8: m[0] ^ 2, m[1], m[2], 0xff, 0xfe, m[3], m[4], m[5]})
	gid := GID{Addr: eui64, Netdev: link.Name, Index: link.Index, Derived: true}
	// The kernel lists the newest first. The oldest is taken, so that adding one changes nothing.
	for _, addr := range link.Addrs {
		if addr.Is6() && addr.IsLinkLocalUnicast() {
			gid.Addr, gid.Derived = addr, false
		}
	}
	return gid
}

// Find returns the index of addr, or -1.
func (t GIDTable) Find(addr netip.Addr) int {
	return slices.IndexFunc(t, func(g GID) bool { return g.Addr == addr && addr.IsValid() })
}

// Addrs returns the addresses, without the gaps.
func (t GIDTable) Addrs() []netip.Addr {
	var addrs []netip.Addr
	for _, g := range t {
		if g.Addr.IsValid() {
			addrs = append(addrs, g.Addr)
		}
	}
	return addrs
}
