package cm

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/roced/roced/internal/wire"
)

// The tag "at" gives the place of each field of a message, as the specification's tables do:
//
//	at:"8"              the whole field starts at byte 8; the places in a struct count from there
//	at:"43,5,2"         2 bits of byte 43, after its 5 most significant ones
//	at:"6,0,8 11,0,8"   a number in several pieces, the most significant first

type place struct{ offset, bit, width int }

func (p place) bits() wire.Field { return wire.Bits(p.offset, p.bit, p.width) }

// A field is a number, a flag or an array of bytes, at any depth of a message.
type field struct {
	index  []int // for FieldByIndex
	places []place
}

// layouts has the fields of each type of message.
var layouts = func() map[reflect.Type][]field {
	all := map[reflect.Type][]field{}
	for _, t := range messageTypes {
		all[t] = fieldsOf(t, nil, madHeaderSize)
	}
	return all
}()

// fieldsOf reads the tags of a struct that lies at an index of a message, and at an offset of a MAD.
func fieldsOf(t reflect.Type, index []int, offset int) (fields []field) {
	for member := range t.Fields() {
		f := field{index: slices.Concat(index, member.Index)}
		for piece := range strings.FieldsSeq(member.Tag.Get("at")) {
			p := place{width: 8 * int(member.Type.Size())}
			_, _ = fmt.Sscanf(piece, "%d,%d,%d", &p.offset, &p.bit, &p.width) // the short form ends early
			p.offset += offset
			f.places = append(f.places, p)
		}
		if member.Type.Kind() == reflect.Struct {
			fields = append(fields, fieldsOf(member.Type, f.index, f.places[0].offset)...)
		} else {
			fields = append(fields, f)
		}
	}
	return fields
}

// read fills the field of a message from a MAD.
func (f field) read(msg reflect.Value, mad []byte) {
	switch v := msg.FieldByIndex(f.index); v.Kind() {
	case reflect.Array:
		copy(v.Bytes(), mad[f.places[0].offset:])
	case reflect.Bool:
		v.SetBool(f.places[0].bits().Get(mad) != 0)
	default:
		var n uint64
		for _, p := range f.places {
			n = n<<p.width | p.bits().Get(mad)
		}
		v.SetUint(n)
	}
}

// write puts the field of a message into a MAD that began as zeros.
func (f field) write(msg reflect.Value, mad []byte) {
	switch v := msg.FieldByIndex(f.index); v.Kind() {
	case reflect.Array:
		copy(mad[f.places[0].offset:], v.Bytes())
	case reflect.Bool:
		if v.Bool() {
			f.places[0].bits().Set(mad, 1)
		}
	default:
		n := v.Uint()
		for _, p := range slices.Backward(f.places) {
			p.bits().Set(mad, n)
			n >>= p.width
		}
	}
}
