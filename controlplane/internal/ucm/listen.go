package ucm

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/roced/roced/controlplane/internal/cm"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
)

// request is an incoming request on its way to a listener.
type request struct {
	link   *Link
	conn   *cm.Conn
	params cm.Params
	waited bool // it has been held once
}

func (ch *Channel) listen(cmd *abi.UCMArgCmd) (any, error) {
	id, err := ch.findFor("rdma_listen", cmd.ID)
	if err != nil {
		return nil, err
	}
	if id.state == idle {
		if err := id.bind(wildcard(netip.IPv4Unspecified()), 0); err != nil {
			return nil, err
		}
	}
	if id.state != bound {
		return nil, id.wrongState("listen")
	}
	if err := id.checkPort(id.local, false); err != nil {
		return nil, err
	}
	id.state, id.backlog = listening, ch.s.config.Limits.CMBacklog
	if n := int(int32(cmd.Arg)); n > 0 {
		id.backlog = min(id.backlog, n)
	}
	id.offerHeld()
	return nil, nil
}

// offer takes a request to the listener of its port, or refuses it.
func (l *Link) offer(r *request) {
	if l.removed || r.conn.State != cm.REQReceived {
		return
	}
	service := r.conn.Service
	var holders idSet
	if service.ID>>32 == 0 {
		holders = l.s.ports[portKey{uint16(service.ID >> 16), uint16(service.ID)}]
	}
	if len(holders) == 0 {
		r.refuse(&l.stats.noListener, cm.ReasonInvalidServiceID)
		return
	}
	header, known := cm.ParseIPHeader(r.params.PrivateData)
	own, ours := l.address(service.Local, 0)
	looped := header.Destination.IsLoopback() && service.Local == service.Remote
	if !known || !ours || header.Destination != service.Local && !looped {
		r.refuse(&l.stats.badHeader, cm.ReasonConsumer)
		return
	}
	listener := r.choose(holders, header.Destination)
	switch {
	case listener == nil:
		r.refuse(&l.stats.noListener, cm.ReasonInvalidServiceID)
	case listener.state == bound:
		listener.hold(r)
	case !service.Datagram && (service.Transport != listener.transport() || listener.qpType == rdma.QPTypeXRCSend):
		r.refuse(&l.stats.noListener, cm.ReasonInvalidTransport)
	case rdma.MTU(service.MTU) > rdma.MTUOf(own.PathMTU):
		l.stats.badMTU++
		listener.logCause("rdma_cm rejected a request for its path MTU; unless the peer tries again with ours, lower its link's MTU",
			"link", l.config.Name, "peer", service.Remote, "theirs", rdma.MTU(service.MTU).Bytes(), "ours", own.PathMTU)
		r.conn.RejectMTU(time.Now(), uint8(rdma.MTUOf(own.PathMTU)))
	default:
		listener.admit(r, header, own)
	}
}

// choose finds the listener among a port's holders, or else one that may be about to listen.
func (r *request) choose(holders idSet, dst netip.Addr) (chosen *id) {
	for id := range holders {
		if id.datagram() != r.conn.Service.Datagram || !id.covers(dst) || id.link != nil && id.link != r.link {
			continue
		}
		if id.state == listening {
			return id
		}
		if id.state == bound && !r.waited {
			chosen = id
		}
	}
	return chosen
}

func (r *request) refuse(counter *uint64, reason cm.Reason) {
	*counter++
	_ = r.conn.Reject(time.Now(), reason, nil) // cannot fail for a fresh request
	// Anyone can send such requests, so they leave nothing behind.
	r.conn.Forget()
}

// admit makes the passive ID and tells the listener. With no room it drops the
// request, as TCP does, so that the peer's retries carry it over a burst.
func (id *id) admit(r *request, header cm.IPHeader, own Address) {
	if id.pending >= id.backlog {
		id.drop(r, fmt.Errorf("its backlog of %d is full; read its events sooner, or raise the backlog and max-cm-backlog", id.backlog))
		return
	}
	child, err := id.s.newID(id.client, id.space, id.qpType)
	if err != nil {
		id.drop(r, err)
		return
	}
	child.state, child.unnamed, child.options, child.since = connecting, true, id.options, time.Now()
	child.local, child.remote = netip.AddrPortFrom(header.Destination, id.local.Port()), header.Source
	child.link, child.index, child.service, child.conn = r.link, own.Index, r.conn.Service, r.conn
	r.conn.Owner = child
	id.pending++
	r.params.PrivateData = r.params.PrivateData[cm.IPHeaderSize:]
	id.post(&event{child: child, resp: child.describe(rdma.CMConnectRequest, 0, r.params)})
}

func (id *id) drop(r *request, cause error) {
	id.logCause("an rdma_cm listener dropped a request, which the peer will repeat", "local", id.local, "peer", r.conn.Service.Remote, "err", cause)
	r.link.stats.backlogFull++
	r.conn.Forget()
}
