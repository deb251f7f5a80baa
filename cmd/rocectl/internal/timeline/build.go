package timeline

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/trace"
)

// builder joins what the nodes have recorded into a file.
type builder struct {
	*Recording
	File
	requests trace.Sample[*trace.Request] // whose Process is now a track, as is that of the events
	events   trace.Sample[*trace.Event]
	lanes    map[laneGroup][]lane
	lastLane int
}

// laneGroup is the rows that one kind of slice of a track is spread over, since slices in a row must not overlap.
type laneGroup struct {
	track int
	name  string
}

type lane struct {
	number int
	end    trace.Time
}

func (r *Recording) build() *File {
	b := &builder{Recording: r, lanes: map[laneGroup][]lane{}}
	b.Summary = Summary{Format: formatName, Version: Version, Programs: []Program{}, LeftOut: []string{}}
	shift, end := 0, r.beganAt
	for _, n := range r.nodes {
		if n.err != nil {
			n.data = new(trace.Data)
			b.leaveOut("all of %s: %v", n.Host, n.err)
		}
		shift, end = max(shift, n.data.PayloadShift), max(end, n.data.Ended)
	}
	b.Summary.Duration, b.Summary.Interval = b.at(end), micros(1<<shift)
	for i, n := range r.nodes {
		b.addHost(i+1, n, shift, end)
		b.addPrograms(n)
	}
	b.addRequests()
	b.addEvents()
	return &b.File
}

func (b *builder) leaveOut(format string, args ...any) {
	b.Summary.LeftOut = append(b.Summary.LeftOut, fmt.Sprintf(format, args...))
}

func (b *builder) at(t trace.Time) Micros { return micros(max(t-b.beganAt, 0)) }

func (b *builder) nameOf(address netip.Addr) string {
	if !address.IsValid() {
		return "others"
	}
	return cmp.Or(b.hostAt[address], address.String())
}

func (b *builder) nameTrack(track int, name string) {
	b.Events = append(b.Events, Event{Phase: "M", Name: "process_name", Track: track, Args: Args{Name: name}})
}

// slice adds one to the first row of its group that is free, and returns it. Each group's slices must come in the order of their beginnings.
func (b *builder) slice(group laneGroup, category, name string, begin, end trace.Time, args Args) Event {
	end = max(end, begin+1)
	lanes := b.lanes[group]
	i := slices.IndexFunc(lanes, func(l lane) bool { return l.end < begin })
	if i < 0 {
		b.lastLane++
		i, lanes = len(lanes), append(lanes, lane{number: len(b.nodes) + maxTracks + b.lastLane})
		b.Events = append(b.Events, Event{Phase: "M", Name: "thread_name", Track: group.track, Lane: lanes[i].number, Args: Args{Name: group.name}})
	}
	lanes[i].end, b.lanes[group] = end+1, lanes
	e := Event{Phase: "X", Category: category, Name: name, Track: group.track, Lane: lanes[i].number, At: b.at(begin), Duration: micros(end - begin), Args: args}
	b.Events = append(b.Events, e)
	return e
}

// maxTracks keeps the numbers of rows apart from those of tracks, as those of threads are from other processes'.
const maxTracks = 10_000

func (b *builder) addHost(track int, n *node, shift int, end trace.Time) {
	b.nameTrack(track, n.Host)
	host := Host{Name: n.Host, Payload: []uint64{}}
	for n.data.Payload != nil && n.data.PayloadShift < shift {
		n.data.Widen()
	}
	for i := b.beganAt >> shift; i <= end>>shift && n.err == nil; i++ {
		bytes := n.data.Payload[int64(i)]
		if last := len(host.Payload) - 1; last < 0 || host.Payload[last] != bytes {
			b.Events = append(b.Events, Event{Phase: "C", Name: "payload", Track: track, At: b.at(i << shift), Args: Args{Gbps: new(float64(8*bytes) / float64(uint64(1)<<shift))}})
		}
		host.Payload = append(host.Payload, bytes)
	}
	for _, f := range n.faults {
		from, to := b.beganAt+max(f.Began.Sub(b.began), 0), end
		if !f.Ended.IsZero() {
			to = b.beganAt + f.Ended.Sub(b.began)
		}
		if to >= b.beganAt {
			b.slice(laneGroup{track, "faults"}, "fault", f.Fault, from, to, Args{Amount: f.Hits})
			host.Faults = append(host.Faults, Fault{f.Fault, f.Hits})
		}
	}
	b.Summary.Hosts = append(b.Summary.Hosts, host)
}

