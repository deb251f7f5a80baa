// Package trace records on a node what programs' requests do and when, for rocectl's --trace.
//
// A recorder counts everything, and keeps the details of a sample that thins out as it fills.
// So its memory is bounded, and so is what a long run pays for details.
package trace

import (
	"math/bits"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// Time is a reading of CLOCK_MONOTONIC, which the clients read too. 0 stands for never, or unknown.
type Time = time.Duration

// origin ties Go's clock, which takes no system call, to CLOCK_MONOTONIC.
var origin = sync.OnceValues(func() (at time.Time, reading Time) {
	best := time.Hour
	for range 16 {
		var clock unix.Timespec
		before := time.Now()
		_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &clock) // cannot fail
		if took := time.Since(before); took < best {
			best, at, reading = took, before.Add(took/2), Time(clock.Nano())
		}
	}
	return at, reading
})

// Now reads the clock.
func Now() Time {
	at, reading := origin()
	return reading + time.Since(at)
}

// Request is a request of a send queue, or else a message that has arrived from a peer.
type Request struct {
	Process    int // an index of Data.Processes
	Op         string
	Peer       netip.Addr
	QP, PeerQP uint32
	PSN        uint32 // by which both ends know it: of its last packet, or of a READ's first
	Bytes      uint32
	ID, Status uint64
	Rank       Rank

	Arrived    bool
	Unfinished bool // when its QP or the trace ended, which is then Completed
	LackedCore bool // its program had to wait for one before it polled
	Signalled  bool // it has a completion; an arrival has one if it took a receive

	// An arrival is Sent when its last packet has come.
	Posted, Sent, Completed, Polled Time
	NextPosted                      Time // of the QP's next request
}

// Event is anything else: a verb, a step of a connection, a retransmission or an RNR wait.
type Event struct {
	Process      int
	Name, Detail string
	QP           uint32
	Begin, End   Time
	Amount       uint64 // bytes of a registration, packets of a retransmission, NAKs of an RNR wait
	Rank         Rank
}

// The names of the events that are not verbs or events of rdma_cm.
const (
	Retransmission = "retransmission"
	RNRWait        = "RNR wait"
)

// Class is what requests are counted by.
type Class struct {
	Process  int
	Op       string
	Peer     netip.Addr
	Arrived  bool
	SizeBits int // see SizeBits
}

// SizeBits returns the least n for which a size is at most 2^n.
func SizeBits(bytes uint32) int { return bits.Len32(max(bytes, 1) - 1) }

// Total counts the requests of a class. Bytes and Signalled are of those that succeeded.
type Total struct{ Count, Failed, Bytes, Signalled uint64 }

// EventClass is what events are counted by.
type EventClass struct {
	Process int
	Name    string
}

// EventTotal counts the events of a class.
type EventTotal struct {
	Count, Amount uint64
	Time          Time
}

// Process is a traced program.
type Process struct {
	PID         int
	Program     string
	First, Last Time // of anything that it did
}

// Data is what a recorder has gathered.
type Data struct {
	Began, Ended Time
	Processes    []Process
	Requests     Sample[*Request]
	Events       Sample[*Event]
	Totals       map[Class]*Total
	EventTotals  map[EventClass]*EventTotal
	// Payload has the bytes of the requests that completed in each interval, by its start >> PayloadShift.
	Payload      map[int64]uint64
	PayloadShift int
}

// Rank decides what a sample keeps: one thing in 2^n has a rank of n or more.
type Rank uint8

// Always is the rank of what is kept for as long as there is room.
const Always Rank = 40

// RankOf gives a message the same rank at both ends, and the same as its neighbours, so that runs of them are kept.
func RankOf(fromQP, psn uint32) Rank {
	const runBits, odd = 4, 0x9e3779b97f4a7c15
	hash := (uint64(fromQP)<<32 | uint64(psn>>runBits)) * odd
	return min(Rank(bits.LeadingZeros64((hash^hash>>32)*odd)), Always-1)
}

func (r *Request) rank() Rank { return r.Rank }
func (e *Event) rank() Rank   { return e.Rank }

// Sample holds the things that have at least its Level as their rank.
type Sample[T interface{ rank() Rank }] struct {
	Level Rank
	Kept  []T
}

// Thin raises the level to at least a given one, and further until at most room things are left.
func (s *Sample[T]) Thin(level Rank, room int) {
	for s.Level = max(s.Level, level); ; s.Level++ {
		s.Kept = slices.DeleteFunc(s.Kept, func(thing T) bool { return thing.rank() < s.Level })
		if len(s.Kept) <= room {
			return
		}
	}
}

func (s *Sample[T]) add(thing T, room int) {
	if thing.rank() >= s.Level {
		s.Kept = append(s.Kept, thing)
	}
	if len(s.Kept) > room {
		s.Thin(s.Level+1, room)
	}
}
