// Package why finds what makes no progress on some nodes, and the cause at either end.
// It is rocectl why, and the part of the checker that needs no more than the admin API.
package why

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/rdma"
)

// Report is the state of the nodes. Its JSON is promised to users.
type Report struct {
	Hosts  int      `json:"hosts"`
	QPs    int      `json:"qps"`
	Stalls []Stall  `json:"stalls"` // causes before their effects, and then the oldest first
	Faults []string `json:"faults"` // in force
	Errors []string `json:"errors"` // of the nodes that gave no answer
}

// End is a program, and one of its QPs if that is known.
type End struct {
	Host    string `json:"host"`
	Program string `json:"program,omitzero"`
	PID     int    `json:"pid,omitzero"`
	QP      uint32 `json:"qp,omitzero"`
}

func (e End) String() string { return fmt.Sprintf("%s (PID %d) on %s", e.Program, e.PID, e.Host) }

// Stall is something that makes no progress.
type Stall struct {
	End
	Kind    cause.Kind    `json:"kind"`
	Message string        `json:"message"`
	Seconds float64       `json:"seconds,omitzero"` // for which it has stood still, if that is known
	Request *cause.Oldest `json:"request,omitzero"`
	Peer    *End          `json:"peer,omitzero"`
	Fault   string        `json:"fault,omitzero"` // that is to blame
}

// view is one look at a node.
type view struct {
	*admin.Client
	err   error
	links []admin.Link
	qps   map[uint32]*admin.QP // those that roced serves
	waits []cause.Wait
}

// patience bounds the wait for a node, which may be stopped or frozen.
const patience = 3 * time.Second

func (v *view) look(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	links, linksErr := v.Links(ctx)
	waits, waitsErr := v.Waits(ctx)
	qps, err := v.QPs(ctx, admin.Filter{})
	v.links, v.waits, v.qps, v.err = links, waits, map[uint32]*admin.QP{}, cmp.Or(linksErr, waitsErr, err)
	for i, qp := range qps {
		if qp.Detail != nil {
			v.qps[qp.LQPN] = &qps[i]
		}
	}
}

type views []*view

func lookAt(ctx context.Context, nodes []*admin.Client) (all views) {
	var looking sync.WaitGroup
	for _, n := range nodes {
		v := &view{Client: n}
		all = append(all, v)
		looking.Go(func() { v.look(ctx) })
	}
	looking.Wait()
	return all
}

// Find looks at the nodes twice, and so takes half a second. It fails only if none answers.
func Find(ctx context.Context, nodes []*admin.Client) (*Report, error) {
	before := lookAt(ctx, nodes)
	if !slices.ContainsFunc(before, func(v *view) bool { return v.err == nil }) {
		return nil, before[0].err
	}
	time.Sleep(cause.Patience)
	now := lookAt(ctx, nodes)
	r := &Report{Hosts: len(nodes), Stalls: []Stall{}, Faults: []string{}, Errors: []string{}}
	for i, v := range now {
		if v.err != nil {
			r.Errors = append(r.Errors, fmt.Sprintf("%s: %v", v.Host, v.err))
		}
		for _, link := range v.links {
			r.Faults = append(r.Faults, link.Faults...)
		}
		r.QPs += len(v.qps)
		for number, qp := range v.qps {
			if earlier := before[i].qps[number]; earlier != nil {
				r.add(now.ofQP(ctx, v, qp, earlier))
			}
		}
		for _, w := range v.waits {
			r.add(now.ofWait(ctx, v, w))
		}
	}
	slices.Sort(r.Faults)
	r.Faults = slices.Compact(r.Faults)
	slices.SortFunc(r.Stalls, func(a, b Stall) int {
		return cmp.Or(cmp.Compare(a.rank(), b.rank()), cmp.Compare(b.Seconds, a.Seconds), cmp.Compare(a.Host, b.Host), cmp.Compare(a.QP, b.QP))
	})
	return r, nil
}

func (r *Report) add(s Stall) {
	if s.Kind != "" {
		r.Stalls = append(r.Stalls, s)
	}
}

// rank puts last what is as a rule an effect, or harmless: a program that waits for another one does not poll.
func (s Stall) rank() int {
	switch {
	case s.Fault != "":
		return 0
	case s.Kind == cause.CQNotPolled:
		return 2
	}
	return 1
}

// at returns the node that has an address, and that link's interface.
func (all views) at(address netip.Addr) (*view, string) {
	for _, v := range all {
		if netdev := admin.LinkWith(v.links, address).Netdev; netdev != "" {
			return v, netdev
		}
	}
	return nil, ""
}

// recently is how far back a fault that has ended is still blamed.
const recently = time.Minute

