package soft

import (
	"encoding/binary"
	"errors"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/ipc"
	"github.com/roced/roced/internal/rdma"
)

// firstListener is above every port number, which is what a port's event carries
// where an object's carries its user handle.
const firstListener = 256

// A device is one verbs context.
type device struct {
	*backend.Health
	name       string
	conn       *ipc.Conn
	engine     Engine // nil with a daemon
	noMemory   error  // why the daemon cannot reach memory that it does not share
	outlived   bool   // no peer can miss what this program has posted when it ends
	maxMessage uint32

	ringFD  int
	wakeFDs []int
	mapping sync.Mutex // guards windows
	windows map[abi.MMInfo][]byte
	bells   *abi.Doorbells
	channel int32 // the completion channel of every CQ

	streams []backend.EventFile // events and completions
	readers sync.WaitGroup
	onEvent func(rdma.EventType)

	listeners  backend.Listeners // by user handle
	lastHandle atomic.Uint64     // above firstListener
}

// Open opens a context on a device.
func (p *Provider) Open(name string, onEvent func(rdma.EventType)) (backend.Device, error) {
	d := &device{
		Health: backend.NewHealth("roced has stopped, or no longer serves "+name, onEvent),
		name:   name, outlived: p.Embedded == nil || p.Virtual, onEvent: onEvent, windows: map[abi.MMInfo][]byte{},
	}
	o := ipc.Options{Kind: abi.FileVerbs, Device: name}
	if p.Embedded != nil {
		d.engine = p.Embedded.Engine(name)
	}
	// An embedded engine can use our addresses directly. But the race detector does not
	// see the order that the rings give, and would report each access that it made.
	if p.Embedded == nil || raceDetector {
		o.Files, d.noMemory = openSelf()
	}
	if p.Embedded == nil && d.noMemory == nil {
		o.Canary = canaryPage()
	}
	conn, fds, err := p.openFile(o)
	for _, f := range o.Files {
		_ = f.Close()
	}
	if err != nil {
		return nil, err
	}
	if len(fds) < 2 {
		ipc.CloseFDs(fds)
		return nil, errors.Join(abi.Errorf(unix.EPROTO, "roced sent no ring file"), conn.Close())
	}
	d.conn, d.ringFD, d.wakeFDs = conn, fds[0], fds[1:]
	if err := d.start(); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

// openSelf opens the files through which the daemon reaches this process's memory.
func openSelf() ([]*os.File, error) {
	mem, err := os.OpenFile("/proc/self/mem", os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	// qemu-user answers /proc/self/maps with a copy of its own making, but not the first thread's file.
	pid, _ := os.Readlink("/proc/self") // if that fails, so does the next line
	maps, err := os.Open("/proc/self/task/" + pid + "/maps")
	if err != nil {
		return nil, errors.Join(err, mem.Close())
	}
	return []*os.File{mem, maps}, nil
}

func (d *device) start() error {
	bells, err := d.view(abi.MMInfo{Size: abi.DoorbellBytes})
	if err != nil {
		return err
	}
	d.bells = abi.OpenDoorbells(bells)
	if err := d.openStream(abi.CmdGetContext, new(abi.GetContextResp), d.dispatchEvent); err != nil {
		return err
	}
	var channel abi.HandleResp
	if err := d.openStream(abi.CmdCreateCompChannel, &channel, d.dispatchCompletion); err != nil {
		return err
	}
	var port abi.QueryPortResp
	err = d.call(abi.CmdQueryPort, abi.QueryPortCmd{PortNum: 1}, &port)
	d.channel, d.maxMessage = int32(channel.Handle), port.MaxMsgSz
	return err
}

// openStream runs a command that returns a descriptor, and passes each message
// read from that to dispatch. The stream ends when the context does.
func (d *device) openStream(cmd abi.Command, resp any, dispatch func([]byte)) error {
	fds, err := d.conn.CallFDs(cmd, nil, abi.ResponseCmd{}, resp)
	if err != nil {
		return err
	}
	stream, err := eventFile(fds)
	if err != nil {
		return err
	}
	d.streams = append(d.streams, stream)
	d.readers.Go(func() {
		buf := make([]byte, binary.Size(abi.AsyncEventDesc{}))
		for {
			if _, err := stream.Read(buf); err != nil {
				d.Fail()
				return
			}
			dispatch(buf)
		}
	})
	return nil
}

// eventFile takes over the descriptors of a reply that should have one.
func eventFile(fds []int) (backend.EventFile, error) {
	if len(fds) != 1 {
		ipc.CloseFDs(fds)
		return backend.EventFile{}, abi.Errorf(unix.EPROTO, "roced sent %d descriptors for one stream of events", len(fds))
	}
	return backend.NewEventFile(fds[0])
}

// dispatchEvent takes an abi.AsyncEventDesc.
func (d *device) dispatchEvent(msg []byte) {
	element, event := binary.NativeEndian.Uint64(msg), rdma.EventType(binary.NativeEndian.Uint32(msg[8:]))
	switch {
	case event == rdma.EventDeviceFatal:
		d.Fail()
	case element < firstListener:
		d.onEvent(event)
	default:
		d.listeners.Event(element, event)
	}
}

// dispatchCompletion takes an abi.CompEventDesc.
func (d *device) dispatchCompletion(msg []byte) {
	d.listeners.Event(binary.NativeEndian.Uint64(msg), backend.EventCompletion)
}

// listen returns a user handle that was never used before.
func (d *device) listen(onEvent func(rdma.EventType)) uint64 {
	handle := firstListener + d.lastHandle.Add(1)
	d.listeners.Add(handle, onEvent)
	return handle
}

// checked turns the loss of the connection into the loss of the device.
func (d *device) checked(err error) error {
	if errors.Is(err, ipc.ErrDisconnected) {
		d.Fail()
		return d.Err()
	}
	return err
}

func (d *device) call(cmd abi.Command, req any, resp ...any) error {
	return d.checked(d.conn.Call(cmd, req, resp...))
}

// destroy is call for a command that frees an object, as losing the device has already done.
func (d *device) destroy(cmd abi.Command, req any, resp ...any) error {
	if err := d.call(cmd, req, resp...); err != nil && d.Err() == nil {
		return err
	}
	return nil
}

// destroyQueue is destroy for an object that has events.
func (d *device) destroyQueue(cmd abi.Command, handle uint32, userHandle uint64, resp any) error {
	err := d.destroy(cmd, abi.ObjectCmd{Handle: handle}, resp)
	if err == nil {
		d.listeners.Remove(userHandle)
	}
	return err
}

func (d *device) Limits() (backend.Limits, error) {
	var r abi.ExQueryDeviceResp
	err := d.call(abi.CmdExQueryDevice, abi.ExQueryDeviceCmd{}, &r)
	return backend.Limits{
		MaxWR: int(r.MaxQPWR), MaxSGE: int(r.MaxSGE), MaxCQE: int(r.MaxCQE),
		MaxReads: int(min(r.MaxQPRdAtom, r.MaxQPInitRdAtom)), OnDemand: r.GeneralCaps&abi.ODPSupported != 0,
	}, err
}

func (d *device) Port() (backend.Port, error) {
	info, err := d.conn.Describe(d.name)
	port := backend.Port{Active: info.Active, MTU: info.MTU, MaxMessage: d.maxMessage}
	for _, g := range info.GIDs {
		port.GIDs = append(port.GIDs, backend.GIDEntry{Index: uint8(g.Index), Addr: g.Addr})
	}
	return port, d.checked(err)
}

var wakeCount = binary.NativeEndian.AppendUint64(nil, 1)

// ring tells a QP's worker of new sends.
func (d *device) ring(qpHandle uint32) {
	if worker, wake := d.bells.Ring(qpHandle); wake && worker < len(d.wakeFDs) {
		_, _ = unix.Write(d.wakeFDs[worker], wakeCount) // fails only if the worker has wake-ups enough
	}
	if d.engine != nil {
		d.engine.Drive()
	}
}

func (d *device) Close() error {
	err := d.conn.Close()
	for _, stream := range d.streams {
		err = errors.Join(err, stream.Close())
	}
	d.readers.Wait()
	for _, mem := range d.windows {
		unix.Munmap(mem)
	}
	ipc.CloseFDs(append(d.wakeFDs, d.ringFD))
	return err
}
