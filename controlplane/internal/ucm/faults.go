package ucm

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/cm"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/rdma"
)

// Injected faults. They count a program's own calls only, and not the commands that librdmacm
// gives by itself: the ID that it makes, binds and destroys at its start, and the confirming of a reply.

// subject describes a call on the channel. id may be nil.
func (ch *Channel) subject(id *id, peer netip.Addr) fault.Subject {
	who := fault.Subject{PID: ch.client.owner.PID, Program: ch.client.program, Peer: peer}
	if id != nil && id.link != nil {
		who.Link = id.link.config.Interface
	}
	if id != nil && id.conn != nil {
		who.QP = id.conn.QP.LocalQPN
	}
	return who
}

// inject fails if a fault says that this call does.
func (ch *Channel) inject(verb fault.Verb, id *id, peer netip.Addr) error {
	if errno, _ := ch.s.config.Faults.Call(ch.subject(id, peer), verb); errno != 0 {
		return cause.Errorf(cause.Injected, errno, "%s fails by an injected fault; see rocectl fault list", verb)
	}
	return nil
}

// findFor is findLive for a command that stands for one call of librdmacm.
func (ch *Channel) findFor(verb fault.Verb, handle uint32) (*id, error) {
	id, err := ch.findLive(handle)
	if err != nil {
		return nil, err
	}
	ch.note(string(verb), id)
	return id, ch.inject(verb, id, id.service.Remote)
}

// failRequest ends a request before it is sent, if a fault says so, and reports whether it did.
func (ch *Channel) failRequest(id *id) bool {
	kind, reason := ch.s.config.Faults.Connect(ch.subject(id, id.service.Remote))
	typ, status, room := rdma.CMRejected, int32(reason), cm.REJDataSize
	switch {
	case kind == "":
		return false
	case kind == fault.CMTimeout:
		typ, status, room = rdma.CMUnreachable, -int32(unix.ETIMEDOUT), 0
	case id.datagram():
		typ, status, room = rdma.CMUnreachable, int32(cm.Reason(reason).SIDRStatus()), cm.SIDRREPDataSize
	}
	id.logCause("an injected fault ended an rdma_cm request", "fault", string(kind), "peer", id.remote)
	id.state, id.conn = connecting, id.link.manager.Ended(id.path())
	id.post(&event{resp: id.describe(typ, status, cm.Params{PrivateData: make([]byte, room)})})
	return true
}