func (b *builder) addPrograms(n *node) {
	firstTrack := len(b.nodes) + 1 + len(b.Summary.Programs)
	programs := make([]Program, len(n.data.Processes))
	for i, p := range n.data.Processes {
		programs[i] = Program{Track: firstTrack + i, Host: n.Host, PID: p.PID, Name: p.Program, Active: micros(p.Last - p.First), Totals: []Total{}, Events: []EventTotal{}}
		b.nameTrack(firstTrack+i, programs[i].String())
	}
	for c, t := range n.data.Totals {
		p := &programs[c.Process]
		p.Totals = append(p.Totals, Total{c.Op, b.nameOf(c.Peer), c.Arrived, uint8(c.SizeBits), t.Count, t.Failed, t.Bytes, t.Signalled})
	}
	for c, t := range n.data.EventTotals {
		p := &programs[c.Process]
		p.Events = append(p.Events, EventTotal{c.Name, t.Count, t.Amount, micros(t.Time)})
	}
	for _, p := range programs {
		slices.SortFunc(p.Totals, func(a, b Total) int {
			return cmp.Or(cmp.Compare(a.Op, b.Op), cmp.Compare(a.Peer, b.Peer), cmp.Compare(a.SizeBits, b.SizeBits))
		})
		slices.SortFunc(p.Events, func(a, b EventTotal) int { return cmp.Compare(a.Name, b.Name) })
	}
	b.Summary.Programs = append(b.Summary.Programs, programs...)
	for _, r := range n.data.Requests.Kept {
		r.Process += firstTrack
	}
	for _, e := range n.data.Events.Kept {
		e.Process += firstTrack
	}
	b.requests.Kept, b.events.Kept = append(b.requests.Kept, n.data.Requests.Kept...), append(b.events.Kept, n.data.Events.Kept...)
	b.requests.Thin(n.data.Requests.Level, trace.MaxRequests)
	b.events.Thin(n.data.Events.Level, trace.MaxEvents)
}

// message is how both ends know one.
type message struct{ fromQP, toQP, psn uint32 }

// addRequests draws each request with its three parts, and an arrow to its arrival.
func (b *builder) addRequests() {
	b.Summary.OneIn = 1 << b.requests.Level
	if b.requests.Level > 0 {
		b.leaveOut("the times of all but one in %d of the requests, to stay within %d MiB; the totals count them all", b.Summary.OneIn, MaxBytes>>20)
	}
	for _, r := range b.requests.Kept {
		r.Sent = cmp.Or(r.Sent, r.Completed)
		if r.Posted < b.beganAt || r.Posted > r.Sent { // the client has not said
			r.Posted = r.Sent
		}
	}
	slices.SortStableFunc(b.requests.Kept, func(x, y *trace.Request) int { return cmp.Compare(x.Posted, y.Posted) })
	departures := map[message]Event{}
	for _, r := range b.requests.Kept {
		completed := r.Completed
		end := max(completed, r.Polled)
		args := Args{
			QP: r.QP, Bytes: r.Bytes, Peer: b.nameOf(r.Peer), Queued: micros(r.Sent - r.Posted), OnWire: micros(completed - r.Sent),
			Alone: r.Polled != 0 && r.NextPosted >= r.Polled, LackedCore: r.LackedCore,
		}
		if r.Signalled || !r.Arrived {
			args.ID = strconv.FormatUint(r.ID, 10)
		}
		switch {
		case r.Unfinished:
			args.Status = "unfinished"
		case r.Status != uint64(rdma.WCSuccess):
			args.Status = rdma.WCStatus(r.Status).String()
		}
		if r.Polled != 0 {
			args.Unpolled = micros(max(end-completed, 1))
		}
		if r.Arrived {
			e := b.slice(laneGroup{r.Process, fmt.Sprintf("QP %d receives", r.QP)}, Arrivals, r.Op+" arrives", r.Posted, end, args)
			if from, seen := departures[message{r.PeerQP, r.QP, r.PSN}]; seen {
				b.arrow(from, e)
			}
			continue
		}
		e := b.slice(laneGroup{r.Process, fmt.Sprintf("QP %d sends", r.QP)}, Requests, r.Op, r.Posted, end, args)
		departures[message{r.QP, r.PeerQP, r.PSN}] = e
		bounds := []trace.Time{r.Posted, r.Sent, completed, end}
		for i, name := range []string{"queued", "on the wire", "unpolled"} {
			if bounds[i+1] > bounds[i] {
				b.Events = append(b.Events, Event{Phase: "X", Name: name, Track: e.Track, Lane: e.Lane, At: b.at(bounds[i]), Duration: micros(bounds[i+1] - bounds[i])})
			}
		}
	}
}

func (b *builder) arrow(from, to Event) {
	const name = "message"
	id := len(b.Events)
	b.Events = append(b.Events,
		Event{Phase: "s", Category: name, Name: name, Flow: id, Track: from.Track, Lane: from.Lane, At: min(from.At+from.Args.Queued, to.At)},
		Event{Phase: "f", Category: name, Name: name, Flow: id, Track: to.Track, Lane: to.Lane, At: to.At, Binding: "e"})
}

func (b *builder) addEvents() {
	if b.events.Level > 0 {
		b.leaveOut("all but the first few, and one in %d, of each program's verbs, connections, retransmissions and RNR waits", uint64(1)<<b.events.Level)
	}
	slices.SortStableFunc(b.events.Kept, func(x, y *trace.Event) int { return cmp.Compare(x.Begin, y.Begin) })
	for _, e := range b.events.Kept {
		category := "verb"
		switch {
		case e.Name == trace.Retransmission || e.Name == trace.RNRWait:
			category = "trouble"
		case e.Begin == e.End:
			category = "connection"
		}
		b.slice(laneGroup{e.Process, category + "s"}, category, e.Name, e.Begin, e.End, Args{QP: e.QP, Detail: e.Detail, Amount: e.Amount})
	}
}
