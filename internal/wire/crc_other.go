//go:build !amd64 || purego

package wire

var haveFold, haveFold256 = false, false

func fold(uint32, *byte, *byte, int) uint32 { panic("wire: no vector CRC on this processor") }

func fold256(c uint32, dst, src *byte, n int) uint32 { return fold(c, dst, src, n) }
