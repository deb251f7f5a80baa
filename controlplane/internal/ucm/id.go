package ucm

import (
	"container/list"
	"encoding/binary"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/cm"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
)

type state uint8

const (
	idle state = iota
	bound
	resolving
	addrResolved
	routeResolved
	listening
	connecting // and all that follows: id.conn has the state
	deviceGone
	boundToIB
)

var stateNames = [...]string{"idle", "bound", "resolving", "addr-resolved", "route-resolved", "listen", "", "device-removed", "bound-to-af-ib"}

var spaceNames = map[uint16]string{abi.UCMSpaceTCP: "tcp", abi.UCMSpaceUDP: "udp", abi.UCMSpaceIB: "ib", abi.UCMSpaceIPoIB: "ipoib"}

// defaultACKTimeout, 0.54 s, is what Linux asks for on RoCE.
const defaultACKTimeout = 17

// id is an rdma_cm ID.
type id struct {
	s       *Service
	client  *client
	channel *Channel // nil for a passive ID whose request has not been read
	handle  uint32
	uid     uint64 // the library's name for it
	unnamed bool   // passive, and not yet accepted
	space   uint16
	qpType  rdma.QPType
	state   state
	since   time.Time // when it began to connect, or last gave or got an answer
	options

	events   list.List
	reported uint32

	local, remote netip.AddrPort // as the program sees them, without zones
	holdsPort     bool
	link          *Link
	index         int         // the interface of service.Local
	service       cm.Service  // its Endpoints differ from local and remote only for loopback
	resolution    *resolution // the latest
	conn          *cm.Conn
	claim         *claim // the QP number in conn
	repeat        *repeat
	prober        *prober
	groups        map[*group]struct{}

	backlog, pending int
	held             map[*request]struct{} // requests that came between bind and listen
}

func (id *id) datagram() bool { return id.qpType == rdma.QPTypeUD }

// transport is what a request from the ID, or for it, asks for.
func (id *id) transport() cm.Transport {
	switch {
	case id.qpType == rdma.QPTypeUC:
		return cm.UC
	case id.qpType.XRC():
		return cm.XRC
	}
	return cm.RC
}

func (id *id) stateName() string {
	if id.state == connecting {
		return id.conn.State.String()
	}
	return stateNames[id.state]
}

func (id *id) wrongState(action string) error {
	return abi.Errorf(unix.EINVAL, "cannot %s in the state %s", action, id.stateName())
}

// logCause is Service.logCause with the ID's process.
func (id *id) logCause(msg string, args ...any) {
	id.s.logCause(msg, append(args, "pid", id.client.owner.PID, "comm", id.client.program)...)
}

func (id *id) entry() Entry {
	e := Entry{
		ID: id.handle, Space: spaceNames[id.space], State: id.stateName(),
		Local: id.local, Remote: id.remote, Owner: id.client.owner,
	}
	if id.link != nil {
		e.Link = id.link.config.Name
	}
	if id.conn != nil {
		e.LocalQPN, e.RemoteQPN = uint32(id.conn.QP.LocalQPN), uint32(id.conn.QP.RemoteQPN)
	}
	return e
}

func (s *Service) newID(c *client, space uint16, qpType rdma.QPType) (*id, error) {
	handle, err := s.newHandle(c)
	if err != nil {
		return nil, err
	}
	id := &id{s: s, client: c, handle: handle, space: space, qpType: qpType}
	s.ids[handle] = id
	return id, nil
}

func (ch *Channel) createID(cmd *abi.UCMCreateIDCmd) (any, error) {
	qpType := cmd.QPType
	switch cmd.Space {
	case abi.UCMSpaceTCP:
		qpType = rdma.QPTypeRC
	case abi.UCMSpaceUDP, abi.UCMSpaceIPoIB:
		qpType = rdma.QPTypeUD
	}
	if spaceNames[cmd.Space] == "" || (qpType < rdma.QPTypeRC || qpType > rdma.QPTypeUD) && !qpType.XRC() {
		return nil, abi.Errorf(unix.EINVAL, "port space %#x with QP type %v is not supported", cmd.Space, qpType)
	}
	if cmd.Space != abi.UCMSpaceIB { // which librdmacm's own first ID has
		if err := ch.inject("rdma_create_id", nil, netip.Addr{}); err != nil {
			return nil, err
		}
	}
	id, err := ch.s.newID(ch.client, cmd.Space, qpType)
	if err != nil {
		return nil, err
	}
	id.uid = cmd.UID
	id.moveTo(ch)
	return abi.HandleResp{Handle: id.handle}, nil
}

func (ch *Channel) destroyID(cmd *abi.UCMIDCmd) (any, error) {
	id, err := ch.find(cmd.ID)
	if err == nil && id.state != boundToIB {
		err = ch.inject("rdma_destroy_id", id, id.service.Remote)
	}
	if err != nil {
		return nil, err
	}
	id.destroy()
	return abi.DestroyResp{EventsReported: id.reported}, nil
}

func (id *id) destroy() {
	id.detach()
	for id.events.Len() > 0 {
		e := id.events.Front().Value.(*event)
		e.withdraw()
		if e.child != nil {
			e.child.destroy()
		}
	}
	for g := range id.groups {
		g.leave()
	}
	if id.channel != nil {
		delete(id.channel.ids, id)
	}
	delete(id.s.ids, id.handle)
	id.client.objects--
	id.state = idle // a resolution under way then finds nothing to do
}

// detach gives up all that the ID has on the network.
func (id *id) detach() {
	if id.conn != nil && id.state != deviceGone {
		id.conn.Release(time.Now())
	}
	id.prober.stop()
	id.releaseQP()
	id.releasePort()
	id.offerHeld()
}

func (id *id) loseDevice() {
	id.detach()
	id.state = deviceGone
	id.postStatus(rdma.CMDeviceRemoval, 0)
}

func (ch *Channel) writeEvent(cmd *abi.UCMWriteEventCmd) (any, error) {
	id, err := ch.findLive(cmd.ID)
	if err != nil {
		return nil, err
	}
	if cmd.Type != rdma.CMUser && cmd.Type != rdma.CMInternal {
		return nil, abi.Errorf(unix.EINVAL, "a program cannot write event %d", cmd.Type)
	}
	if err := ch.s.roomForEvents(ch.client); err != nil {
		return nil, err
	}
	e := &event{resp: abi.UCMEventResp{Type: cmd.Type, Status: cmd.Status}}
	binary.NativeEndian.PutUint64(e.resp.Param[:], cmd.Arg)
	id.post(e)
	return nil, nil
}
