package ucm

import (
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/cm"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
)

const maxProbeWait = time.Minute

// prober is the part of an ID that tests its path.
type prober struct {
	id      *id
	conn    *cm.Conn // the probe under way
	sent    time.Time
	peerMTU uint8 // 0 until the peer has shown that it is a roced
}

func (ch *Channel) probe(cmd *abi.UCMProbeCmd) (any, error) {
	id, err := ch.findLive(cmd.ID)
	if err != nil {
		return nil, err
	}
	if id.state != routeResolved || id.service.Remote.IsMulticast() {
		return nil, abi.Errorf(unix.EINVAL, "a probe needs an ID with a route to one host")
	}
	if err := ch.s.roomForEvents(ch.client); err != nil {
		return nil, err
	}
	if id.prober == nil {
		id.prober = &prober{id: id}
	}
	p := id.prober
	if p.conn != nil {
		return nil, abi.Errorf(unix.EBUSY, "the ID's last probe is still under way")
	}
	if cmd.MTU > uint32(min(id.service.MTU, p.peerMTU)) {
		return nil, abi.Errorf(unix.EMSGSIZE, "a long probe must fit both links, and is only for a peer that has answered as roced")
	}
	wait := min(time.Duration(cmd.TimeoutMS)*time.Millisecond, maxProbeWait)
	p.sent = time.Now()
	p.conn = id.link.manager.Probe(p.sent, id.service.Endpoints, uint8(cmd.MTU), wait)
	p.conn.Owner = p
	return nil, nil
}

func (p *prober) deliver(e cm.Event) {
	p.conn = nil
	if e.Kind != cm.Echo {
		p.id.postStatus(rdma.CMUnreachable, -int32(unix.ETIMEDOUT))
		return
	}
	p.peerMTU = uint8(e.Status)
	echo := &event{resp: abi.UCMEventResp{Type: rdma.CMInternal}}
	copy(echo.resp.Param[:], abi.Marshal(&abi.UCMEcho{RoundTrip: time.Since(p.sent), PeerMTU: uint64(p.peerMTU)}))
	p.id.post(echo)
}

// stop may be called on nil.
func (p *prober) stop() {
	if p != nil && p.conn != nil {
		p.conn.Release(time.Now())
		p.conn = nil
	}
}

// pathMTU is cm.Config.PathMTU.
func (l *Link) pathMTU(local netip.Addr) uint8 {
	own, _ := l.address(local, 0)
	return uint8(rdma.MTUOf(own.PathMTU))
}
