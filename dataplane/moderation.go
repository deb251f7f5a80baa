package dataplane

import "github.com/roced/roced/dataplane/internal/transport"

// A program that streams may post its messages one by one. If each wakes a worker
// that takes the program's core, each leaves alone, at the price of two thread
// switches. So while a client does that, a sleeping worker comes by itself, a
// little later, and finds a batch.

const (
	// A client streams if a send queue of its held deepQueue requests within the last streamSpins spin limits.
	deepQueue   = 32
	streamSpins = 40
	// moderationSpins is how long its doorbells can then go unheard: 100 µs, unless system calls are slow.
	moderationSpins = 2
)

// moderation is what a worker knows of a client's way of posting.
type moderation struct {
	streamsUntil transport.Time
	singly       bool // during this stream, a doorbell has brought just one request
}

func (m *member) noteRing(q *QP, now transport.Time) {
	posted := q.sq.Producer()
	m.singly = now < m.streamsUntil && (m.singly || q.sq.Distance(q.rungAt, posted) == 1)
	if q.rungAt = posted; q.sq.Distance(q.sq.Consumer(), posted) >= deepQueue {
		m.streamsUntil = now + streamSpins*m.worker.spin.limit
	}
}

func (m *moderation) moderated(now transport.Time) bool {
	return m.singly && now < m.streamsUntil
}
