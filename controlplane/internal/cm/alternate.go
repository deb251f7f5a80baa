package cm

import (
	"cmp"
	"time"
)

// Alternate is a second path of a connection. Each side names it, and the active one then asks for it in a LAP.
// So no peer can lead a QP to an address that its program has not chosen.
type Alternate struct {
	Endpoints
	FlowLabel                uint32
	TrafficClass, ACKTimeout uint8
}

// paths is what a Conn knows beyond the path of its request.
type paths struct {
	named            Endpoints // zero if none is
	proposed, agreed bool
	moved            Endpoints // where its messages go after a migration
}

// SetAlternate names an alternate path. PathAnswered follows when the two sides have exchanged it.
func (c *Conn) SetAlternate(now time.Time, a Alternate) error {
	early := c.passive && c.halfOpen()
	if c.State != Established && !early || c.Service.Datagram || c.paths.proposed {
		return ErrState
	}
	c.paths.named, c.paths.agreed, c.paths.proposed = a.Endpoints, false, !c.passive
	if !c.passive {
		c.sendUntilAnswered(now, MAD{TransactionID: c.m.config.Rand.Uint64(), Message: &LAP{
			IDs: c.ids, RemoteQPN: c.QP.RemoteQPN, RemoteTimeout: responseTimeout,
			Ports:     Ports{permissiveLID, permissiveLID, a.Local.As16(), a.Remote.As16()},
			FlowLabel: a.FlowLabel, TrafficClass: a.TrafficClass, HopLimit: HopLimit, ACKTimeout: a.ACKTimeout,
		}})
	}
	return nil
}

// Migrate sends the connection's messages by its alternate path from now on, if it has one.
func (c *Conn) Migrate() {
	if c.paths.agreed {
		c.paths = paths{moved: c.paths.named}
	}
}

func (c *Conn) route() Endpoints { return cmp.Or(c.paths.moved, c.Service.Endpoints) }

// reachedBy reports whether a message has come by one of the connection's paths.
func (c *Conn) reachedBy(from Endpoints) bool {
	return from == c.Service.Endpoints || from == c.paths.moved || c.paths.agreed && from == c.paths.named
}

func (lap *LAP) handle(in inbound) bool {
	apr := &APR{IDs: lap.swapped()}
	switch c := in.find(lap.IDs); {
	case c == nil:
		apr.Status = aprInvalidCommID
	case c.paths.named == Endpoints{} || !c.passive:
		apr.Status = aprUnsupported
	case c.State == REPSent: // the RTU is late, and the LAP will come again
		return true
	case c.State != Established:
		apr.Status = aprRejected
	case lap.RemoteQPN != c.QP.LocalQPN:
		apr.Status = aprInvalidQPN
	case lap.LocalGID != c.paths.named.Remote.As16() || lap.RemoteGID != c.paths.named.Local.As16():
		apr.Status = aprInvalidGID
	case !c.paths.agreed:
		c.paths.agreed = true
		c.report(Event{Kind: PathAnswered})
	}
	in.answer(apr)
	return apr.Status != aprInvalidCommID
}

func (apr *APR) handle(in inbound) bool {
	c := in.find(apr.IDs)
	if c == nil || !c.paths.proposed || in.mad.TransactionID != c.last.TransactionID {
		return false
	}
	c.endProposal()
	c.paths.agreed = apr.Status == 0
	c.report(Event{Kind: PathAnswered, Status: uint16(apr.Status)})
	return true
}

func (c *Conn) endProposal() {
	if c.paths.proposed {
		c.paths.proposed = false
		c.m.timers.cancel(c)
	}
}
