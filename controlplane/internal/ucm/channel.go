package ucm

import (
	"cmp"
	"container/list"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/trace"
)

// Channel is one open rdma_cm file: some IDs, and the queue of their events.
type Channel struct {
	s      *Service
	client *client
	token  uint32
	track  *trace.Track // nil unless the client is traced
	ready  func(bool)
	flush  func()
	ids    map[*id]struct{} // nil once closed
	events list.List
	// rest is what the present command has left to do once the lock is free, if anything.
	rest func() error
}

// event is in two lists, its channel's and its ID's, so that neither reading
// it nor destroying the ID has to search.
type event struct {
	resp            abi.UCMEventResp
	id              *id    // for a connect request, the listener
	child           *id    // for a connect request
	group           *group // for a multicast event
	at              time.Time
	inChannel, inID *list.Element
}

// Open makes a channel. MIGRATE_ID names it by the token. ready is told whether
// an event waits, when the first comes and when any leaves; it must not block or call the Service.
// flush waits until the client can see what ready was told.
func (s *Service) Open(owner Owner, program string, token uint32, ready func(bool), flush func()) *Channel {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.clients[owner]
	if c == nil {
		c = &client{owner: owner}
		s.clients[owner] = c
	}
	c.channels++
	c.program = program // the process may have run another since
	ch := &Channel{s: s, client: c, token: token, ready: ready, flush: flush, ids: map[*id]struct{}{}}
	s.channels[token] = ch
	return ch
}

// Close destroys the channel's IDs, which ends their connections.
// It waits for the connections whose QPs linger.
func (ch *Channel) Close() {
	const check = 5 * time.Millisecond
	for end := time.Now().Add(abi.LingerTime); !ch.tryClose(time.Now().Before(end)); {
		time.Sleep(check)
	}
}

// tryClose destroys the IDs that need not wait, and closes the channel if that leaves none.
func (ch *Channel) tryClose(mayLinger bool) (closed bool) {
	s := ch.s
	s.mu.Lock()
	defer s.unlock()
	if ch.ids == nil {
		return true
	}
	ch.ready = func(bool) {}
	for id := range ch.ids {
		if !mayLinger || id.claim == nil || !id.link.config.Lingers(id.claim.qpn) {
			id.destroy()
		}
	}
	if len(ch.ids) > 0 {
		return false
	}
	ch.ids = nil
	delete(s.channels, ch.token)
	ch.client.channels--
	if ch.client.channels == 0 {
		delete(s.clients, ch.client.owner)
	}
	return true
}

func (ch *Channel) enqueue(e *event) {
	e.inChannel = ch.events.PushBack(e)
	ch.client.events++
	if ch.events.Len() == 1 {
		ch.ready(true)
	}
}

func (ch *Channel) dequeue(e *event) {
	ch.events.Remove(e.inChannel)
	ch.client.events--
	ch.ready(ch.events.Len() > 0)
}

// post queues an event for the ID. A passive ID has none until it is accepted,
// because only then does the library say what it calls the ID.
func (id *id) post(e *event) {
	if id.unnamed {
		return
	}
	id.since = time.Now()
	e.id, e.at, e.resp.UID, e.resp.ID = id, id.since, id.uid, id.handle
	e.inID = id.events.PushBack(e)
	id.channel.enqueue(e)
	id.channel.note(e.resp.Type.String(), cmp.Or(e.child, id))
}

func (id *id) postStatus(typ rdma.CMEventType, status int32) {
	id.post(&event{resp: abi.UCMEventResp{Type: typ, Status: status}})
}

// withdraw takes an event out of its queues.
func (e *event) withdraw() {
	e.id.channel.dequeue(e)
	e.id.events.Remove(e.inID)
	if e.child != nil {
		e.id.pending--
	}
	if e.group != nil {
		e.group.unread = nil
	}
}

func (ch *Channel) getEvent(*abi.ResponseCmd) (any, error) {
	if ch.events.Len() == 0 {
		return nil, unix.EAGAIN
	}
	e := ch.events.Front().Value.(*event)
	e.withdraw()
	// The library waits, when it destroys something, until it has acknowledged this many events.
	e.id.reported++
	if e.group != nil {
		e.group.reported++
		e.resp.UID, e.resp.ID = e.group.uid, e.group.handle
	}
	if e.child != nil {
		e.child.moveTo(ch)
		e.resp.ID = e.child.handle
	}
	return &e.resp, nil
}

func (ch *Channel) migrateID(cmd *abi.UCMIDCmd) (any, error) {
	from := ch.s.channels[cmd.Arg]
	if from == nil || !from.client.owner.SameUser(ch.client.owner) {
		return nil, abi.Errorf(unix.EINVAL, "the ID's present channel is not one of this user's")
	}
	id, err := from.find(cmd.ID)
	if err == nil {
		err = ch.inject("rdma_migrate_id", id, id.service.Remote)
	}
	if err != nil {
		return nil, err
	}
	if from != ch {
		id.moveTo(ch)
		ch.rest = func() error {
			from.flush() // or its descriptor could still announce the events that have moved
			return nil
		}
	}
	return abi.DestroyResp{EventsReported: id.reported}, nil
}

// moveTo gives the ID, with its unread events, to a channel. It stays on the account of the client that made it.
func (id *id) moveTo(ch *Channel) {
	for el := id.events.Front(); el != nil; el = el.Next() {
		e := el.Value.(*event)
		id.channel.dequeue(e)
		ch.enqueue(e)
	}
	if id.channel != nil {
		delete(id.channel.ids, id)
	}
	id.channel = ch
	ch.ids[id] = struct{}{}
}

func (ch *Channel) find(handle uint32) (*id, error) {
	if id := ch.s.ids[handle]; id != nil && id.channel == ch {
		return id, nil
	}
	return nil, abi.Errorf(unix.ENOENT, "this channel has no ID %d", handle)
}

// findLive is find for the commands that need the ID's device.
func (ch *Channel) findLive(handle uint32) (*id, error) {
	id, err := ch.find(handle)
	if err == nil && id.state == deviceGone {
		return nil, abi.Errorf(unix.ENODEV, "the device %s has been removed", id.link.config.Name)
	}
	return id, err
}

// Trace has the channel's calls and events recorded on a track, which may be nil. Call it before the first command.
func (ch *Channel) Trace(track *trace.Track) { ch.track = track }

func (ch *Channel) note(name string, id *id) {
	if ch.track != nil {
		now := trace.Now()
		ch.track.Note(trace.Event{Name: name, Detail: fmt.Sprintf("from %v to %v", id.local, id.remote), QP: id.entry().LocalQPN, Begin: now, End: now})
	}
}
