// Package cm is the InfiniBand connection manager: its messages, and the state
// machines for connections and for datagram service resolution (SIDR).
//
// It does no I/O. A Manager takes MADs, calls and the time, and gives MADs,
// events and a deadline, so a simulation can drive it through any loss pattern.
package cm

import (
	"errors"
	"fmt"

	"github.com/roced/roced/internal/wire"
)

// MADSize is the length of every management datagram.
const MADSize = 256

const (
	madHeaderSize = 24
	baseVersion   = 1
	classCM       = 7
	classVersion  = 2
	methodSend    = 3
)

// The two ways in which Parse fails.
var (
	ErrMalformed   = errors.New("malformed MAD")
	ErrUnsupported = errors.New("not a CM message")
)

// MAD is a CM message with the parts of the MAD header that vary.
type MAD struct {
	TransactionID uint64
	Modifier      uint32 // the attribute modifier, which carries the ECE options
	Message       Message
}

// Message is a pointer to one of this package's message structs.
type Message interface {
	attribute() uint16
	// layout names each field with its place, once, for reading and for writing.
	layout(codec)
}

// codec moves fields between a struct and the bytes b, in one direction.
type codec struct {
	b     []byte
	write bool
}

type unsigned interface {
	~uint8 | ~uint16 | ~uint32 | ~uint64
}

// field moves the number of the given width that starts at a byte and bit offset.
func field[T unsigned](c codec, v *T, offset, bit, width int) {
	f := wire.Bits(offset, bit, width)
	if c.write {
		f.Set(c.b, uint64(*v))
	} else {
		*v = T(f.Get(c.b))
	}
}

func (c codec) flag(v *bool, offset, bit int) {
	var n uint8
	if *v {
		n = 1
	}
	field(c, &n, offset, bit, 1)
	*v = n != 0
}

func (c codec) bytes(v []byte, offset int) {
	if c.write {
		copy(c.b[offset:], v)
	} else {
		copy(v, c.b[offset:])
	}
}

// at gives a codec whose offsets count from offset.
func (c codec) at(offset int) codec { return codec{c.b[offset:], c.write} }

type madHeader struct {
	baseVersion, class, classVersion, method uint8
	transactionID                            uint64
	attribute                                uint16
	modifier                                 uint32
}

func (h *madHeader) layout(c codec) {
	field(c, &h.baseVersion, 0, 0, 8)
	field(c, &h.class, 1, 0, 8)
	field(c, &h.classVersion, 2, 0, 8)
	field(c, &h.method, 3, 0, 8)
	field(c, &h.transactionID, 8, 0, 64)
	field(c, &h.attribute, 16, 0, 16)
	field(c, &h.modifier, 20, 0, 32)
}

// Parse decodes a MAD. The result does not refer to b.
func Parse(b []byte) (MAD, error) {
	if len(b) != MADSize {
		return MAD{}, fmt.Errorf("%w: %d bytes, not %d", ErrMalformed, len(b), MADSize)
	}
	c := codec{b: b}
	var h madHeader
	h.layout(c)
	if h.baseVersion != baseVersion {
		return MAD{}, fmt.Errorf("%w: base version %d", ErrMalformed, h.baseVersion)
	}
	msg := newMessage(h.attribute)
	if h.class != classCM || h.classVersion != classVersion || h.method != methodSend || msg == nil {
		return MAD{}, fmt.Errorf("%w: class %#x, version %d, method %#x, attribute %#x",
			ErrUnsupported, h.class, h.classVersion, h.method, h.attribute)
	}
	msg.layout(c.at(madHeaderSize))
	return MAD{h.transactionID, h.modifier, msg}, nil
}

// Bytes encodes the MAD.
func (m MAD) Bytes() []byte {
	c := codec{b: make([]byte, MADSize), write: true}
	h := madHeader{baseVersion, classCM, classVersion, methodSend, m.TransactionID, m.Message.attribute(), m.Modifier}
	h.layout(c)
	m.Message.layout(c.at(madHeaderSize))
	return c.b
}
