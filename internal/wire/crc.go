package wire

import "hash/crc32"

// The functions here work on the bare CRC-32 register, without the inversions
// at either end. In it the polynomial is reflected: the top bit is x to the power 0.

const polyOne, fold256Bytes = 1 << 31, 128

// slicing[k][v] is the CRC of byte v followed by k zero bytes. Headers are too
// short for hash/crc32, whose call costs more than these look-ups.
var slicing = func() (t [8][256]uint32) {
	t[0] = *crc32.IEEETable
	for k := 1; k < len(t); k++ {
		for v, c := range t[k-1] {
			t[k][v] = t[0][byte(c)] ^ c>>8
		}
	}
	return t
}()

func crc4(c, word uint32) uint32 {
	c ^= word
	return slicing[3][byte(c)] ^ slicing[2][byte(c>>8)] ^ slicing[1][byte(c>>16)] ^ slicing[0][c>>24]
}

func crc8(c uint32, word uint64) uint32 { return crcPair(c, uint32(word), uint32(word>>32)) }

func crcPair(c, first, second uint32) uint32 {
	c ^= first
	return slicing[3][byte(second)] ^ slicing[2][byte(second>>8)] ^ slicing[1][byte(second>>16)] ^ slicing[0][second>>24] ^
		(slicing[7][byte(c)] ^ slicing[6][byte(c>>8)]) ^ (slicing[5][byte(c>>16)] ^ slicing[4][c>>24])
}

// crcShort adds a few words. It loads them one by one: they have often just
// been stored so, and a load across two stores has to wait for both.
func crcShort(c uint32, b []byte) uint32 {
	for ; len(b) >= 8; b = b[8:] {
		c = crcPair(c, le.Uint32(b), le.Uint32(b[4:]))
	}
	if len(b) >= 4 {
		c = crc4(c, le.Uint32(b))
	}
	return c
}

// crcLong adds any number of bytes.
func crcLong(c uint32, b []byte) uint32 {
	switch {
	case len(b)%4 != 0:
	case len(b) <= 16:
		return crcShort(c, b)
	case haveFold:
		return fold(c, nil, &b[0], len(b))
	case haveFold256 && len(b) >= fold256Bytes:
		odd := len(b) % fold256Bytes
		return fold256(crcLong(c, b[:odd]), nil, &b[odd], len(b)-odd)
	}
	return ^crc32.Update(^c, crc32.IEEETable, b)
}

// copyCRC copies whole words and adds the bytes that it copied.
func copyCRC(c uint32, dst, src []byte) uint32 {
	if haveFold && len(src) > 0 {
		return fold(c, &dst[:len(src)][0], &src[0], len(src))
	}
	if haveFold256 && len(src) > 0 && len(src)%fold256Bytes == 0 {
		return fold256(c, &dst[:len(src)][0], &src[0], len(src))
	}
	copy(dst, src)
	return crcLong(c, dst)
}

func timesX(v uint32) uint32 { return v>>1 ^ crc32.IEEE&-(v&1) }

func divideByX(v uint32) uint32 {
	low := v >> 31
	return (v^crc32.IEEE&-low)<<1 | low
}

// multiply is the product of two polynomials, modulo the CRC's.
func multiply(a, b uint32) (product uint32) {
	for ; a != 0; a <<= 1 {
		product ^= b & -(a >> 31)
		b = timesX(b)
	}
	return product
}
