package hardware

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/rdma"
)

const gidTypeRoCEv2 = 2

// A device is one ibv_context.
type device struct {
	*backend.Health
	context uintptr
	ops     cContext
	channel uintptr                       // the completion channel of every CQ
	fired   struct{ cq, context uintptr } // the channel's last event
	onEvent func(rdma.EventType)
	files   []backend.EventFile
	readers sync.WaitGroup

	listeners backend.Listeners // by the object's address
}

// Open opens a context on a device.
func (Provider) Open(name string, onEvent func(rdma.EventType)) (backend.Device, error) {
	context, err := openContext(name)
	if err != nil {
		return nil, err
	}
	d := &device{
		Health:  backend.NewHealth(name+" has failed or was removed", onEvent),
		context: context, ops: *at[cContext](context), onEvent: onEvent,
	}
	d.channel, err = ibv.createChannel.create(context)
	if err == nil {
		err = cmp.Or(d.read(d.ops.asyncFD, d.takeEvent), d.read(at[cChannel](d.channel).fd, d.takeCompletionEvent))
	}
	if err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

func openContext(name string) (uintptr, error) {
	if err := loadVerbs(); err != nil {
		return 0, err
	}
	var count int32
	list, err := ibv.getDeviceList.create(uintptr(unsafe.Pointer(&count)))
	if err != nil {
		return 0, fmt.Errorf("list the kernel's devices (is ib_uverbs loaded?): %w", err)
	}
	defer ibv.freeDeviceList.value(list)
	for _, dev := range unsafe.Slice(at[uintptr](list), count) {
		if nameOf(dev) == name {
			return ibv.openDevice.create(dev)
		}
	}
	return 0, fmt.Errorf("libibverbs does not list it; install its provider (ibverbs-providers), and check /dev/infiniband: %w", syscall.ENODEV)
}

func nameOf(device uintptr) string {
	return unix.BytePtrToString(at[byte](ibv.getDeviceName.value(device)))
}

// read takes events from a descriptor until the device is closed or gone.
func (d *device) read(fd int32, take func() error) error {
	file, err := watch(fd)
	if err != nil {
		return err
	}
	d.files = append(d.files, file)
	d.readers.Go(func() {
		_ = file.Next(func() error { // whatever ends it, no more events will come
			for {
				if err := take(); err != nil {
					return err
				}
			}
		})
		d.Fail()
	})
	return nil
}

// takeEvent acknowledges last, because until then the object cannot be destroyed
// and its address cannot pass to another.
func (d *device) takeEvent() error {
	var e cAsyncEvent
	if err := ibv.getAsyncEvent.do(d.context, uintptr(unsafe.Pointer(&e))); err != nil {
		return err
	}
	defer func() { ibv.ackAsyncEvent.value(uintptr(unsafe.Pointer(&e))) }()
	switch rdma.EventType(e.typ) {
	case rdma.EventDeviceFatal:
		d.Fail()
	case rdma.EventPortActive, rdma.EventPortError, rdma.EventGIDChange:
		if int32(e.element) == port {
			d.onEvent(rdma.EventType(e.typ))
		}
	default:
		d.listeners.Event(uint64(e.element), rdma.EventType(e.typ))
	}
	return nil
}

func (d *device) takeCompletionEvent() error {
	if err := status(ibv.getCQEvent.quick(d.channel, addressOf(&d.fired.cq), addressOf(&d.fired.context))); err != nil {
		return err
	}
	d.listeners.Event(uint64(d.fired.cq), backend.EventCompletion)
	_, _ = ibv.ackCQEvents.quick(d.fired.cq, 1, 0) // returns nothing
	return nil
}

// destroy frees an object. The kernel answers EIO once it has taken the device away,
// and by then it has freed the object itself.
func (d *device) destroy(free function, object uintptr) error {
	if err := free.do(object); err != nil && !errors.Is(err, syscall.EIO) {
		return err
	}
	d.listeners.Remove(uint64(object))
	return nil
}

func (d *device) Limits() (backend.Limits, error) {
	var a cDeviceAttr
	err := at[function](d.context-queryDeviceBefore).do(d.context, 0, uintptr(unsafe.Pointer(&a)), unsafe.Sizeof(a))
	return backend.Limits{
		MaxWR: int(a.maxWR), MaxSGE: int(a.maxSGE), MaxCQE: int(a.maxCQE),
		MaxReads: int(min(a.maxReads, a.maxPeerReads)), OnDemand: a.onDemandFlags&abi.ODPSupported != 0,
	}, err
}

// queryPort returns the port, and the RoCEv2 rows of its GID table.
func (d *device) queryPort() (cPortAttr, []cGIDEntry, error) {
	var a cPortAttr
	if err := ibv.queryPort.do(d.context, port, uintptr(unsafe.Pointer(&a))); err != nil {
		return a, nil, err
	}
	// The call gives the used rows of every port, into a buffer whose length must fit 16 bits.
	rows := make([]cGIDEntry, min(2*max(a.gidRows, 1), math.MaxUint16/int32(unsafe.Sizeof(cGIDEntry{}))))
	n := int(ibv.queryGIDTable.value(d.context, uintptr(unsafe.Pointer(&rows[0])), uintptr(len(rows)), 0, unsafe.Sizeof(rows[0])))
	if n < 0 {
		return a, nil, fmt.Errorf("read the GID table: %w", syscall.Errno(-n))
	}
	return a, slices.DeleteFunc(rows[:n], func(row cGIDEntry) bool {
		return row.port != port || row.typ != gidTypeRoCEv2 || row.index > math.MaxUint8
	}), nil
}

func (d *device) Port() (backend.Port, error) {
	a, rows, err := d.queryPort()
	p := backend.Port{Active: a.state == abi.PortStateActive, MTU: rdma.MTU(a.activeMTU).Bytes(), MaxMessage: a.maxMessage}
	for _, row := range rows {
		p.GIDs = append(p.GIDs, backend.GIDEntry{Index: uint8(row.index), Addr: rdma.GID(row.gid).Addr()})
	}
	return p, err
}

func (d *device) Close() error {
	var errs []error
	for _, file := range d.files {
		errs = append(errs, file.Close())
	}
	d.readers.Wait()
	if d.channel != 0 {
		// It is busy only with CQs that a removed device would not destroy.
		if ibv.destroyChannel.do(d.channel) != nil {
			unix.Close(int(at[cChannel](d.channel).fd))
		}
	}
	return errors.Join(append(errs, ibv.closeDevice.do(d.context))...)
}
