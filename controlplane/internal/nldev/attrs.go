package nldev

import (
	"encoding/binary"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Attrs are the attributes of a message or a nest, by number. One that is
// missing or has an odd size reads as zero.
type Attrs map[uint16][]byte

// Each calls f for the attributes in b, as far as they are well formed.
func Each(b []byte, f func(number uint16, value []byte)) {
	// nl wants the padding after the last attribute.
	list, _ := nl.ParseRouteAttr(append(b[:len(b):len(b)], make([]byte, -len(b)&3)...))
	for _, a := range list {
		f(a.Attr.Type&nl.NLA_TYPE_MASK, a.Value)
	}
}

// Parse reads the attributes in b.
func Parse(b []byte) Attrs {
	a := Attrs{}
	Each(b, func(number uint16, value []byte) { a[number] = value })
	return a
}

// Text returns a string.
func (a Attrs) Text(number uint16) string { return unix.ByteSliceToString(a[number]) }

// Uint returns a number of any size.
func (a Attrs) Uint(number uint16) uint64 {
	switch v := a[number]; len(v) {
	case 1:
		return uint64(v[0])
	case 4:
		return uint64(binary.NativeEndian.Uint32(v))
	case 8:
		return binary.NativeEndian.Uint64(v)
	}
	return 0
}

// Entries returns the entries of a table that may span several messages.
func Entries(messages [][]byte, table uint16) []Attrs {
	var all []Attrs
	for _, m := range messages {
		Each(Parse(m)[table], func(number uint16, entry []byte) {
			if number == table+1 {
				all = append(all, Parse(entry))
			}
		})
	}
	return all
}
