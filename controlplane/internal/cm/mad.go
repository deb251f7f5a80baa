// Package cm is the InfiniBand connection manager: its messages, and the state
// machines for connections and for datagram service resolution (SIDR).
//
// It does no I/O. A Manager takes MADs, calls and the time, and gives MADs,
// events and a deadline, so a simulation can drive it through any loss pattern.
package cm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"reflect"
	"slices"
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
	// handle acts on a message that has arrived, and reports whether it made sense.
	handle(inbound) bool
}

type madHeader struct {
	BaseVersion, Class, ClassVersion, Method uint8
	_                                        uint32
	TransactionID                            uint64
	Attribute, _                             uint16
	Modifier                                 uint32
}

// Parse decodes a MAD. The result does not refer to b.
func Parse(b []byte) (MAD, error) {
	if len(b) != MADSize {
		return MAD{}, fmt.Errorf("%w: %d bytes, not %d", ErrMalformed, len(b), MADSize)
	}
	var h madHeader
	_, _ = binary.Decode(b, binary.BigEndian, &h) // there is room
	if h.BaseVersion != baseVersion {
		return MAD{}, fmt.Errorf("%w: base version %d", ErrMalformed, h.BaseVersion)
	}
	known := h.Attribute >= firstAttribute && int(h.Attribute-firstAttribute) < len(messageTypes)
	if h.Class != classCM || h.ClassVersion != classVersion || h.Method != methodSend || !known {
		return MAD{}, fmt.Errorf("%w: class %#x, version %d, method %#x, attribute %#x",
			ErrUnsupported, h.Class, h.ClassVersion, h.Method, h.Attribute)
	}
	msg := reflect.New(messageTypes[h.Attribute-firstAttribute]).Elem()
	for _, f := range layouts[msg.Type()] {
		f.read(msg, b)
	}
	return MAD{h.TransactionID, h.Modifier, msg.Addr().Interface().(Message)}, nil
}

// Bytes encodes the MAD.
func (m MAD) Bytes() []byte {
	b, msg := make([]byte, MADSize), reflect.ValueOf(m.Message).Elem()
	_, _ = binary.Encode(b, binary.BigEndian, &madHeader{ // there is room
		BaseVersion: baseVersion, Class: classCM, ClassVersion: classVersion, Method: methodSend, TransactionID: m.TransactionID,
		Attribute: firstAttribute + uint16(slices.Index(messageTypes, msg.Type())), Modifier: m.Modifier,
	})
	for _, f := range layouts[msg.Type()] {
		f.write(msg, b)
	}
	return b
}
