package verbs

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/rdma"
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

	// Close holds calls. A control call holds gate, which is calls for reading,
	// or on hardware calls itself.
	calls sync.RWMutex
	gate  sync.Locker

	mu      sync.Mutex // guards objects, and the regions of each PD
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
	d.gate = d.calls.RLocker()
	if o.Hardware {
		d.gate = &d.calls
	}
	d.events.ready = make(chan struct{}, 1)
	impl, err := o.provider.Open(o.Name, func(e rdma.EventType) { d.events.push(Event{Type: EventType(e)}) })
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
	d.calls.Lock()
	defer d.calls.Unlock()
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
