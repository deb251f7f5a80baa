package netwatch

import (
	"errors"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Interface is a network interface at one moment.
type Interface struct {
	Index    int
	Name     string
	AltNames []string
	Kind     string // "veth", "vlan", "bond", "device", ...
	MTU      int
	MAC      [6]byte
	Ethernet bool
	NoARP    bool
	Up       bool // and has a carrier
	Parent   int  // of a VLAN, macvlan or ipvlan, if it is in this namespace
	Master   int  // the bond or bridge that this is a port of
	VLAN     uint16
	// Priorities are a VLAN's 802.1p priorities, by bits 3 and 4 of the ToS.
	Priorities [4]uint8
	Addrs      []netip.Addr // in the kernel's order
}

// State is every interface at one moment. It is never changed.
type State struct {
	Interfaces []*Interface
	byIndex    map[int]*Interface
}

// NewState returns the state that has these interfaces.
func NewState(interfaces ...*Interface) *State {
	s := &State{Interfaces: interfaces, byIndex: make(map[int]*Interface, len(interfaces))}
	for _, i := range interfaces {
		s.byIndex[i.Index] = i
	}
	return s
}

// ByIndex returns the interface with that index, or nil.
func (s *State) ByIndex(index int) *Interface { return s.byIndex[index] }

// ByName returns the interface with that name or alternative name, or nil.
func (s *State) ByName(name string) *Interface {
	return s.find(func(i *Interface) bool { return i.Name == name || slices.Contains(i.AltNames, name) })
}

// Owner returns an interface that has the address, or nil.
func (s *State) Owner(addr netip.Addr) *Interface {
	return s.find(func(i *Interface) bool { return slices.Contains(i.Addrs, addr) })
}

func (s *State) find(match func(*Interface) bool) *Interface {
	if n := slices.IndexFunc(s.Interfaces, match); n >= 0 {
		return s.Interfaces[n]
	}
	return nil
}

// VLANs returns the 802.1Q interfaces directly above link.
func (s *State) VLANs(link *Interface) []*Interface {
	var vlans []*Interface
	for _, i := range s.Interfaces {
		if i.Parent == link.Index && i.VLAN != 0 {
			vlans = append(vlans, i)
		}
	}
	return vlans
}

// Carriers returns the indexes of the interfaces on which an RDMA device would
// see link's traffic: link, the parents of a VLAN, the ports of a bond, and
// the bond that link is a port of.
func (s *State) Carriers(link *Interface) []int {
	indexes := []int{link.Index}
	for link.Kind == "vlan" && s.byIndex[link.Parent] != nil && !slices.Contains(indexes, link.Parent) {
		link = s.byIndex[link.Parent]
		indexes = append(indexes, link.Index)
	}
	for _, i := range s.Interfaces {
		if link.Kind == "bond" && i.Master == link.Index || i.Kind == "bond" && link.Master == i.Index {
			indexes = append(indexes, i.Index)
		}
	}
	return indexes
}

// Below returns the indexes of all the interfaces that link is stacked on: parents and ports, at any depth.
func (s *State) Below(link *Interface) (indexes []int) {
	for next := []*Interface{link}; len(next) > 0; next = next[1:] {
		for _, i := range s.Interfaces {
			if (i.Index == next[0].Parent || i.Master == next[0].Index) && i != link && !slices.Contains(indexes, i.Index) {
				indexes, next = append(indexes, i.Index), append(next, i)
			}
		}
	}
	return indexes
}

// Scan reads the interfaces and their addresses again.
func (h *Host) Scan() (*State, error) {
	h.scanning.Lock()
	defer h.scanning.Unlock()
	s, err := h.scan()
	// A dump that a change interrupted may lack entries, which would pass for removals.
	for tries := 0; errors.Is(err, netlink.ErrDumpInterrupted) && tries < 20; tries++ {
		s, err = h.scan()
	}
	if err != nil {
		return nil, err
	}
	h.state.Store(s)
	h.eachResolver((*Resolver).routesChanged)
	return s, nil
}

func (h *Host) scan() (*State, error) {
	links, err := h.handle.LinkList()
	if err != nil {
		return nil, err
	}
	addrs, err := h.handle.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return nil, err
	}
	interfaces := make([]*Interface, len(links))
	for n, link := range links {
		interfaces[n] = newInterface(link)
	}
	s := NewState(interfaces...)
	for _, a := range addrs {
		if i := s.byIndex[a.LinkIndex]; i != nil && a.IPNet != nil && a.Flags&unix.IFA_F_DADFAILED == 0 {
			i.Addrs = append(i.Addrs, fromIP(a.IP))
		}
	}
	return s, nil
}

func newInterface(link netlink.Link) *Interface {
	const upWithCarrier = unix.IFF_UP | unix.IFF_LOWER_UP
	a := link.Attrs()
	i := &Interface{
		Index: a.Index, Name: a.Name, AltNames: a.AltNames, Kind: link.Type(), MTU: a.MTU, Master: a.MasterIndex,
		Ethernet: a.EncapType == "ether",
		NoARP:    a.RawFlags&(unix.IFF_NOARP|unix.IFF_LOOPBACK|unix.IFF_POINTOPOINT) != 0,
		Up:       a.RawFlags&upWithCarrier == upWithCarrier,
	}
	if i.Ethernet {
		copy(i.MAC[:], a.HardwareAddr)
	}
	if slices.Contains([]string{"vlan", "macvlan", "macvtap", "ipvlan", "ipvtap"}, i.Kind) && a.NetNsID < 0 {
		i.Parent = a.ParentIndex
	}
	if vlan, ok := link.(*netlink.Vlan); ok && i.Parent != 0 && vlan.VlanProtocol == netlink.VLAN_PROTOCOL_8021Q {
		i.VLAN = uint16(vlan.VlanId)
		// Linux gives a ToS one of these four socket priorities, and looks that up in the egress map.
		for class, priority := range [...]uint32{0, 2, 6, 4} {
			i.Priorities[class] = uint8(vlan.EgressQosMap[priority])
		}
	}
	return i
}

func fromIP(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}
