package memory

import (
	"errors"

	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
)

// Explain turns an error of Local, Remote or a copy into a cause. access has the Op, Key, Remote and Range that were asked for.
func (s *Space) Explain(err error, access cause.Cause, need rdma.Access) error {
	g := s.keys.Get(access.Key >> tagBits)
	switch {
	case errors.Is(err, ErrUnreached):
		access.Kind = cause.Unreachable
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
