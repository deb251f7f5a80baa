// Package cause says why a verb or a work request failed, in a form that a program can reason about.
// The daemon's log, the Go API's errors and rocectl run --check all speak from it.
package cause

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"
)

// Kind names a cause. Users see the names and suppress findings by them, so they never change.
type Kind string

// The kinds, each with the fields that it sets.
const (
	Other Kind = "other" // Text

	// A key was refused. All set Op, Key, Remote and Range.
	KeyUnknown  Kind = "key-unknown"
	KeyOtherPD  Kind = "key-other-pd"
	KeyNoRight  Kind = "key-no-right" // Names
	KeyRange    Kind = "key-range"    // Allowed
	StaleMemory Kind = "stale-memory" // Got, the key of the region

	WindowUnbound Kind = "window-unbound"
	WindowStale   Kind = "window-stale" // Got, its present key

	Unreachable     Kind = "unreachable-memory"
	QPNoRight       Kind = "qp-no-right"       // Op, Names
	Misaligned      Kind = "misaligned-atomic" // Op, Range
	ReadDepth       Kind = "read-depth"        // Got, Limit
	ReceiveTooShort Kind = "receive-too-short" // Got, Limit
	MessageTooLong  Kind = "message-too-long"  // Got, Limit, Names
	NoReceive       Kind = "no-receive"
	CQOverflow      Kind = "cq-overflow"  // Limit
	WrongQKey       Kind = "wrong-qkey"   // Got, Limit, Peer, PeerQP
	WrongGID        Kind = "wrong-gid"    // Peer, Local
	WrongService    Kind = "wrong-type"   // Op
	NotReady        Kind = "qp-not-ready" // From
	PSNMismatch     Kind = "psn-mismatch" // Got, Limit
	MTUMismatch     Kind = "mtu-mismatch" // Got, Limit
	OutOfOrder      Kind = "out-of-order" // Op
	PeerRefused     Kind = "peer-refused" // Op, Names
	PeerNoReceive   Kind = "rnr"          // Peer, PeerQP
	NoAnswer        Kind = "no-answer"    // Peer, PeerQP, Got

	// A verb was refused.
	BadTransition      Kind = "bad-transition"      // From, To
	AttributeMissing   Kind = "attribute-missing"   // Op, From, To, Names
	AttributeForbidden Kind = "attribute-forbidden" // Op, From, To, Names
	AttributeValue     Kind = "attribute-value"     // Names, Got, Allowed
	UnknownHandle      Kind = "unknown-handle"      // Op, Got
	InUse              Kind = "in-use"              // Op, Got, Names
	BadSize            Kind = "bad-size"            // Names, Got, Allowed
	NotMapped          Kind = "not-mapped"          // Range, Names
	Injected           Kind = "injected"

	// These set Text. BadWindow, of a bind or an invalidation, sets Key too.
	BadArgument  Kind = "bad-argument"
	BadAccess    Kind = "bad-access-flags"
	BadAddress   Kind = "bad-address"
	BadWindow    Kind = "bad-window"
	LimitReached Kind = "limit-reached"
	Unsupported  Kind = "unsupported"
	NotPermitted Kind = "not-permitted"
	BadOperation Kind = "bad-operation"
	BadLength    Kind = "bad-length"

	// What a look at the peer shows.
	NoSuchQP   Kind = "no-such-qp"
	WrongPeer  Kind = "wrong-peer"
	PeerFailed Kind = "peer-failed"
	CMRejected Kind = "cm-rejected"

	// The kinds of Wait.
	CQNotArmed    Kind = "cq-not-armed"
	CQNotPolled   Kind = "cq-not-polled"
	WorkDropped   Kind = "work-dropped"
	EventNotAcked Kind = "event-not-acked"
	NotAccepted   Kind = "cm-not-accepted"
	CMNoAnswer    Kind = "cm-no-answer"
	CMEventUnread Kind = "cm-event-unread"
)

// Range is Length bytes, or numbers, from Start on.
type Range struct {
	Start  uint64 `json:"start"`
	Length uint64 `json:"length"`
}

func (r Range) String() string { return fmt.Sprintf("%d bytes at %#x", r.Length, r.Start) }

// Overlaps reports whether the two have a byte in common.
func (r Range) Overlaps(other Range) bool {
	return r.Length > 0 && other.Length > 0 && (r.Start-other.Start < other.Length || other.Start-r.Start < r.Length)
}

// Cause is one reason, with the values involved. A pointer to it is an error that wraps Errno.
type Cause struct {
	Kind  Kind          `json:"kind"`
	Errno syscall.Errno `json:"errno,omitzero"`

	Op      string     `json:"op,omitzero"`    // an operation, an opcode, a QP's type or a kind of object
	Names   string     `json:"names,omitzero"` // of flags, attributes, a limit or a NAK
	Key     uint32     `json:"key,omitzero"`
	Remote  bool       `json:"remote,omitzero"` // Key is an R_Key
	Range   Range      `json:"range,omitzero"`
	Allowed Range      `json:"allowed,omitzero"`
	Got     uint64     `json:"got,omitzero"`
	Limit   uint64     `json:"limit,omitzero"` // or the value that was expected
	From    string     `json:"from,omitzero"`  // QP states
	To      string     `json:"to,omitzero"`
	Local   netip.Addr `json:"local,omitzero"`
	Peer    netip.Addr `json:"peer,omitzero"`
	PeerQP  uint32     `json:"peer_qp,omitzero"`
	Text    string     `json:"text,omitzero"`
}

// Of returns the cause that err wraps, or else one that holds its text.
func Of(err error) Cause {
	if c, ok := errors.AsType[*Cause](err); ok {
		return *c
	}
	errno, _ := errors.AsType[syscall.Errno](err)
	return Cause{Kind: Other, Errno: errno, Text: err.Error()}
}

func (c *Cause) Unwrap() error {
	if c.Errno == 0 {
		return nil
	}
	return c.Errno
}

// Access describes the access that a key was asked for.
func (c *Cause) Access() string {
	key := "L_Key"
	if c.Remote {
		key = "R_Key"
	}
	return fmt.Sprintf("%s of %v with %s %#x", c.Op, c.Range, key, c.Key)
}
