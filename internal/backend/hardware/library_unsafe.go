package hardware

import (
	"cmp"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/backend"
)

// A function is the address of a C function. An argument that points to Go memory
// is written uintptr(unsafe.Pointer(p)) in the call itself, which puts the memory
// on the heap and keeps it alive. C keeps none of it after the call.
type function uintptr

// create calls a function that returns a pointer, or NULL and errno.
//
//go:uintptrescapes
func (f function) create(args ...uintptr) (uintptr, error) {
	p, errno := f.invoke(args)
	if p == 0 {
		return 0, cmp.Or(errno, syscall.EINVAL)
	}
	return p, nil
}

// do calls a function that returns 0, or else an errno of either sign, or -1 and errno.
//
//go:uintptrescapes
func (f function) do(args ...uintptr) error {
	return status(f.invoke(args))
}

// quick makes a call that does not allocate. Its arguments come from addressOf.
func (f function) quick(a, b, c uintptr) (uintptr, syscall.Errno) {
	return f.invoke([]uintptr{a, b, c})
}

// status reads a result as do says.
func status(r uintptr, errno syscall.Errno) error {
	switch n := int32(r); {
	case n == 0:
		return nil
	case n == -1 && errno != 0:
		return errno
	default:
		return syscall.Errno(max(n, -n))
	}
}

// value calls a function whose result, if it has one, the caller reads.
//
//go:uintptrescapes
func (f function) value(args ...uintptr) uintptr {
	r, _ := f.invoke(args)
	return r
}

// at views C memory as a T.
func at[T any](addr uintptr) *T { return *(**T)(unsafe.Pointer(&addr)) }

// addressOf gives the address of memory that is on the heap, and that the caller keeps alive.
func addressOf[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }

var ibv struct {
	getDeviceList, freeDeviceList, getDeviceName, openDevice, closeDevice     function
	queryPort, queryGIDTable, getAsyncEvent, ackAsyncEvent                    function
	allocPD, deallocPD, regMR, deregMR, createAH, destroyAH                   function
	createChannel, destroyChannel, getCQEvent, ackCQEvents                    function
	createCQ, resizeCQ, destroyCQ, createSRQ, modifySRQ, querySRQ, destroySRQ function
	createQP, modifyQP, queryQP, destroyQP, attach, detach                    function
}

var loadVerbs = sync.OnceValue(func() error {
	return load("libibverbs.so.1", map[string]*function{
		"ibv_get_device_list": &ibv.getDeviceList, "ibv_free_device_list": &ibv.freeDeviceList,
		"ibv_get_device_name": &ibv.getDeviceName,
		"ibv_open_device":     &ibv.openDevice, "ibv_close_device": &ibv.closeDevice,
		"ibv_query_port": &ibv.queryPort, "_ibv_query_gid_table": &ibv.queryGIDTable,
		"ibv_get_async_event": &ibv.getAsyncEvent, "ibv_ack_async_event": &ibv.ackAsyncEvent,
		"ibv_alloc_pd": &ibv.allocPD, "ibv_dealloc_pd": &ibv.deallocPD,
		"ibv_reg_mr": &ibv.regMR, "ibv_dereg_mr": &ibv.deregMR,
		"ibv_create_ah": &ibv.createAH, "ibv_destroy_ah": &ibv.destroyAH,
		"ibv_create_comp_channel": &ibv.createChannel, "ibv_destroy_comp_channel": &ibv.destroyChannel,
		"ibv_get_cq_event": &ibv.getCQEvent, "ibv_ack_cq_events": &ibv.ackCQEvents,
		"ibv_create_cq": &ibv.createCQ, "ibv_resize_cq": &ibv.resizeCQ, "ibv_destroy_cq": &ibv.destroyCQ,
		"ibv_create_srq": &ibv.createSRQ, "ibv_modify_srq": &ibv.modifySRQ,
		"ibv_query_srq": &ibv.querySRQ, "ibv_destroy_srq": &ibv.destroySRQ,
		"ibv_create_qp": &ibv.createQP, "ibv_modify_qp": &ibv.modifyQP,
		"ibv_query_qp": &ibv.queryQP, "ibv_destroy_qp": &ibv.destroyQP,
		"ibv_attach_mcast": &ibv.attach, "ibv_detach_mcast": &ibv.detach,
	})
})

// watch is for the events of a descriptor that a library owns and reads.
func watch(fd int32) (backend.EventFile, error) {
	own, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return backend.EventFile{}, err
	}
	return backend.NewEventFile(own)
}
