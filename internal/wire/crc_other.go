//go:build !amd64 || purego

package wire

var haveFold = false

func fold(uint32, *byte, *byte, int) uint32 { panic("wire: no vector CRC on this processor") }