func (all views) ofQP(ctx context.Context, v *view, qp, earlier *admin.QP) Stall {
	d, was := qp.Detail, earlier.Detail
	s := Stall{End: End{v.Host, qp.Command, qp.PID, qp.LQPN}}
	far, netdev := all.at(d.Dst)
	trouble := Trouble{Since: time.Now().Add(-recently), Own: Party{v.Client, SubjectOf(qp)}}
	name, peer := fmt.Sprintf("QP %d at %v", qp.RQPN, d.Dst), (*admin.QP)(nil)
	if far != nil {
		s.Peer, name = &End{Host: far.Host, QP: qp.RQPN}, fmt.Sprintf("QP %d on %s", qp.RQPN, far.Host)
		trouble.Peer, peer = Party{far.Client, fault.Subject{Link: netdev, Peer: d.Src}}, far.qps[qp.RQPN]
	}
	if peer != nil {
		s.Peer.Program, s.Peer.PID = peer.Command, peer.PID
		name, trouble.Peer.Subject, trouble.PeerHasReceives = fmt.Sprintf("QP %d of %v", qp.RQPN, s.Peer), SubjectOf(peer), peer.Detail.RecvQueued > 0
	}
	gone := far != nil && far.err == nil && peer == nil

	var subject, reason string
	switch oldest := d.Oldest; {
	case d.LastCause != nil && (qp.State == rdma.QPError.String() || qp.State == rdma.QPSQE.String()):
		subject, s.Kind, reason = fmt.Sprintf("QP %d is in the error state", qp.LQPN), d.LastCause.Kind, d.LastError
		if s.Kind == cause.NoAnswer && gone {
			s.Kind, reason = cause.NoSuchQP, reason+", and is gone"
		}
	case oldest.Op != "" && oldest.PSN == was.Oldest.PSN && oldest.ID == was.Oldest.ID && oldest.Age >= cause.Patience:
		subject = fmt.Sprintf("the %s with wr_id %d on QP %d has waited %.1f s", oldest.Op, oldest.ID, qp.LQPN, oldest.Age.Seconds())
		s.Request, s.Seconds = &oldest, oldest.Age.Seconds()
		s.Kind, reason = holdUp(qp, peer, name, gone)
	case d.RecvQueued > 0 && d.Counters == was.Counters && qp.State == rdma.QPRTS.String() && d.SendQueued == 0 && !d.SRQ:
		subject = fmt.Sprintf("QP %d waits for messages", qp.LQPN)
		if gone {
			s.Kind, reason = cause.NoSuchQP, name+" is gone"
		} else if peer != nil && peer.State == rdma.QPError.String() {
			s.Kind, reason = Mismatch(qp, peer, name)
		}
	}
	if s.Kind == "" {
		return s
	}
	trouble.Kind = s.Kind
	if f := trouble.Blame(ctx); f != "" {
		s.Kind, s.Fault, reason = cause.Injected, f, Blamed(reason, f)
	}
	s.Message = subject + ": " + reason
	return s
}

// holdUp says why a QP's oldest request does not move.
func holdUp(qp, peer *admin.QP, name string, gone bool) (cause.Kind, string) {
	known := qp.Detail.Oldest.Cause
	switch {
	case gone:
		return cause.NoSuchQP, name + " is gone, or never was"
	case known.Kind == cause.PeerNoReceive:
		return known.Kind, name + " has no receive posted"
	case peer != nil:
		if kind, text := Mismatch(qp, peer, name); kind != "" {
			return kind, text
		}
	}
	if known.Kind == cause.NoAnswer {
		return known.Kind, name + " does not answer"
	}
	return known.Kind, known.Error()
}

func (all views) ofWait(ctx context.Context, v *view, w cause.Wait) Stall {
	if w.Empty && SleepOn(w.PID, w.Channel) != Reads {
		return Stall{}
	}
	s := Stall{End: End{v.Host, w.Program, w.PID, w.QP}, Kind: w.Kind, Message: w.Text, Seconds: w.Age.Seconds()}
	if w.Kind == cause.CMNoAnswer {
		trouble := Trouble{Kind: w.Kind, Since: time.Now().Add(-w.Age)}
		trouble.Own = Party{v.Client, fault.Subject{Link: w.Netdev, PID: w.PID, Program: w.Program, Peer: w.Peer.Addr()}}
		if far, netdev := all.at(w.Peer.Addr()); far != nil {
			s.Peer, trouble.Peer = &End{Host: far.Host}, Party{far.Client, fault.Subject{Link: netdev, Peer: w.Local.Addr()}}
			if i := slices.IndexFunc(far.waits, func(o cause.Wait) bool { return o.Local == w.Peer && o.Peer == w.Local }); i >= 0 {
				s.Peer.Program, s.Peer.PID = far.waits[i].Program, far.waits[i].PID
				s.Message += fmt.Sprintf(": it waits for %v", s.Peer)
				trouble.Kind = far.waits[i].Kind
			}
		}
		if f := trouble.Blame(ctx); f != "" {
			s.Kind, s.Fault, s.Message = cause.Injected, f, Blamed(s.Message, f)
		}
	}
	s.Message = fmt.Sprintf("for %.1f s, %s", s.Seconds, s.Message)
	return s
}
