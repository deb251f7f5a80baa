package memory

import (
	"errors"
	"fmt"

	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
)

// Explain turns an error of Local, Remote or a copy into a cause. access has the Op, Key, Remote and Range that were asked for.
func (s *Space) Explain(err error, access cause.Cause, need rdma.Access) error {
	g := s.keys.Get(access.Key >> tagBits)
	switch {
	case errors.Is(err, ErrUnreached):
		access.Kind = cause.Unreachable
	case g != nil && g.window != nil && !access.Remote:
		access.Kind, access.Text = cause.BadWindow, access.Access()+": that is the key of a memory window, which only a peer can use"
	case g != nil && g.window != nil && g.region == nil:
		access.Kind = cause.WindowUnbound
	case g != nil && g.window != nil && g.key != access.Key:
		access.Kind, access.Got = cause.WindowStale, uint64(g.key)
	case g != nil && g.qpn != 0 && errors.Is(err, ErrDomain):
		access.Kind, access.Text = cause.BadWindow, fmt.Sprintf("%s: the key's memory window is bound to another QP, %d", access.Access(), g.qpn)
	case g == nil || errors.Is(err, ErrKey):
		access.Kind = cause.KeyUnknown
	case errors.Is(err, ErrDomain):
		access.Kind = cause.KeyOtherPD
	case errors.Is(err, ErrAccess):
		access.Kind, access.Names = cause.KeyNoRight, (need &^ g.access).String()
	case errors.Is(err, ErrRange):
		access.Kind, access.Allowed = cause.KeyRange, cause.Range{Start: g.iova, Length: g.length}
	default:
		return err
	}
	return &access
}

// Place returns the key of the span's region, also if a window led there, and the span's addresses in the client.
func (sp Span) Place() (key uint32, addresses cause.Range) {
	return sp.grant.region.key, cause.Range{Start: sp.addr, Length: uint64(sp.Len)}
}
