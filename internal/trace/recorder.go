package trace

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"maps"
	"math/bits"
	"net/netip"
	"slices"
	"sync"
)

const (
	// MaxRequests is how many requests and arrivals a trace keeps in detail.
	MaxRequests = 1 << 15
	// MaxEvents is the same for the other events.
	MaxEvents = 1 << 14
	// MaxIntervals is the most that Data.Payload spans.
	MaxIntervals = 256

	maxProcesses, maxClasses = 1 << 10, 1 << 15
	maxRecorders             = 16
	firstPayloadShift        = 14 // 16 µs
	// The first so many events of a class, and failures, are always kept.
	firstFew = 32
)

// Set is the recorders of a node. Its zero value has none, and a nil one never has.
type Set struct {
	mu        sync.Mutex
	recorders map[uint64]*Recorder // by token
}

// Recorder gathers one trace. Its methods and its tracks' are called between Begin and Unlock, unless they say otherwise.
type Recorder struct {
	sync.Mutex
	Token uint64 // which a client gives in order to be traced

	everyone, finished bool
	share              int
	data               Data
	byPID              map[int]*Track
	failures           int
	open               map[*func()]struct{}
}

// Start begins to record the clients that come from now on: all, or those that give the token.
// A node that is one of many in a trace keeps only its share.
func (s *Set) Start(everyone bool, nodes int) (*Recorder, error) {
	var token [8]byte
	_, _ = rand.Read(token[:]) // never fails
	r := &Recorder{
		Token: binary.NativeEndian.Uint64(token[:]) | 1, everyone: everyone, share: max(nodes/4, 1),
		byPID: map[int]*Track{}, open: map[*func()]struct{}{},
		data: Data{Began: Now(), Totals: map[Class]*Total{}, EventTotals: map[EventClass]*EventTotal{}, Payload: map[int64]uint64{}, PayloadShift: firstPayloadShift},
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.recorders) == maxRecorders {
		return nil, errors.New("the node records as many traces as it can; wait for one to end")
	}
	if s.recorders == nil {
		s.recorders = map[uint64]*Recorder{}
	}
	s.recorders[r.Token] = r
	return r, nil
}

// Finish ends a recorder, and returns its data.
func (s *Set) Finish(r *Recorder) *Data {
	s.mu.Lock()
	delete(s.recorders, r.Token)
	s.mu.Unlock()
	r.Lock()
	open := slices.Collect(maps.Keys(r.open))
	r.Unlock()
	for _, flush := range open {
		(*flush)()
	}
	r.Lock()
	r.finished, r.data.Ended = true, Now()
	data := r.data
	r.data = Data{}
	r.Unlock()
	return &data
}

// Track is a process's place in a recorder.
type Track struct {
	*Recorder
	index int
}

// Join returns the track of a client, or nil if it is not traced.
func (s *Set) Join(token uint64, pid int, program string) *Track {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	r := s.recorders[token]
	for _, other := range s.recorders {
		if r == nil && other.everyone {
			r = other
		}
	}
	s.mu.Unlock()
	if r == nil || !r.Begin() {
		return nil
	}
	defer r.Unlock()
	if len(r.data.Processes) >= maxProcesses/r.share {
		pid, program = 0, "other programs"
	}
	if t := r.byPID[pid]; t == nil || r.data.Processes[t.index].Program != program {
		r.byPID[pid] = &Track{r, len(r.data.Processes)}
		r.data.Processes = append(r.data.Processes, Process{pid, program, Now(), Now()})
	}
	return r.byPID[pid]
}

// Begin takes the lock, unless the recorder has finished.
func (r *Recorder) Begin() bool {
	r.Lock()
	if r.finished {
		r.Unlock()
		return false
	}
	return true
}

// OnFinish has flush called just before the recorder finishes, unless cancel is called first. The lock must not be held.
func (r *Recorder) OnFinish(flush func()) (cancel func()) {
	r.Lock()
	defer r.Unlock()
	r.open[&flush] = struct{}{}
	return func() {
		r.Lock()
		defer r.Unlock()
		delete(r.open, &flush)
	}
}

// Total returns the counters of a class. When there are too many classes, new ones lose their peer.
func (t *Track) Total(c Class) *Total {
	c.Process = t.index
	totals := t.data.Totals
	if totals[c] == nil && len(totals) >= maxClasses/t.share {
		c.Peer = netip.Addr{}
	}
	if totals[c] == nil {
		totals[c] = new(Total)
	}
	return totals[c]
}

// Wants reports whether a request of that rank would be kept.
func (r *Recorder) Wants(rank Rank) bool { return rank >= r.data.Requests.Level }

// RankOfFailure is for a request that has failed or is unfinished.
func (r *Recorder) RankOfFailure(rank Rank) Rank {
	r.failures++
	if r.failures <= firstFew {
		return Always
	}
	return rank
}

// Add keeps a request, whose times may still be filled in under the lock.
func (t *Track) Add(r *Request) {
	r.Process = t.index
	t.data.Requests.add(r, MaxRequests/t.share)
}

// Active says that the process has had requests complete, with so many bytes, or messages arrive.
func (t *Track) Active(now Time, bytes uint64) {
	d := &t.data
	d.Processes[t.index].Last = now
	for int64(now)>>d.PayloadShift-int64(d.Began)>>d.PayloadShift >= MaxIntervals {
		d.Widen()
	}
	if bytes > 0 {
		d.Payload[int64(now)>>d.PayloadShift] += bytes
	}
}

// Widen doubles the intervals of the payload.
func (d *Data) Widen() {
	wider := map[int64]uint64{}
	for interval, bytes := range d.Payload {
		wider[interval>>1] += bytes
	}
	d.Payload, d.PayloadShift = wider, d.PayloadShift+1
}

// Note counts an event, and may keep it. It takes the lock itself, and does nothing on a nil track.
func (t *Track) Note(e Event) {
	if t == nil || !t.Begin() {
		return
	}
	defer t.Unlock()
	class := EventClass{t.index, e.Name}
	if t.data.EventTotals[class] == nil {
		t.data.EventTotals[class] = new(EventTotal)
	}
	total, p := t.data.EventTotals[class], &t.data.Processes[t.index]
	total.Count, total.Amount, total.Time = total.Count+1, total.Amount+e.Amount, total.Time+e.End-e.Begin
	p.First, p.Last = min(p.First, e.Begin), max(p.Last, e.End)
	e.Process, e.Rank = t.index, Rank(bits.TrailingZeros64(total.Count))
	if total.Count <= firstFew {
		e.Rank = Always - Rank(total.Count-1)/2 // should even those be too many, the later ones go first
	}
	t.data.Events.add(&e, MaxEvents/t.share)
}
