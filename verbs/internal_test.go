package verbs

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/roced/roced/internal/backend"
)

func TestUnreadEventsAreBounded(t *testing.T) {
	var q eventQueue
	kept, closed := new(QP), new(QP)
	for range 1000 {
		for _, e := range []Event{
			{Type: EventPortActive}, {Type: EventQPFatal, QP: closed}, {Type: EventQPFatal, QP: kept}, {Type: EventPortError}, {Type: EventPortActive},
		} {
			q.push(e)
		}
	}
	q.withdraw(&closed.obj)
	if q.order.Len() != 3 {
		t.Errorf("3 unread events take %d entries", q.order.Len())
	}
	var got []Event
	for e, ok := q.pop(); ok; e, ok = q.pop() {
		got = append(got, e)
	}
	if want := []Event{{Type: EventQPFatal, QP: kept}, {Type: EventPortError}, {Type: EventPortActive}}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestDefaultSource(t *testing.T) {
	var port backend.Port
	for i, addr := range []string{"fe80::1", "192.0.2.1", "198.51.100.1", "2001:db8::1", "2001:db8:1::1"} {
		port.GIDs = append(port.GIDs, backend.GIDEntry{Index: uint8(i), Addr: netip.MustParseAddr(addr)})
	}
	for dest, want := range map[string]uint8{
		"fe80::2%eth0": 0, "192.0.2.9": 1, "::ffff:198.51.100.9": 2, "2001:db8::9": 3, "2001:db8:1::9": 4, "fd00::9": 3, "ff15::1": 3,
	} {
		if got, err := (Address{Dest: netip.MustParseAddr(dest)}).resolve(port); err != nil || got.GIDIndex != want {
			t.Errorf("to %s: got GID %d (%v), want %d", dest, got.GIDIndex, err, want)
		}
	}
}

func FuzzReplyAddress(f *testing.F) {
	f.Add(slices.Concat(make([]byte, 20), []byte{0x45, 0x22, 0, 60, 0, 0, 0x40, 0, 64, 17, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2}))
	f.Add(slices.Concat([]byte{0x62, 0x20, 0, 0, 0, 40, 17, 64}, netip.MustParseAddr("2001:db8::1").AsSlice(), netip.MustParseAddr("ff15::1").AsSlice()))
	f.Add([]byte{0x60})
	f.Fuzz(func(t *testing.T, grh []byte) {
		if a, err := ReplyAddress(grh); err == nil && (!a.Dest.IsValid() || a.Source.IsMulticast() || a.TrafficClass&3 != 0) {
			t.Errorf("got %+v", a)
		}
	})
}
