package uverbs

import (
	"maps"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/session"
	"github.com/roced/roced/internal/cause"
)

// table holds one kind of object by handle. Only the command in progress may use it, except for list and all.
type table[T any] struct {
	noun string
	next uint32
	busy map[*T]bool // a command is waiting with these

	mu      sync.Mutex // held to change objects, and to list them
	objects map[uint32]*T
}

func (t *table[T]) get(handle uint32) (*T, error) {
	object := t.objects[handle]
	if t.busy[object] {
		return nil, session.ErrRepeat
	}
	if object != nil {
		return object, nil
	}
	return nil, &cause.Cause{Kind: cause.UnknownHandle, Errno: unix.ENOENT, Op: t.noun, Got: uint64(handle)}
}

// waitWith runs work on an object, while the context's other commands go on. Those that name the object must be repeated.
func (t *table[T]) waitWith(call *session.Call, object *T, work func() error) error {
	if t.busy == nil {
		t.busy = map[*T]bool{}
	}
	t.busy[object] = true
	defer delete(t.busy, object)
	return call.Meanwhile(work)
}

func (t *table[T]) set(handle uint32, object *T) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.objects == nil {
		t.objects = map[uint32]*T{}
	}
	t.objects[handle] = object
}

// add gives an object a handle that was not used lately, and is positive as an int32.
func (t *table[T]) add(object *T) uint32 {
	for {
		t.next = (t.next + 1) % (1 << 31)
		if t.objects[t.next] == nil {
			t.set(t.next, object)
			return t.next
		}
	}
}

func (t *table[T]) remove(handle uint32) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.objects, handle)
}

// list returns the objects, in the order of their handles.
func (t *table[T]) list() (objects []*T) {
	for _, object := range t.all {
		objects = append(objects, object)
	}
	return objects
}

// all yields the objects in the order of their handles, and holds the table's lock meanwhile.
func (t *table[T]) all(yield func(uint32, *T) bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, handle := range slices.Sorted(maps.Keys(t.objects)) {
		if !yield(handle, t.objects[handle]) {
			return
		}
	}
}
