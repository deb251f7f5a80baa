package wire

import (
	"fmt"
	"time"
)

// Syndrome is the first byte of the AETH: an ACK, an RNR NAK or a NAK.
type Syndrome uint8

// The syndromes that roced sends. Add a timer code to NAKRNR.
const (
	AckNoCredits       Syndrome = 0x1f // an ACK without end-to-end flow control
	NAKRNR             Syndrome = 0x20
	NAKSequence        Syndrome = 0x60
	NAKInvalidRequest  Syndrome = 0x61
	NAKRemoteAccess    Syndrome = 0x62
	NAKRemoteOperation Syndrome = 0x63
	syndromeKind       Syndrome = 0x60
	syndromeValue      Syndrome = 0x1f
)

// IsAck reports a positive acknowledgement.
func (s Syndrome) IsAck() bool { return s&syndromeKind == 0 }

// IsRNR reports that the receiver was not ready.
func (s Syndrome) IsRNR() bool { return s&syndromeKind == NAKRNR }

// RNRDelay is how long an RNR NAK asks the requester to wait.
func (s Syndrome) RNRDelay() time.Duration {
	const unit = 10 * time.Microsecond
	code := int(s & syndromeValue)
	switch {
	case code == 0:
		return unit << 16
	case code == 1:
		return unit
	case code%2 == 0:
		return unit << (code / 2)
	default:
		return 3 * unit << (code/2 - 1)
	}
}

func (s Syndrome) String() string {
	switch {
	case s.IsAck():
		return "ACK"
	case s.IsRNR():
		return "RNR NAK"
	case s == AckSelective:
		return "selective ACK"
	case s == NAKSequence:
		return "NAK PSN sequence error"
	case s == NAKInvalidRequest:
		return "NAK invalid request"
	case s == NAKRemoteAccess:
		return "NAK remote access error"
	case s == NAKRemoteOperation:
		return "NAK remote operational error"
	}
	return fmt.Sprintf("reserved syndrome %#x", uint8(s))
}
