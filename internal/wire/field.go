package wire

// Field is the place of a big-endian bit field in a message.
type Field struct{ first, end int } // in bits from the start of the message

// Bits declares a field as the specification's tables do: its byte, the offset
// from that byte's most significant bit, and its width of at most 64 bits.
func Bits(byteOffset, bitOffset, width int) Field {
	first := byteOffset*8 + bitOffset
	return Field{first, first + width}
}

// step returns the part of the field that lies in the byte holding bit at.
func (f Field) step(at int) (width, shift int, mask byte) {
	width = min(8-at%8, f.end-at)
	shift = 8 - at%8 - width
	return width, shift, byte(1<<width-1) << shift
}

// Get reads the field, in host order.
func (f Field) Get(b []byte) uint64 {
	var v uint64
	for at := f.first; at < f.end; {
		width, shift, mask := f.step(at)
		v = v<<width | uint64(b[at/8]&mask>>shift)
		at += width
	}
	return v
}

// Set writes the low bits of v to the field and leaves its neighbours alone.
func (f Field) Set(b []byte, v uint64) {
	for at := f.first; at < f.end; {
		width, shift, mask := f.step(at)
		part := byte(v>>(f.end-at-width)) << shift
		b[at/8] = b[at/8]&^mask | part&mask
		at += width
	}
}

// wordField is a field of one 32-bit header word, as shift<<8 | width. Unlike
// a Field it is a constant, so the compiler folds it away on the packet path.
type wordField uint32

func (f wordField) mask() uint32           { return 1<<(f&0xff) - 1 }
func (f wordField) get(word uint32) uint32 { return word >> (f >> 8) & f.mask() }
func (f wordField) put(v uint32) uint32    { return v & f.mask() << (f >> 8) }
func (f wordField) isSet(word uint32) bool { return f.get(word) != 0 }

func (f wordField) putIf(set bool) uint32 {
	if set {
		return f.put(1)
	}
	return 0
}
