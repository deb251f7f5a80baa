package uverbs

import (
	"encoding/binary"
	"os"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/ipc"
	"github.com/roced/roced/internal/rdma"
)

// ringSlack is how far the dataplane's limit on rings lies above ours, so that
// a client meets the one that has a setting's name.
const ringSlack = 2<<30 + 1<<20 // the two rings of the largest QP

// context is a connection that has opened a device, and the objects it owns.
type context struct {
	*session
	link    *Link
	client  *dataplane.Client
	async   *eventQueue
	started bool  // GET_CONTEXT has run
	call    *call // the command in progress

	pds      table[domain]
	regions  table[region]
	windows  table[window]
	channels table[completionChannel]
	cqs      table[completionQueue]
	srqs     table[sharedQueue]
	qps      table[queuePair]
	ahs      table[addressHandle]
	byKey    map[uint32]*region
}

// table holds one kind of object by handle.
type table[T any] struct {
	noun    string
	objects map[uint32]*T
	next    uint32
}

func (t *table[T]) get(handle uint32) (*T, error) {
	if object := t.objects[handle]; object != nil {
		return object, nil
	}
	return nil, abi.Errorf(unix.EINVAL, "no %s has handle %d", t.noun, handle)
}

func (t *table[T]) set(handle uint32, object *T) {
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

func (t *table[T]) remove(handle uint32) { delete(t.objects, handle) }

func (s *session) openContext(hello abi.Hello, witness uint64, call *call) (file, error) {
	device := unix.ByteSliceToString(hello.Device[:])
	link, err := s.server.findLink(device)
	if err != nil {
		return nil, err
	}
	if link.config.Device == nil {
		return nil, abi.Errorf(unix.ENODEV, "%s is a hardware device; open it through the system's libibverbs", device)
	}
	if n := len(call.received); n != 0 && n != 2 {
		return nil, abi.Errorf(unix.EINVAL, "a greeting carries the client's mem and maps files or none, not %d", n)
	}
	c := &context{session: s, link: link, byKey: map[uint32]*region{}}
	c.pds.noun, c.regions.noun, c.windows.noun, c.channels.noun = "PD", "memory region", "memory window", "completion channel"
	c.cqs.noun, c.srqs.noun, c.qps.noun, c.ahs.noun = "CQ", "SRQ", "QP", "address handle"
	if c.async, err = newEventQueue(true); err != nil {
		return nil, err
	}
	if !c.enter() {
		c.async.close()
		return nil, abi.Errorf(unix.ENODEV, "%s has been removed", device)
	}

	// A local client that sends its memory files asks to be reached through them.
	config := dataplane.ClientConfig{Local: s.local && len(call.received) == 0, RingBytes: s.server.currentLimits().ClientRingBytes + ringSlack}
	if len(call.received) > 0 {
		config.Mem = os.NewFile(uintptr(call.received[0]), "client memory")
		config.Maps = os.NewFile(uintptr(call.received[1]), "client maps")
		call.received = nil
		if witness != 0 && s.peer.MayCopyByPID(config.Mem, witness) {
			config.PID, config.Witness = s.peer.PID, witness
			s.features |= abi.FeatureWitness
		}
	}
	config.CopiedPayloads = hello.Features&abi.FeatureCopiedPayloads != 0
	s.features |= hello.Features & abi.FeatureCopiedPayloads
	if c.client, err = link.config.Device.NewClient(config); err != nil {
		c.leave()
		return nil, err
	}
	call.sending = append([]int{int(c.client.RingFile().Fd())}, c.client.WakeFDs()...)
	info, err := c.client.RingFile().Stat()
	if err == nil {
		err = c.occupy(footprint{descriptors: int64(len(call.sending)) + 2, mappings: 1, bytes: info.Size()})
	}
	if err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

// enter keeps the link's device open until leave.
func (c *context) enter() bool {
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	if c.link.removed {
		return false
	}
	c.link.contexts[c] = true
	c.link.open.Add(1)
	return true
}

func (c *context) leave() {
	c.server.mu.Lock()
	delete(c.link.contexts, c)
	c.server.mu.Unlock()
	c.async.close()
	c.link.open.Done()
}

// close frees everything. The client's descriptors end only afterwards, when
// the engine has let go of its rings, so that the client may then flush them.
func (c *context) close() {
	for _, qp := range c.qps.objects {
		c.unlist(qp)
		for group := range qp.groups {
			c.link.leave(group)
		}
	}
	c.client.Close()
	for _, channel := range c.channels.objects {
		channel.events.close()
	}
	c.leave()
}

// handler runs one command, and returns what belongs at its response pointer.
type handler func(*context, abi.Request) ([]byte, error)

var handlers = map[abi.Command]handler{
	abi.CmdGetContext:    plain((*context).getContext),
	abi.CmdQueryDevice:   plain((*context).queryDevice),
	abi.CmdExQueryDevice: (*context).queryDeviceEx,
	abi.CmdQueryPort:     plain((*context).queryPort),

	abi.CmdAllocPD:     plain((*context).allocPD),
	abi.CmdDeallocPD:   silent((*context).deallocPD),
	abi.CmdRegMR:       plain((*context).regMR),
	abi.CmdRegSharedMR: plain((*context).regSharedMR),
	abi.CmdDeregMR:     silent((*context).deregMR),
	abi.CmdLocateRange: plain((*context).locateRange),
	abi.CmdAllocMW:     plain((*context).allocMW),
	abi.CmdDeallocMW:   silent((*context).deallocMW),

	abi.CmdCreateCompChannel:  plain((*context).createChannel),
	abi.CmdDestroyCompChannel: silent((*context).destroyChannel),
	abi.CmdCreateCQ:           plain((*context).createCQ),
	abi.CmdExCreateCQ:         extended((*context).createCQEx),
	abi.CmdResizeCQ:           plain((*context).resizeCQ),
	abi.CmdDestroyCQ:          plain((*context).destroyCQ),

	abi.CmdCreateSRQ:  plain((*context).createSRQ),
	abi.CmdCreateXSRQ: plain((*context).createXSRQ),
	abi.CmdModifySRQ:  (*context).modifySRQ,
	abi.CmdQuerySRQ:   plain((*context).querySRQ),
	abi.CmdDestroySRQ: plain((*context).destroySRQ),

	abi.CmdCreateQP:   plain((*context).createQP),
	abi.CmdExCreateQP: extended((*context).createQPEx),
	abi.CmdModifyQP:   silent((*context).modifyQP),
	abi.CmdExModifyQP: extended((*context).modifyQPEx),
	abi.CmdQueryQP:    plain((*context).queryQP),
	abi.CmdDestroyQP:  plain((*context).destroyQP),

	abi.CmdCreateAH:    plain((*context).createAH),
	abi.CmdDestroyAH:   silent((*context).destroyAH),
	abi.CmdAttachMcast: silent((*context).attachMulticast),
	abi.CmdDetachMcast: silent((*context).detachMulticast),
}

func (c *context) command(received *call) ([]byte, error) {
	if c.call = received; ipc.IsBatch(received.msg) {
		c.call = new(call) // with no descriptors: a later command could close one that an earlier one returns
	}
	return ipc.Answer(received.msg, c.run)
}

func (c *context) run(msg []byte) ([]byte, error) {
	req, err := abi.ParseCommand(msg)
	if err != nil {
		return nil, err
	}
	run := handlers[req.Command]
	if run == nil {
		return listing{c.server}.run(msg)
	}
	if !c.started && req.Command != abi.CmdGetContext {
		return nil, abi.Errorf(unix.EINVAL, "the first command must be GET_CONTEXT")
	}
	return run(c, req)
}

// both is a response of the kernel's followed by one of the driver's.
type both[Core, Driver any] struct {
	Core   Core
	Driver Driver
}

// plain adapts a command with a response. The room for the response is checked
// first, so that no object is made of which the client never learns.
func plain[Req, Resp any](run func(*context, Req) (Resp, error)) handler {
	size := binary.Size(new(Resp))
	return func(c *context, r abi.Request) ([]byte, error) {
		var req Req
		if err := abi.Unmarshal(r.Body, &req); err != nil {
			return nil, err
		}
		if r.Out < size {
			return nil, errNoRoom(size, r.Out)
		}
		resp, err := run(c, req)
		if err != nil {
			return nil, err
		}
		return abi.Marshal(resp), nil
	}
}

// silent adapts a command with no response.
func silent[Req any](run func(*context, Req) error) handler {
	return plain(func(c *context, req Req) (struct{}, error) { return struct{}{}, run(c, req) })
}

// extended adapts an extended command. A newer library may leave more room for
// the kernel's response than we fill; the driver's follows that room.
func extended[Req, Core, Driver any](run func(*context, Req) (both[Core, Driver], error)) handler {
	coreSize, driverSize := binary.Size(new(Core)), binary.Size(new(Driver))
	return func(c *context, r abi.Request) ([]byte, error) {
		var req Req
		if err := unmarshalExtended(r.Body, &req); err != nil {
			return nil, err
		}
		if r.Out < coreSize || r.DriverOut < driverSize {
			return nil, errNoRoom(coreSize+driverSize, r.Out+r.DriverOut)
		}
		if r.Out > abi.MaxCommandBytes {
			return nil, abi.Errorf(unix.EINVAL, "no response is %d bytes long", r.Out)
		}
		resp, err := run(c, req)
		if err != nil {
			return nil, err
		}
		return abi.Marshal(resp.Core, make([]byte, r.Out-coreSize), resp.Driver), nil
	}
}

// unmarshalExtended reads a request of any library's version: fields that it
// lacks are zero, and fields that we lack must be.
func unmarshalExtended(body []byte, req any) error {
	padded := make([]byte, binary.Size(req))
	for _, b := range body[copy(padded, body):] {
		if b != 0 {
			return abi.Errorf(unix.EOPNOTSUPP, "the command sets fields that roced does not know")
		}
	}
	return abi.Unmarshal(padded, req)
}

// exResp ends the response to an extended command, which has type T.
func exResp[T any]() abi.ExResp { return abi.ExResp{ResponseLength: uint32(binary.Size(new(T)))} }

func errNoRoom(need, have int) error {
	return abi.Errorf(unix.ENOSPC, "the response needs %d bytes and the command leaves %d", need, have)
}

func errBusy(noun string, users int) error {
	return abi.Errorf(unix.EBUSY, "the %s is still in use (%d users); destroy those first", noun, users)
}

// eventSource is an object that has asynchronous events.
type eventSource struct {
	queue   *eventQueue
	element uint64
	count   eventCount
}

func (s *eventSource) raise(kind rdma.EventType) {
	s.queue.post(event{element: s.element, kind: kind}, &s.count)
}

func (s *eventSource) withdraw() uint32 { return s.queue.withdraw(s.element, &s.count) }

func mmInfo(m dataplane.Mapping) abi.MMInfo { return abi.MMInfo{Offset: m.Offset, Size: m.Size} }
