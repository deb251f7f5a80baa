package uverbs

import (
	"errors"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/session"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
)

// event is a completion event, which has only an element, or an asynchronous one.
type event struct {
	element uint64 // the client's name for the object
	kind    rdma.EventType
	port    bool // of the port or the device, not of an object
}

// eventQueue is a completion channel, or a context's asynchronous events.
//
// Events that the socket has no room for wait in a backlog. That holds each
// distinct event once, so a client that never reads costs a bounded amount.
type eventQueue struct {
	session.Notifier
	async bool

	mu       sync.Mutex
	backlog  []event
	waiting  map[event]bool
	paused   bool // withdraw is emptying the socket
	flushing bool // a goroutine waits for room
	closed   bool
}

// eventCount counts an object's events that the client has read or can still
// read. It is under the queue's lock.
type eventCount struct {
	n    uint32
	gone bool
}

func newEventQueue(async bool) (*eventQueue, error) {
	n, err := session.NewNotifier()
	if err != nil {
		return nil, err
	}
	return &eventQueue{Notifier: n, async: async}, nil
}

func (q *eventQueue) encode(e event) []byte {
	if q.async {
		return abi.Marshal(abi.AsyncEventDesc{Element: e.element, EventType: uint32(e.kind)})
	}
	return abi.Marshal(e.element)
}

// post delivers an event without blocking. Workers call it.
func (q *eventQueue) post(e event, count *eventCount) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed || q.waiting[e] || count != nil && count.gone {
		return
	}
	if count != nil {
		count.n++
	}
	if !q.paused && len(q.backlog) == 0 && q.deliver(e) {
		return
	}
	if q.waiting == nil {
		q.waiting = map[event]bool{}
	}
	q.waiting[e] = true
	q.backlog = append(q.backlog, e)
	q.flushLater()
}

// deliver reports false if the socket is full. An event for a client that has
// shut its end down is lost, and counts as delivered.
func (q *eventQueue) deliver(e event) bool {
	return !errors.Is(q.Send(q.encode(e)), unix.EAGAIN)
}

// flush sends what fits of the backlog, and reports whether it is done.
func (q *eventQueue) flush() bool {
	for len(q.backlog) > 0 {
		if !q.deliver(q.backlog[0]) {
			return false
		}
		delete(q.waiting, q.backlog[0])
		q.backlog = q.backlog[1:]
	}
	return true
}

// flushLater has the backlog sent as the client reads. Only meanwhile is the
// socket in the runtime's poller, where each read by the client would wake a thread.
func (q *eventQueue) flushLater() {
	if q.flushing || q.paused {
		return
	}
	fd, err := unix.FcntlInt(uintptr(q.Ours), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return // the next event tries again
	}
	q.flushing = true
	go func() {
		_ = unix.SetNonblock(fd, true)
		f := os.NewFile(uintptr(fd), "events")
		defer f.Close()
		raw, _ := f.SyscallConn() // fails only for a nil file
		_ = raw.Write(func(uintptr) bool {
			q.mu.Lock()
			defer q.mu.Unlock()
			q.flushing = !q.closed && !q.paused && !q.flush()
			return !q.flushing
		})
	}()
}

// withdraw takes back the unread events of a destroyed object, and returns how
// many the client has read. libibverbs waits until that many are acknowledged.
// Only the connection's goroutine calls it.
func (q *eventQueue) withdraw(element uint64, count *eventCount) uint32 {
	q.mu.Lock()
	count.gone = true
	q.paused = count.n > 0
	q.mu.Unlock()
	if count.n == 0 {
		return 0
	}
	unread := q.takeAll()

	q.mu.Lock()
	defer q.mu.Unlock()
	q.paused = false
	q.backlog = slices.DeleteFunc(append(unread, q.backlog...), func(e event) bool {
		if e.port || e.element != element || count.n == 0 {
			return false
		}
		delete(q.waiting, e)
		count.n--
		return true
	})
	if !q.flush() {
		q.flushLater()
	}
	return count.n
}

func (q *eventQueue) takeAll() (unread []event) {
	for buf := make([]byte, 16); q.TakeBack(buf); {
		var desc abi.AsyncEventDesc // a completion event is its first field
		_ = abi.Unmarshal(buf, &desc)
		e := event{element: desc.Element, kind: rdma.EventType(desc.EventType)}
		switch e.kind {
		case rdma.EventDeviceFatal, rdma.EventPortActive, rdma.EventPortError, rdma.EventGIDChange:
			e.port = true
		}
		unread = append(unread, e)
	}
	return unread
}

// close lets the client read what was sent, and then the end of the file.
func (q *eventQueue) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
	q.Close()
}
