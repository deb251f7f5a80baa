package cause

import "fmt"

func (c *Cause) Error() string {
	if c.Text != "" {
		return c.Text
	}
	switch c.Kind {
	case KeyUnknown:
		return c.Access() + ": no such key"
	case KeyOtherPD:
		return c.Access() + ": the key belongs to another protection domain or QP"
	case KeyNoRight:
		return fmt.Sprintf("%s: the key does not allow this access, as it lacks %s", c.Access(), c.Names)
	case KeyRange:
		return fmt.Sprintf("%s: the range is outside the key's memory, %v", c.Access(), c.Allowed)
	case StaleMemory:
		return c.Access() + ": the memory was given back after it was registered"
	case WindowUnbound:
		return c.Access() + ": the key's memory window is not bound; it never was, or has been invalidated"
	case WindowStale:
		return fmt.Sprintf("%s: the key is stale, since its memory window is now bound with R_Key %#x", c.Access(), c.Got)
	case Unreachable:
		return "the memory is unmapped or read-only, or its process is gone"
	case QPNoRight:
		return fmt.Sprintf("%s needs the QP access flag %s", c.Op, c.Names)
	case Misaligned:
		return fmt.Sprintf("%s at %#x is not aligned to 8 bytes", c.Op, c.Range.Start)
	case ReadDepth:
		return fmt.Sprintf("the peer has more READs and atomics outstanding (%d) than max_dest_rd_atomic (%d)", c.Got, c.Limit)
	case ReceiveTooShort:
		return fmt.Sprintf("a SEND that needs at least %d bytes is longer than the %d bytes of its receive", c.Got, c.Limit)
	case MessageTooLong:
		return fmt.Sprintf("%d bytes are past the %s of %d", c.Got, c.Names, c.Limit)
	case NoReceive:
		return "a message came while no receive was posted"
	case CQOverflow:
		return fmt.Sprintf("a completion was lost because its CQ was full, with %d entries", c.Limit)
	case WrongQKey:
		return fmt.Sprintf("a datagram from QP %d at %v has Q_Key %#x, and this QP has %#x", c.PeerQP, c.Peer, c.Got, c.Limit)
	case WrongGID:
		return fmt.Sprintf("packets come from %v to %v, which are not this QP's addresses", c.Peer, c.Local)
	case WrongService:
		return fmt.Sprintf("a packet, %s, is for another type of QP", c.Op)
	case NotReady:
		return fmt.Sprintf("packets come while the QP is in %s, not yet in RTR", c.From)
	case PSNMismatch:
		return fmt.Sprintf("the PSNs do not match: the requester sends PSN %d, and the responder expects %d", c.Got, c.Limit)
	case MTUMismatch:
		return fmt.Sprintf("path MTU mismatch: this QP has %d and its peer sent %d, so set the same MTU at both ends", c.Limit, c.Got)
	case OutOfOrder:
		return c.Op + " is out of order in its message"
	case PeerRefused:
		return fmt.Sprintf("the peer answered a %s with %s", c.Op, c.Names)
	case PeerNoReceive:
		return fmt.Sprintf("QP %d at %v had no receive posted", c.PeerQP, c.Peer)
	case NoAnswer:
		return fmt.Sprintf("QP %d at %v did not acknowledge PSN %d", c.PeerQP, c.Peer, c.Got)
	case BadTransition:
		return fmt.Sprintf("a QP cannot go from %s to %s", c.From, c.To)
	case AttributeMissing:
		return fmt.Sprintf("%s QP from %s to %s needs the attributes %s", c.Op, c.From, c.To, c.Names)
	case AttributeForbidden:
		return fmt.Sprintf("%s QP from %s to %s does not take the attributes %s", c.Op, c.From, c.To, c.Names)
	case AttributeValue:
		return fmt.Sprintf("QP attribute %s is %d, outside %d to %d", c.Names, c.Got, c.Allowed.Start, c.Allowed.Start+c.Allowed.Length-1)
	case UnknownHandle:
		return fmt.Sprintf("no %s has handle %d; it was destroyed, or belongs to another context", c.Op, c.Got)
	case InUse:
		return fmt.Sprintf("the %s is still in use by %s (%d); release those first", c.Op, c.Names, c.Got)
	case BadSize:
		return fmt.Sprintf("%s is %d, outside %d to %d", c.Names, int64(c.Got), c.Allowed.Start, c.Allowed.Start+c.Allowed.Length-1)
	case NotMapped:
		return fmt.Sprintf("the %v are not all mapped and %s, or are not backed by memory", c.Range, c.Names)
	case Injected:
		return "an injected fault fails this call: " + c.Errno.Error()
	}
	return string(c.Kind) // of a later release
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
