package wire

// PSN is a 24-bit packet sequence number. It wraps, so compare with Sub.
type PSN uint32

// Mask24 covers a PSN, a QPN or an MSN.
const Mask24 = 1<<24 - 1

// Add returns the PSN n packets later, or earlier if n is negative.
func (p PSN) Add(n int) PSN { return (p + PSN(n)) & Mask24 }

// Sub returns how many packets p is ahead of q: negative if it is behind,
// by at most half the number space either way.
func (p PSN) Sub(q PSN) int { return int(int32(p-q) << 8 >> 8) }
