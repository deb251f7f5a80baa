package check

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/roced/roced/cmd/rocectl/internal/why"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// incident is one that a daemon has reported.
type incident struct {
	cause.Incident
	count  int
	device *device
}

// explanation is why something happened, for the findings at both ends.
type explanation struct {
	kind   cause.Kind
	text   string
	cause  cause.Cause
	places []place // with no stacks yet
	// peerLeft says that the peer may have closed the connection.
	peerLeft bool
}

func (e *explanation) at(s *site, what string) *explanation {
	e.places = append(e.places, place{What: what, site: s})
	return e
}

func (e *explanation) because(kind cause.Kind, format string, args ...any) *explanation {
	e.kind, e.text = kind, fmt.Sprintf(format, args...)
	return e
}

func (c *Checker) explainIncidents() {
	for len(c.incidents) > 0 {
		next := c.incidents[0]
		c.incidents = c.incidents[1:]
		c.catchUpWith(next.device.user) // the program has told of its objects before it used them
		if q := next.device.qps[next.QP]; q != nil {
			c.explain(q, next)
		}
	}
}

// find returns the work request that an incident struck. The ring's slots come round, and IDs may repeat, so it goes by both.
func (q *qp) find(in cause.Incident) (r request, ok bool) {
	depth := q.caps.MaxSendWR
	if in.Queue == cause.ReceiveQueue {
		depth = q.caps.MaxRecvWR
	}
	requests := q.device.user.requests(q.tracks[in.Queue])
	i := slices.IndexFunc(requests, func(r request) bool { return r.id == in.ID && r.slot&uint32(depth) == in.Slot&uint32(depth) })
	if i < 0 {
		return r, false
	}
	return requests[i], true
}

func (c *Checker) explain(q *qp, in incident) {
	subject, posted, probe := q.String(), (*site)(nil), false
	if in.Queue != "" && in.Cause.Kind != cause.CQOverflow {
		r, found := q.find(in.Incident)
		name := "request"
		if in.Queue == cause.ReceiveQueue {
			name = "receive"
		} else if found {
			name = cmp.Or(operationNames[r.opcode], name)
		}
		subject, posted = fmt.Sprintf("the %s with wr_id %d on %v", name, in.ID, q), r.site
		probe = r.empty && r.opcode == rdma.WRWrite
	}
	e := c.reason(q, in.Incident)
	if why.MayBeInjected(e.kind) {
		if faults := c.troubleOn(q, e.kind).Blame(context.Background()); faults != "" {
			e.because(cause.Injected, "%s", why.Blamed(e.text, faults))
		}
	}
	if in.Outcome == cause.Failed && q.failure == nil {
		shared := *e
		if in.Queue == cause.ReceiveQueue {
			shared.places = append([]place{{What: "the receive was posted", site: posted}}, e.places...)
		}
		q.failure = &shared
	}
	q.wasNotReady = q.wasNotReady || in.Cause.Kind == cause.NotReady
	q.usedStale = q.usedStale || e.kind == cause.StaleMemory
	if in.Cause.Kind == cause.Unreachable && q.usedStale {
		q.failure = cmp.Or(q.stale, q.failure)
		return // that has been explained
	}
	if e.kind == cause.StaleMemory {
		q.stale = e
	}

	f := newFinding(severityOf(in.Incident), e.kind, "%s %s: %s", subject, outcomeOf(in.Incident), e.text).at(posted, "posted")
	// UCX flushes and keeps alive with empty WRITEs, and expects those to fail as a job ends.
	if probe && e.peerLeft || e.kind == cause.Injected {
		f.Severity = severityWarning
	}
	f.Count, f.Cause, f.topic = in.count, &e.cause, string(in.Queue)
	if in.Queue == cause.SendQueue && posted == nil && in.Cause.Kind != cause.CQOverflow {
		f.at(q.made, "the QP was made")
	}
	for _, p := range e.places {
		f.at(p.site, p.What)
	}
	if len(f.Places) == 0 {
		f.at(q.made, "the QP was made")
	}
	c.report.add(q.device.user, f)
}

