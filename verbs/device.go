package verbs

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/roced/roced/internal/backend"
)

// A Device is an open RDMA device. Objects of one Device cannot be used with another.
type Device struct {
	node   *Node
	offer  offer
	impl   backend.Device
	limits Limits
	events eventQueue
	closed atomic.Bool
	done   chan struct{} // closed with the device

	// mu admits one control call at a time. It is taken before any queue's lock.
	mu      sync.Mutex
	objects map[*object]struct{}

	// handles is read-held by a post that names an AH, a window or a region by its
	// object, so that none is destroyed under it.
	handles sync.RWMutex
}

// openDevices keeps a device that the program has dropped from the collector,
// because peers can still write to its memory.
var openDevices sync.Map

// Limits holds the largest values that a device accepts.
type Limits struct {
	MaxWR    int  // requests in a work queue
	MaxSGE   int  // spans in a request
	MaxCQE   int  // completions in a CQ
	MaxReads int  // READs and atomics that a QP has in flight
	OnDemand bool // whether regions may have [AccessOnDemand]
}

// Port is the present state of a device's port.
type Port struct {
	Active     bool
	MTU        int          // the largest path MTU that the link carries, 256 to 4096 bytes
	MaxMessage int64        // bytes
	Addrs      []netip.Addr // the GID table
}

func openDevice(n *Node, o offer) (*Device, error) {
	d := &Device{node: n, offer: o, done: make(chan struct{}), objects: map[*object]struct{}{}}
	d.events.ready = make(chan struct{}, 1)
	impl, err := o.provider.Open(o.Name, func(e backend.Event) { d.events.push(Event{Type: EventType(e)}) })
	if err != nil {
		return nil, err
	}
	limits, err := impl.Limits()
	if err != nil {
		return nil, errors.Join(err, impl.Close())
	}
	d.impl, d.limits = impl, Limits(limits)
	openDevices.Store(d, nil)
	return d, nil
}

// Info names the device.
func (d *Device) Info() DeviceInfo { return d.offer.info() }

// Limits returns the device's limits.
func (d *Device) Limits() Limits { return d.limits }

// Port returns the state of the device's port.
func (d *Device) Port() (Port, error) {
	var port Port
	err := d.control("query port", func() error {
		p, err := d.impl.Port()
		port = Port{Active: p.Active, MTU: p.MTU, MaxMessage: int64(p.MaxMessage), Addrs: addrsOf(p)}
		return err
	})
	return port, err
}

func addrsOf(p backend.Port) []netip.Addr {
	addrs := make([]netip.Addr, len(p.GIDs))
	for i, g := range p.GIDs {
		addrs[i] = g.Addr
	}
	return addrs
}

// Close closes the device and everything on it, and wakes blocked calls.
func (d *Device) Close() error {
	if d.closed.Swap(true) {
		return failed("close device", ErrClosed)
	}
	close(d.done)
	d.mu.Lock()
	defer d.mu.Unlock()
	var errs []error
	for _, o := range slices.SortedFunc(maps.Keys(d.objects), func(a, b *object) int { return int(a.kind - b.kind) }) {
		errs = append(errs, o.release())
	}
	errs = append(errs, d.impl.Close())
	d.node.forget(d)
	err := errors.Join(errs...)
	if err == nil { // or else some region may still be registered
		openDevices.Delete(d)
	}
	return failed("close device", err)
}

// usable says why the device takes no more calls.
func (d *Device) usable() error {
	if d.closed.Load() {
		return ErrClosed
	}
	return d.impl.Err()
}

// control runs a control call, provided that the objects it uses are open and d's.
func (d *Device) control(op string, call func() error, uses ...*object) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	err := d.usable()
	for _, o := range uses {
		if err == nil {
			err = o.usableOn(d)
		}
	}
	if err == nil {
		err = call()
	}
	return failed(op, err)
}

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
	destroy func() error
	locks   []sync.Locker // what data calls on the object hold
	closed  atomic.Bool   // set with dev.mu and locks held
}

// adopt enters a new object. It is called within a control call.
func (d *Device) adopt(o *object, k kind, destroy func() error, locks ...sync.Locker) {
	o.dev, o.kind, o.destroy, o.locks = d, k, destroy, locks
	d.objects[o] = struct{}{}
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
	o.dev.mu.Lock()
	defer o.dev.mu.Unlock()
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
	err := o.destroy()
	if err == nil || o.dev.closed.Load() {
		o.closed.Store(true)
	}
	if err == nil {
		delete(o.dev.objects, o)
		o.dev.events.withdraw(o)
	}
	return failed("close "+o.kind.String(), err)
}
