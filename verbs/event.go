package verbs

import (
	"container/list"
	"context"
	"fmt"
	"sync"

	"github.com/roced/roced/internal/rdma"
)

// An EventType is a kind of asynchronous event.
type EventType uint32

// The asynchronous events.
const (
	EventCQError          EventType = EventType(rdma.EventCQError)        // the CQ overflowed
	EventQPFatal          EventType = EventType(rdma.EventQPFatal)        // the QP went to the error state
	EventQPRequestError   EventType = EventType(rdma.EventQPRequestError) // the same, for a peer's invalid request
	EventQPAccessError    EventType = EventType(rdma.EventQPAccessError)  // the same, for a peer's access violation
	EventEstablished      EventType = EventType(rdma.EventEstablished)    // a packet arrived in the RTR state
	EventSendQueueDrained EventType = EventType(rdma.EventSQDrained)      // the move to SQD is complete
	EventDeviceFatal      EventType = EventType(rdma.EventDeviceFatal)    // the device is lost
	EventPortActive       EventType = EventType(rdma.EventPortActive)     // the link came up
	EventPortError        EventType = EventType(rdma.EventPortError)      // the link went down
	EventSRQError         EventType = EventType(rdma.EventSRQError)       // the SRQ failed
	EventSRQLimit         EventType = EventType(rdma.EventSRQLimit)       // the SRQ fell below its limit
	EventLastReceive      EventType = EventType(rdma.EventLastWQEReached) // the failed QP takes no more from its SRQ
	EventAddressChange    EventType = EventType(rdma.EventGIDChange)      // the GID table changed
)

var eventNames = map[EventType]string{
	EventCQError:          "CQ error",
	EventQPFatal:          "QP failed",
	EventQPRequestError:   "invalid request to a QP",
	EventQPAccessError:    "access violation on a QP",
	EventEstablished:      "communication established",
	EventSendQueueDrained: "send queue drained",
	EventDeviceFatal:      "device failed",
	EventPortActive:       "port active",
	EventPortError:        "port down",
	EventSRQError:         "SRQ failed",
	EventSRQLimit:         "SRQ limit reached",
	EventLastReceive:      "last receive reached",
	EventAddressChange:    "addresses changed",
}

func (t EventType) String() string { return nameOf(eventNames, t, "event") }

func nameOf[T ~uint8 | ~uint32](names map[T]string, v T, what string) string {
	if name, ok := names[v]; ok {
		return name
	}
	return fmt.Sprintf("%s %d", what, uint32(v))
}

// An Event is something that happened outside any completion. At most one of QP,
// CQ and SRQ is set; with none, the event is the device's.
type Event struct {
	Type EventType
	QP   *QP
	CQ   *CQ
	SRQ  *SRQ
}

// NextEvent waits for the device's next asynchronous event. A program need not
// call it. An event that is still unread is not queued a second time, and a
// closed object's unread events are dropped.
func (d *Device) NextEvent(ctx context.Context) (Event, error) {
	for {
		// Read first, so that the events before a failure come out before it.
		err := d.usable()
		if e, ok := d.events.pop(); ok && !d.closed.Load() {
			return e, nil
		}
		if err != nil {
			return Event{}, failed("wait for an event", err)
		}
		select {
		case <-d.events.ready:
		case <-d.impl.Lost():
		case <-d.done:
		case <-ctx.Done():
			return Event{}, ctx.Err()
		}
	}
}

// An eventQueue holds unread events, each once, so the number of objects bounds it.
type eventQueue struct {
	mu     sync.Mutex
	order  list.List                               // of Events
	unread map[*object]map[EventType]*list.Element // the device's own are under nil
	ready  chan struct{}
}

func (e Event) object() *object {
	switch {
	case e.QP != nil:
		return &e.QP.obj
	case e.CQ != nil:
		return &e.CQ.obj
	case e.SRQ != nil:
		return &e.SRQ.obj
	}
	return nil
}

// push queues e. A repeat moves to the end, so the last word on a port's state is the true one.
func (q *eventQueue) push(e Event) {
	q.mu.Lock()
	defer q.mu.Unlock()
	o := e.object()
	if o != nil && o.closed.Load() {
		return
	}
	if q.unread == nil {
		q.unread = map[*object]map[EventType]*list.Element{}
	}
	if q.unread[o] == nil {
		q.unread[o] = map[EventType]*list.Element{}
	}
	if earlier := q.unread[o][e.Type]; earlier != nil {
		q.order.Remove(earlier)
	}
	q.unread[o][e.Type] = q.order.PushBack(e)
	signal(q.ready)
}

func (q *eventQueue) pop() (Event, bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.order.Len() == 0 {
		return Event{}, false
	}
	e := q.order.Remove(q.order.Front()).(Event)
	delete(q.unread[e.object()], e.Type)
	if q.order.Len() > 0 {
		signal(q.ready)
	}
	return e, true
}

func (q *eventQueue) withdraw(o *object) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, entry := range q.unread[o] {
		q.order.Remove(entry)
	}
	delete(q.unread, o)
}

// signal leaves a token in a channel of capacity one.
func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
