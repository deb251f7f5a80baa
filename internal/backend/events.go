package backend

import (
	"fmt"
	"sync"
	"sync/atomic"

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

// Listeners finds the callbacks of the object that an event names. An event for
// an object that is not there is dropped.
type Listeners struct{ m sync.Map }

type listener struct {
	onEvent      func(rdma.EventType)
	onCompletion func()
}

// Add enters an object. Only a CQ has an onCompletion.
func (l *Listeners) Add(key uint64, onEvent func(rdma.EventType), onCompletion func()) {
	l.m.Store(key, listener{onEvent, onCompletion})
}

// Remove forgets an object.
func (l *Listeners) Remove(key uint64) { l.m.Delete(key) }

// Event delivers an asynchronous event.
func (l *Listeners) Event(key uint64, e rdma.EventType) {
	if found, ok := l.m.Load(key); ok {
		found.(listener).onEvent(e)
	}
}

// Completion says that an armed CQ has fired.
func (l *Listeners) Completion(key uint64) {
	if found, ok := l.m.Load(key); ok && found.(listener).onCompletion != nil {
		found.(listener).onCompletion()
	}
}