func outcomeOf(in cause.Incident) string {
	switch {
	case in.Outcome == cause.Stalled && in.Queue != "":
		return "is stalled"
	case in.Outcome == cause.Stalled:
		return "keeps turning packets away"
	case in.Outcome == cause.Dropped && in.Queue != "":
		return "could not take a message, which was dropped"
	case in.Outcome == cause.Dropped:
		return "dropped a message"
	case in.Outcome == cause.Tolerated && in.Queue != "":
		return "took a message that fitted, and fails on a device that checks all of it"
	case in.Outcome == cause.Tolerated:
		return "served a request that goes wrong on a NIC"
	case in.Status != 0:
		return "failed with " + statusName(in.Status)
	}
	return "went to the error state"
}

// severityOf only warns of what may end well, and of what unreliable services are allowed to lose.
func severityOf(in cause.Incident) string {
	c := in.Cause
	// The responder takes such packets for repeats, and acknowledges them unseen.
	behind := c.Kind == cause.PSNMismatch && wire.PSN(c.Got).Sub(wire.PSN(c.Limit)) < 0
	if in.Outcome == cause.Stalled && !behind || c.Kind == cause.NoReceive || c.Kind == cause.NotReady {
		return severityWarning
	}
	return severityError
}

// reason adds what the checker knows to a daemon's cause.
func (c *Checker) reason(q *qp, in cause.Incident) *explanation {
	given := in.Cause
	e := &explanation{kind: kindOf(&given), text: given.Error(), cause: given}
	switch given.Kind {
	case cause.KeyUnknown, cause.KeyOtherPD, cause.KeyNoRight, cause.KeyRange, cause.WindowUnbound, cause.WindowStale:
		return q.keyReason(e)
	case cause.StaleMemory:
		if r := q.device.regions[uint32(given.Got)]; r != nil && r.lost.Length > 0 {
			e.because(e.kind, "%s, %s", given.Access(), r.loss()).at(r.lostAt, r.lostHow).at(r.made, "registered")
		}
	case cause.CQOverflow:
		if cq := map[cause.Queue]*object{cause.SendQueue: q.sendCQ, cause.ReceiveQueue: q.recvCQ}[in.Queue]; cq != nil {
			e.at(cq.made, "the CQ was made")
		}
	case cause.WrongQKey:
		c.addSender(e).at(q.made, "the receiving QP was made")
	case cause.WrongGID:
		e.text += fmt.Sprintf("; it is connected from %v to %v", q.source(), q.attr.Address.Dst)
		e.at(q.connected, "the QP was connected")
	case cause.ReadDepth, cause.MTUMismatch:
		e.at(q.connected, "the QP was connected")
	case cause.PeerRefused:
		return c.refusalReason(q, e)
	case cause.PeerNoReceive:
		if p := c.peerOf(q); p.model != nil {
			e.at(p.model.made, "that QP was made")
		}
	case cause.NoAnswer, cause.PSNMismatch:
		if in.Queue == cause.SendQueue {
			return c.silenceReason(q, e)
		}
		e.at(q.connected, "rq_psn was set")
	}
	return e
}

func (q *qp) keyReason(e *explanation) *explanation {
	r := q.device.regions[e.cause.Key]
	switch window := q.device.windows[e.cause.Key>>keyTagBits]; {
	case r == nil && window != nil && window.destroyed:
		e.because(windowDeallocated, "%s: the key's memory window was deallocated", e.cause.Access())
		return e.at(window.ended, "deallocated").at(window.made, "the window was allocated")
	case r == nil && window != nil:
		return e.at(window.made, "the window was allocated")
	case r != nil && r.destroyed:
		e.because(keyDeregistered, "%s: the key's region, %v, was deregistered", e.cause.Access(), r.addresses).at(r.ended, "deregistered")
	case r == nil && e.kind == cause.KeyUnknown && !e.cause.Remote:
		// The key is not a secret from its own process.
		for _, o := range q.device.living() {
			if o.region != nil && o.region.addresses.Overlaps(e.cause.Range) {
				e.text += fmt.Sprintf("; the region at that address has L_Key %#x", o.region.key)
				return e.at(o.made, "that region was registered")
			}
		}
	}
	if r != nil {
		e.at(r.made, "the region was registered")
	}
	if e.kind == cause.KeyOtherPD {
		e.at(q.made, "the QP was made")
	}
	return e
}
