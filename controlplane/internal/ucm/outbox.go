package ucm

import "github.com/roced/roced/controlplane/internal/cm"

// What may wait for a next hop. More is dropped, as a full queue on the wire would.
const (
	maxWaitingPeers = 4096
	maxWaitingMADs  = 65536
)

// outbox holds the MADs for one peer, until it is empty. Only one goroutine drains
// it, so MADs stay in order, and a neighbour that does not answer holds up nobody else.
type outbox struct {
	link *Link
	peer cm.Endpoints
	mads [][]byte
}

// enqueue leaves a MAD to be sent once the lock is free.
func (l *Link) enqueue(p cm.Packet) {
	box := l.outbox[p.Endpoints]
	if l.waiting >= maxWaitingMADs || box == nil && len(l.outbox) >= maxWaitingPeers {
		l.stats.sendErrors++
		return
	}
	if box == nil {
		box = &outbox{link: l, peer: p.Endpoints}
		l.outbox[box.peer] = box
		l.senders.Add(1)
		l.s.undrained = append(l.s.undrained, box)
	}
	box.mads = append(box.mads, p.Data)
	l.waiting++
}

// drain is called without the lock. It leaves a wait for the next hop to a goroutine.
func (box *outbox) drain(mayWait bool) {
	l := box.link
	for more := true; more; {
		send, err := l.config.NextHop(box.peer.Local, box.peer.Remote, mayWait)
		if err != nil && !mayWait {
			go box.drain(true)
			return
		}
		l.s.mu.Lock()
		mads := box.mads
		box.mads = nil
		l.s.mu.Unlock()
		if err == nil {
			err = send(mads)
		}
		more = box.sent(len(mads), err)
	}
	l.senders.Done()
}

// sent records the outcome for n MADs, and reports whether more have come meanwhile.
func (box *outbox) sent(n int, err error) (more bool) {
	l := box.link
	l.s.mu.Lock()
	defer l.s.mu.Unlock()
	l.waiting -= n
	if err != nil {
		l.stats.sendErrors += uint64(n)
		l.s.config.Log.Debug("could not send a MAD", "link", l.config.Name, "to", box.peer.Remote, "err", err)
	}
	if len(box.mads) == 0 {
		delete(l.outbox, box.peer)
	}
	return len(box.mads) > 0
}
