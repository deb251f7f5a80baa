package cause

// Outcome is what came of an incident.
type Outcome string

// The outcomes.
const (
	Failed    Outcome = "failed"    // a request, or the QP
	Dropped   Outcome = "dropped"   // a packet, with no word to its sender
	Stalled   Outcome = "stalled"   // it has gone on for a while, and may yet end well
	Tolerated Outcome = "tolerated" // by roced, though not by every device
)

// Queue is one of a QP's two.
type Queue string

// The queues.
const (
	SendQueue    Queue = "send"
	ReceiveQueue Queue = "receive"
)

// Incident is something that went wrong on a QP.
type Incident struct {
	QP      uint32  `json:"qp"`
	Outcome Outcome `json:"outcome"`
	Cause   Cause   `json:"cause"`

	// The work request that it struck, if Queue is set. A CQ that overflowed sets only Queue.
	Queue  Queue  `json:"queue,omitzero"`
	ID     uint64 `json:"id,omitzero"`
	Slot   uint32 `json:"slot,omitzero"`   // in the ring, before masking
	Status uint32 `json:"status,omitzero"` // of its completion
}

// Watcher follows the QPs of a client that is being checked. Workers call it, so it never blocks.
type Watcher interface {
	Note(Incident)
	// Lost reports whether the client has given back part of a range, which lies in the region that has this key.
	Lost(key uint32, addresses Range) bool
}

// A watch is a stream socket that carries JSON values: Reports from the daemon, and Requests to it.
type (
	// Report is an incident that has happened Count times, or else the answer to a Request.
	Report struct {
		Incident *Incident `json:"incident,omitzero"`
		Count    int       `json:"count,omitzero"`
	}

	// Request is answered after all earlier incidents. If it has a Key, it also sets the addresses
	// of that region that the client has given back.
	Request struct {
		Key  uint32 `json:"key,omitzero"`
		Lost Range  `json:"lost,omitzero"`
	}
)
