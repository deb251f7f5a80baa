package ucm

import (
	"fmt"
	"time"

	"github.com/roced/roced/controlplane/internal/cm"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
)

// Waits lists the connections whose setting up stands still.
func (s *Service) Waits() (waits []cause.Wait) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, id := range s.ids {
		w := id.wait()
		if w.Kind == "" || w.Age < cause.Patience {
			continue
		}
		w.PID, w.Program, w.ID = id.client.owner.PID, id.client.program, id.handle
		if !w.Peer.IsValid() {
			w.Local, w.Peer = id.local, id.remote
		}
		if id.link != nil {
			w.Netdev = id.link.config.Interface
		}
		waits = append(waits, w)
	}
	return waits
}

func (id *id) wait() cause.Wait {
	if first := id.events.Front(); first != nil {
		switch e := first.Value.(*event); {
		case e.child != nil:
			return cause.Wait{
				Kind: cause.NotAccepted, Age: time.Since(e.at), Local: e.child.local, Peer: e.child.remote,
				Text: fmt.Sprintf("nobody accepts the connection from %v to %v: the listener's event lies unread", e.child.remote, e.child.local),
			}
		case e.resp.Type <= rdma.CMRejected: // programs may well ignore those that come after the set-up
			return cause.Wait{Kind: cause.CMEventUnread, Age: time.Since(e.at), Text: fmt.Sprintf("the rdma_cm event %v of the connection to %v lies unread", e.resp.Type, id.remote)}
		}
	}
	if id.state != connecting || id.channel == nil {
		return cause.Wait{}
	}
	w := cause.Wait{Age: time.Since(id.since)}
	switch id.conn.State {
	case cm.REQSent:
		w.Kind, w.Text = cause.CMNoAnswer, fmt.Sprintf("the request for a connection to %v has no answer", id.remote)
	case cm.REQReceived:
		w.Kind, w.Text = cause.NotAccepted, fmt.Sprintf("nobody accepts the connection from %v to %v: the program has read the request, and called neither rdma_accept nor rdma_reject", id.remote, id.local)
	case cm.REPSent:
		w.Kind, w.Text = cause.CMNoAnswer, fmt.Sprintf("the connection from %v is accepted, and the peer does not confirm it", id.remote)
	case cm.REPReceived:
		w.Kind, w.Text = cause.NotAccepted, fmt.Sprintf("%v has accepted the connection, and the program does not call rdma_establish", id.remote)
	}
	return w
}
