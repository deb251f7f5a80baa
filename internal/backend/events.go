package backend

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/roced/roced/internal/rdma"
)

// Health gives a back end the methods Lost and Err of a Device.
type Health struct {
	cause   error
	onEvent func(rdma.EventType)
	once    sync.Once
	failed  atomic.Bool
	lost    chan struct{}
}

// NewHealth takes the words for what a loss of the device means.
func NewHealth(cause string, onEvent func(rdma.EventType)) *Health {
	return &Health{cause: fmt.Errorf("%w: %s", ErrDeviceLost, cause), onEvent: onEvent, lost: make(chan struct{})}
}

// Fail marks the device as lost. The event goes out before anyone can see the failure.
func (h *Health) Fail() {
	h.once.Do(func() {
		h.onEvent(rdma.EventDeviceFatal)
		h.failed.Store(true)
		close(h.lost)
	})
}

// Lost is closed by Fail.
func (h *Health) Lost() <-chan struct{} { return h.lost }

// Err is nil until Fail.
func (h *Health) Err() error {
	if h.failed.Load() {
		return h.cause
	}
	return nil
}

// EventCompletion says that an armed CQ has fired. No asynchronous event has its number.
const EventCompletion rdma.EventType = math.MaxUint32

// Listeners finds the callback of the object that an event names. An event for
// an object that is not there is dropped.
type Listeners struct{ m sync.Map }

// Add enters an object.
func (l *Listeners) Add(key uint64, onEvent func(rdma.EventType)) { l.m.Store(key, onEvent) }

// Remove forgets an object.
func (l *Listeners) Remove(key uint64) { l.m.Delete(key) }

// Event delivers an event.
func (l *Listeners) Event(key uint64, e rdma.EventType) {
	if onEvent, ok := l.m.Load(key); ok {
		onEvent.(func(rdma.EventType))(e)
	}
}

// An EventFile lets a goroutine wait, in Go's poller, for the events of a descriptor.
type EventFile struct{ *os.File }

// NewEventFile takes over fd, and makes it non-blocking.
func NewEventFile(fd int) (EventFile, error) {
	if err := syscall.SetNonblock(fd, true); err != nil {
		return EventFile{}, errors.Join(err, syscall.Close(fd))
	}
	return EventFile{os.NewFile(uintptr(fd), "RDMA events")}, nil
}

// Next calls get until it gives anything but EAGAIN. Close waits for a get in progress.
func (f EventFile) Next(get func() error) error {
	raw, err := f.SyscallConn()
	if err != nil {
		return err
	}
	var got error
	err = raw.Read(func(uintptr) bool {
		got = get()
		return !errors.Is(got, syscall.EAGAIN)
	})
	return cmp.Or(err, got)
}
