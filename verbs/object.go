package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
)

// Control calls on different objects run at once, so that one which waits, as for
// ARP, holds up no other. Locks are taken in this order: the device's gate, objects
// by age, the locks of data calls, the device's mu.

// A kind is a type of object. Each uses only kinds that come after it, so a
// device closes them in this order.
type kind int

const (
	kindQP kind = iota
	kindWindow
	kindAH
	kindSRQ
	kindRegion
	kindCQ
	kindPD
)

func (k kind) String() string {
	return [...]string{"QP", "window", "address handle", "SRQ", "region", "CQ", "PD"}[k]
}

// An object is the part common to everything that a device holds.
type object struct {
	dev     *Device
	kind    kind
	serial  uint64
	destroy func() error
	mu      sync.Mutex    // held by a control call that uses the object
	locks   []sync.Locker // what data calls on the object hold
	closed  atomic.Bool   // set with locks held, and mu or the whole device
}

var lastSerial atomic.Uint64

func byAge(a, b *object) int { return cmp.Compare(a.serial, b.serial) }

// adopt enters a new object. It is called within a control call.
func (d *Device) adopt(o *object, k kind, destroy func() error, locks ...sync.Locker) {
	o.dev, o.kind, o.serial, o.destroy, o.locks = d, k, lastSerial.Add(1), destroy, locks
	d.mu.Lock()
	defer d.mu.Unlock()
	d.objects[o] = struct{}{}
}

// control runs a control call, provided that the objects it uses are open and d's.
func (d *Device) control(op string, call func() error, uses ...*object) error {
	d.gate.Lock()
	defer d.gate.Unlock()
	err := d.usable()
	slices.SortFunc(uses, byAge)
	for _, o := range slices.Compact(uses) {
		o.mu.Lock()
		defer o.mu.Unlock()
		if err == nil {
			err = o.usableOn(d)
		}
	}
	if err == nil {
		err = call()
	}
	return failed(op, err)
}

func (o *object) usableOn(d *Device) error {
	switch {
	case o.closed.Load():
		return ErrClosed
	case o.dev != d:
		return fmt.Errorf("the %v belongs to another Device: %w", o.kind, syscall.EINVAL)
	}
	return nil
}

// control runs a control call on o.
func (o *object) control(op string, call func() error) error { return o.dev.control(op, call, o) }

func (o *object) close() error {
	o.dev.gate.Lock()
	defer o.dev.gate.Unlock()
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.closed.Load() {
		return failed("close "+o.kind.String(), ErrClosed)
	}
	return o.release()
}

func (o *object) release() error {
	for _, l := range o.locks {
		l.Lock()
		defer l.Unlock()
	}
	if err := o.destroy(); err != nil {
		o.closed.Store(o.dev.closed.Load())
		return failed("close "+o.kind.String(), err)
	}
	o.closed.Store(true)
	o.dev.events.withdraw(o)
	o.dev.mu.Lock()
	defer o.dev.mu.Unlock()
	delete(o.dev.objects, o)
	return nil
}

// closeAll closes those that are not closed already.
func closeAll[T io.Closer](all ...T) error {
	var errs []error
	for _, c := range all {
		if err := c.Close(); !errors.Is(err, ErrClosed) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}
