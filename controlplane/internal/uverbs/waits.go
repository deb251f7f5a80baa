package uverbs

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/session"
	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
)

// Waits lists the CQs that stand still, and the calls that wait for events to be acknowledged.
func (s *Server) Waits() (waits []cause.Wait) {
	var contexts []*context
	s.mu.Lock()
	for _, link := range s.links {
		contexts = slices.AppendSeq(contexts, maps.Keys(link.contexts))
	}
	s.forgetUnacknowledged()
	for _, u := range s.unacknowledged {
		waits = append(waits, u.Wait)
	}
	s.mu.Unlock()
	for _, c := range contexts {
		waits = append(waits, c.waits()...)
	}
	return waits
}

func (c *context) waits() (waits []cause.Wait) {
	statuses, announces := map[*completionQueue]dataplane.CQStatus{}, map[*completionChannel]bool{}
	cqs := c.cqs.list()
	for _, cq := range cqs {
		if s, alive := cq.Status(); alive {
			statuses[cq] = s
			announces[cq.channel] = announces[cq.channel] || s.Armed || s.Raised
		}
	}
	users := map[*completionQueue]uint32{} // a QP that can still complete something there
	for _, qp := range c.qps.list() {
		if qp.begun.Load() {
			users[qp.sendCQ], users[qp.recvCQ] = uint32(qp.Number()), uint32(qp.Number())
		}
	}
	for _, cq := range cqs {
		s := statuses[cq]
		s.Still = min(s.Still, time.Since(cq.made))
		if s.Still < cause.Patience {
			continue
		}
		if w := cq.wait(s, announces[cq.channel], users[cq]); w.Kind != "" {
			w.Age, w.PID, w.Program, w.CQ = s.Still, c.Peer.PID, c.Peer.Comm, cq.Handle()
			waits = append(waits, w)
		}
	}
	return waits
}

// wait says what is wrong with a CQ that stands still, if anything. channelArmed is whether any CQ on its channel is armed.
func (cq *completionQueue) wait(s dataplane.CQStatus, channelArmed bool, user uint32) cause.Wait {
	var channel uint64
	if cq.channel != nil && !s.Raised {
		channel = cq.channel.events.emptySocket()
	}
	unarmed := channel != 0 && !channelArmed
	if d := s.Dropped; s.Held == 0 && d != nil && (s.Polled || s.Armed) && (d.Sends > 0 && !d.Destroyed || user == 0) {
		how, what := "reset", count(d.Receives, "receive")
		if d.Destroyed {
			how = "destroyed"
		}
		if d.Sends > 0 {
			what = fmt.Sprintf("%s, from wr_id %d on,", count(d.Sends, "signalled request"), d.ID)
		}
		return cause.Wait{Kind: cause.WorkDropped, QP: d.QP, Text: fmt.Sprintf("the program waits on a CQ, but QP %d was %s, which dropped %s with no completion", d.QP, how, what)}
	}
	if s.Held == 0 {
		if !unarmed || user == 0 {
			return cause.Wait{}
		}
		return cause.Wait{Kind: cause.CQNotArmed, QP: user, Channel: channel, Empty: true, Text: fmt.Sprintf("the CQ of QP %d is not armed, so no event will come", user)}
	}
	w := cause.Wait{Kind: cause.CQNotPolled, QP: s.Oldest.QPN}
	w.Text = fmt.Sprintf("a CQ holds %s that nobody polls, from wr_id %d of QP %d on", count(s.Held, "completion"), s.Oldest.ID, w.QP)
	switch {
	case unarmed:
		w.Kind, w.Channel, w.Text = cause.CQNotArmed, channel, w.Text+", and it is not armed, so no event will come"
	case channel != 0 && s.ArmedForAny:
		w.Channel, w.Text = channel, w.Text+"; it was armed only afterwards, so no event will come for that"
	case channel != 0 && s.Armed:
		w.Text += "; it is armed for solicited completions only"
	case cq.channel != nil && channel == 0:
		w.Text += "; an event lies unread in its channel"
	}
	if s.Oldest.Status != rdma.WCSuccess {
		w.Text += fmt.Sprintf("; the first has status %d (%v)", s.Oldest.Status, s.Oldest.Status)
	}
	return w
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// emptySocket returns the inode of the client's end, or 0 if an event waits there.
func (q *eventQueue) emptySocket() uint64 {
	q.mu.Lock()
	defer q.mu.Unlock()
	var stat unix.Stat_t
	if q.closed || unix.Fstat(q.Theirs, &stat) != nil {
		return 0
	}
	if unread, _ := unix.IoctlGetInt(q.Theirs, unix.SIOCINQ); unread > 0 {
		return 0
	}
	return stat.Ino
}

// unacknowledged is a process's latest abi.CmdUnacknowledged.
type unacknowledged struct {
	cause.Wait
	heard time.Time
}

// forgetUnacknowledged is called with mu held.
func (s *Server) forgetUnacknowledged() {
	maps.DeleteFunc(s.unacknowledged, func(_ session.Process, u unacknowledged) bool {
		return time.Since(u.heard) > 4*abi.UnacknowledgedEveryMS*time.Millisecond
	})
}

func (s *Server) noteUnacknowledged(who *session.Peer, body []byte) error {
	const most = 1024
	var cmd abi.UnacknowledgedCmd
	if err := abi.Unmarshal(body, &cmd); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.forgetUnacknowledged()
	if len(s.unacknowledged) < most {
		s.unacknowledged[who.Process] = unacknowledged{cause.Wait{
			Kind: cause.EventNotAcked, Text: cmd.String(), Age: time.Duration(cmd.WaitedMS) * time.Millisecond, PID: who.PID, Program: who.Comm,
		}, time.Now()}
	}
	return nil
}
