package netwatch

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func eth0(addrs string) *Interface {
	i := &Interface{Index: 2, Name: "eth0", Ethernet: true, MAC: [6]byte{2, 0, 0xb8, 0xf3, 0x28, 0x80}}
	for s := range strings.FieldsSeq(addrs) {
		i.Addrs = append(i.Addrs, netip.MustParseAddr(s))
	}
	return i
}

func (t GIDTable) String() string {
	var words []string
	for _, g := range t {
		words = append(words, strings.Replace(g.Addr.String(), "invalid IP", "-", 1))
	}
	return strings.Join(words, " ")
}

func TestGIDIndexes(t *testing.T) {
	const ll = "fe80::b8ff:fef3:2880" // what rxe makes of that MAC address
	var table GIDTable
	for _, step := range []struct{ what, addrs, want string }{
		{"no address", "", ll},
		{"IPv6 alone starts at 1", "2001:db8::1 " + ll, ll + " 2001:db8::1"},
		{"a late IPv4 address gets 1", "192.0.2.1 2001:db8::1 " + ll, ll + " 192.0.2.1 2001:db8::1"},
		{"more addresses follow", "192.0.2.1 192.0.2.9 2001:db8::1 fe80::5 " + ll, ll + " 192.0.2.1 2001:db8::1 192.0.2.9 fe80::5"},
		{"removal leaves a gap", "192.0.2.9 2001:db8::1 " + ll, ll + " - 2001:db8::1 192.0.2.9"},
		{"the gap is filled", "192.0.2.9 192.0.2.7 2001:db8::1 " + ll, ll + " 192.0.2.7 2001:db8::1 192.0.2.9"},
		{"a random link-local address is entry 0", "192.0.2.7 fe80::1234", "fe80::1234 192.0.2.7"},
	} {
		table, _ = table.Update(eth0(step.addrs), nil)
		if table.String() != step.want {
			t.Errorf("%s: got %s, want %s", step.what, table, step.want)
		}
		if derived := !strings.Contains(step.addrs, "fe80"); table[0].Derived != derived {
			t.Errorf("%s: entry 0 derived = %v", step.what, table[0].Derived)
		}
	}
}

func TestGIDsOfVLANs(t *testing.T) {
	vlan := eth0("198.51.100.1 fe80::1")
	vlan.Index, vlan.Name, vlan.VLAN = 3, "eth0.7", 7
	table, _ := GIDTable{}.Update(eth0("192.0.2.1 fe80::1"), []*Interface{vlan})
	if table.String() != "fe80::1 192.0.2.1 198.51.100.1" || table[2].VLAN != 7 || table[2].Index != 3 || table[0].VLAN != 0 {
		t.Errorf("got %+v", []GID(table))
	}
	table, _ = (GIDTable{}).Update(vlan, nil)
	if table[1].VLAN != 0 {
		t.Error("a link that is a VLAN would be tagged twice")
	}
}

func TestGIDTableHoldsEachAddressOnceAndInPlace(t *testing.T) {
	addr := rapid.Custom(func(t *rapid.T) netip.Addr {
		n := rapid.Byte().Draw(t, "n")
		if rapid.Bool().Draw(t, "v4") {
			return netip.AddrFrom4([4]byte{192, 0, 2, n})
		}
		return netip.AddrFrom16([16]byte{0x20, 0x01, 0x0d, 0xb8, 15: n})
	})
	rapid.Check(t, func(t *rapid.T) {
		var old GIDTable
		for range 4 {
			link := eth0("")
			link.Addrs = rapid.SliceOfNDistinct(addr, rapid.SampledFrom([]int{0, 250}).Draw(t, "least"), 300, rapid.ID).Draw(t, "addrs")
			table, omitted := old.Update(link, nil)
			if len(table) > MaxGIDs || len(table.Addrs())+omitted != len(link.Addrs)+1 || omitted != max(0, len(link.Addrs)+1-MaxGIDs) {
				t.Fatalf("%d addresses gave %d entries, and %d left out", len(link.Addrs), len(table.Addrs()), omitted)
			}
			for index, gid := range old {
				mayYield := index == 1 && gid.Addr.Is6()
				if slices.Contains(link.Addrs, gid.Addr) && table.Find(gid.Addr) != index && !mayYield {
					t.Fatalf("%s moved from %d to %d", gid.Addr, index, table.Find(gid.Addr))
				}
			}
			old = table
		}
	})
}

func TestCarriers(t *testing.T) {
	s := NewState(
		&Interface{Index: 1, Name: "port0", Master: 3}, &Interface{Index: 2, Name: "port1", Master: 3},
		&Interface{Index: 3, Name: "bond0", Kind: "bond"}, &Interface{Index: 4, Name: "bond0.7", Kind: "vlan", Parent: 3, VLAN: 7},
		&Interface{Index: 5, Name: "br0", Kind: "bridge"}, &Interface{Index: 6, Name: "bridged", Master: 5},
		&Interface{Index: 7, Name: "mac0", Kind: "macvlan", Parent: 4},
	)
	for name, want := range map[string][]int{
		"port0": {1, 3}, "bond0": {3, 1, 2}, "bond0.7": {4, 3, 1, 2}, "br0": {5}, "bridged": {6}, "mac0": {7},
	} {
		if got := s.Carriers(s.ByName(name)); !slices.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", name, got, want)
		}
	}
	for name, want := range map[string][]int{"port0": nil, "bond0.7": {3, 1, 2}, "br0": {6}, "mac0": {4, 3, 1, 2}} {
		if got := s.Below(s.ByName(name)); !slices.Equal(got, want) {
			t.Errorf("below %s: got %v, want %v", name, got, want)
		}
	}
}
