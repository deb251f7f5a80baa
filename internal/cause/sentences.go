package cause

import "fmt"

var sentences = map[Kind]func(c *Cause) string{
	KeyUnknown: func(c *Cause) string { return c.Access() + ": no such key" },
	KeyOtherPD: func(c *Cause) string { return c.Access() + ": the key belongs to another protection domain or QP" },
	KeyNoRight: func(c *Cause) string {
		return fmt.Sprintf("%s: the key does not allow this access, as it lacks %s", c.Access(), c.Names)
	},
	KeyRange: func(c *Cause) string {
		return fmt.Sprintf("%s: the range is outside the key's memory, %v", c.Access(), c.Allowed)
	},
	StaleMemory: func(c *Cause) string { return c.Access() + ": the memory was given back after it was registered" },
	WindowUnbound: func(c *Cause) string {
		return c.Access() + ": the key's memory window is not bound; it never was, or has been invalidated"
	},
	WindowStale: func(c *Cause) string {
		return fmt.Sprintf("%s: the key is stale, since its memory window is now bound with R_Key %#x", c.Access(), c.Got)
	},

	Unreachable: func(*Cause) string { return "the memory is unmapped or read-only, or its process is gone" },
	QPNoRight:   func(c *Cause) string { return fmt.Sprintf("%s needs the QP access flag %s", c.Op, c.Names) },
	Misaligned:  func(c *Cause) string { return fmt.Sprintf("%s at %#x is not aligned to 8 bytes", c.Op, c.Range.Start) },
	ReadDepth: func(c *Cause) string {
		return fmt.Sprintf("the peer has more READs and atomics outstanding (%d) than max_dest_rd_atomic (%d)", c.Got, c.Limit)
	},
	ReceiveTooShort: func(c *Cause) string {
		return fmt.Sprintf("a SEND that needs at least %d bytes is longer than the %d bytes of its receive", c.Got, c.Limit)
	},
	MessageTooLong: func(c *Cause) string { return fmt.Sprintf("%d bytes are past the %s of %d", c.Got, c.Names, c.Limit) },
	NoReceive:      func(*Cause) string { return "a message came while no receive was posted" },
	CQOverflow: func(c *Cause) string {
		return fmt.Sprintf("a completion was lost because its CQ was full, with %d entries", c.Limit)
	},
	WrongQKey: func(c *Cause) string {
		return fmt.Sprintf("a datagram from QP %d at %v has Q_Key %#x, and this QP has %#x", c.PeerQP, c.Peer, c.Got, c.Limit)
	},
	WrongGID: func(c *Cause) string {
		return fmt.Sprintf("packets come from %v to %v, which are not this QP's addresses", c.Peer, c.Local)
	},
	WrongService: func(c *Cause) string { return fmt.Sprintf("a packet, %s, is for another type of QP", c.Op) },
	NotReady: func(c *Cause) string {
		return fmt.Sprintf("packets come while the QP is in %s, not yet in RTR", c.From)
	},
	PSNMismatch: func(c *Cause) string {
		return fmt.Sprintf("the PSNs do not match: the requester sends PSN %d, and the responder expects %d", c.Got, c.Limit)
	},
	MTUMismatch: func(c *Cause) string {
		return fmt.Sprintf("path MTU mismatch: this QP has %d and its peer sent %d, so set the same MTU at both ends", c.Limit, c.Got)
	},
	OutOfOrder:    func(c *Cause) string { return c.Op + " is out of order in its message" },
	PeerRefused:   func(c *Cause) string { return fmt.Sprintf("the peer answered a %s with %s", c.Op, c.Names) },
	PeerNoReceive: func(c *Cause) string { return fmt.Sprintf("QP %d at %v had no receive posted", c.PeerQP, c.Peer) },
	NoAnswer: func(c *Cause) string {
		return fmt.Sprintf("QP %d at %v did not acknowledge PSN %d", c.PeerQP, c.Peer, c.Got)
	},

	BadTransition: func(c *Cause) string { return fmt.Sprintf("a QP cannot go from %s to %s", c.From, c.To) },
	AttributeMissing: func(c *Cause) string {
		return fmt.Sprintf("%s QP from %s to %s needs the attributes %s", c.Op, c.From, c.To, c.Names)
	},
	AttributeForbidden: func(c *Cause) string {
		return fmt.Sprintf("%s QP from %s to %s does not take the attributes %s", c.Op, c.From, c.To, c.Names)
	},
	AttributeValue: func(c *Cause) string {
		return fmt.Sprintf("QP attribute %s is %d, outside %d to %d", c.Names, c.Got, c.Allowed.Start, c.Allowed.Start+c.Allowed.Length-1)
	},
	UnknownHandle: func(c *Cause) string {
		return fmt.Sprintf("no %s has handle %d; it was destroyed, or belongs to another context", c.Op, c.Got)
	},
	InUse: func(c *Cause) string {
		return fmt.Sprintf("the %s is still in use by %s (%d); release those first", c.Op, c.Names, c.Got)
	},
	BadSize: func(c *Cause) string {
		return fmt.Sprintf("%s is %d, outside %d to %d", c.Names, int64(c.Got), c.Allowed.Start, c.Allowed.Start+c.Allowed.Length-1)
	},
	NotMapped: func(c *Cause) string {
		return fmt.Sprintf("the %v are not all mapped and %s, or are not backed by memory", c.Range, c.Names)
	},
	Injected: func(c *Cause) string { return "an injected fault fails this call: " + c.Errno.Error() },
}

var rejections = map[int]string{
	3:  "the peer has too many connections being set up",
	4:  "the peer gave up waiting",
	6:  "the peer has forgotten the connection",
	8:  "nothing listens on that port",
	9:  "the peer serves another QP type",
	10: "a QP is still part of an older connection",
	12: "the peer does not have that address",
	26: "the peer cannot carry the path MTU",
	28: "the peer's program rejected it",
}

// Rejection puts the connection manager's reason for refusing a connection into words.
func Rejection(reason int) string {
	if text, ok := rejections[reason]; ok {
		return fmt.Sprintf("connection refused: %s (reason %d)", text, reason)
	}
	return fmt.Sprintf("connection refused (reason %d)", reason)
}
