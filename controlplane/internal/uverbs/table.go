package uverbs

import (
	"maps"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/session"
	"github.com/roced/roced/internal/cause"
)

// An entry is a pointer to a struct that embeds a resource.
type entry interface {
	comparable
	base() *resource
}

// table holds one kind of object by handle. Only the command in progress may use it, except for list and all.
type table[T entry] struct {
	noun, users string // what errors call an object, and those that may have it as a part
	next        uint32

	mu      sync.Mutex // held to change objects, and to list them
	objects map[uint32]T
}

func (t *table[T]) get(handle uint32) (none T, err error) {
	switch object, found := t.objects[handle]; {
	case !found:
		return none, &cause.Cause{Kind: cause.UnknownHandle, Errno: unix.ENOENT, Op: t.noun, Got: uint64(handle)}
	case object.base().waiting:
		return none, session.ErrRepeat
	default:
		return object, nil
	}
}

// getPart is get for an object that a new one names.
func (t *table[T]) getPart(of *resource, handle uint32) (T, error) {
	part, err := t.get(handle)
	if err == nil {
		of.parts = append(of.parts, part.base())
	}
	return part, err
}

// waitWith runs work on an object, while the context's other commands go on. Those that name the object must be repeated.
func (c *context) waitWith(r *resource, work func() error) error {
	r.waiting = true
	defer func() { r.waiting = false }()
	return c.call.Meanwhile(work)
}

func (t *table[T]) set(handle uint32, object T) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.objects == nil {
		t.objects = map[uint32]T{}
	}
	t.objects[handle] = object
}

// add gives an object a handle that was not used lately, and is positive as an int32.
func (t *table[T]) add(object T) uint32 {
	for {
		t.next = (t.next + 1) % (1 << 31)
		if _, taken := t.objects[t.next]; !taken {
			t.set(t.next, object)
			return t.next
		}
	}
}

func (t *table[T]) remove(handle uint32, object T) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.objects[handle] == object { // a new QP may have the handle already
		delete(t.objects, handle)
	}
}

// list returns the objects, in the order of their handles.
func (t *table[T]) list() (objects []T) {
	for _, object := range t.all {
		objects = append(objects, object)
	}
	return objects
}

// all yields the objects in the order of their handles, and holds the table's lock meanwhile.
func (t *table[T]) all(yield func(uint32, T) bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, handle := range slices.Sorted(maps.Keys(t.objects)) {
		if !yield(handle, t.objects[handle]) {
			return
		}
	}
}
