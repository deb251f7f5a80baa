package memory

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
)

// Window gives remote access to part of a region, under a key of its own.
type Window struct {
	space *Space
	index uint32
	type2 bool
}

// AllocWindow returns an unbound window of type 1 or 2.
func (s *Space) AllocWindow(pd uint32, typ int) (*Window, error) {
	if typ != 1 && typ != 2 {
		return nil, fmt.Errorf("memory window type %d is neither 1 nor 2: %w", typ, unix.EINVAL)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	key, err := s.newKey()
	if err != nil {
		return nil, err
	}
	w := &Window{space: s, index: key >> tagBits, type2: typ == 2}
	s.keys.Set(w.index, grant{key: key, pd: pd, window: w})
	return w, nil
}

// Key is the window's first R_Key. Each bind chooses a new low byte.
func (w *Window) Key() uint32 { return w.index << tagBits }

// Revoke frees the window. Accesses that were checked before may still be under way.
func (w *Window) Revoke() {
	s := w.space
	s.mu.Lock()
	defer s.mu.Unlock()
	if g := s.keys.Get(w.index); g != nil && g.window == w {
		s.rebind(g, grant{})
		s.keys.Delete(w.index)
	}
}

// rebind replaces a window's grant, with mu held.
func (s *Space) rebind(old *grant, next grant) {
	if old.region != nil {
		old.region.windows--
	}
	if next.region != nil {
		next.region.windows++
	}
	next.pd, next.window = old.pd, old.window
	s.keys.Set(old.window.index, next)
}

// Bind carries out a bind that was posted on a QP.
func (s *Space) Bind(pd, qpn uint32, args abi.BindArgs) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	old := s.keys.Get(args.WindowKey >> tagBits)
	zeroBased := args.Access&rdma.AccessZeroBased != 0
	switch {
	case old == nil || old.window == nil:
		return badWindow("bind", args.WindowKey, "no window has this key")
	case old.pd != pd:
		return badWindow("bind", args.WindowKey, "the window is of another protection domain than the QP")
	case old.window.type2 && old.region != nil:
		return badWindow("bind", args.WindowKey, "a type 2 window must be invalidated before it is bound again")
	case old.window.type2 && args.Length == 0:
		return badWindow("bind", args.WindowKey, "a type 2 window cannot be empty")
	case !old.window.type2 && zeroBased:
		return badWindow("bind", args.WindowKey, "a type 1 window cannot be zero-based")
	}
	next := grant{key: old.window.Key() | args.NewKey&tagMask}
	if args.Length > 0 {
		need := rdma.AccessMWBind
		if args.Access&remoteChanges != 0 {
			need |= rdma.AccessLocalWrite
		}
		span, err := s.Local(pd, args.RegionKey, args.Addr, int(args.Length), need)
		if err != nil {
			return s.Explain(err, cause.Cause{Op: "a window bind", Key: args.RegionKey, Range: cause.Range{Start: args.Addr, Length: args.Length}}, need)
		}
		next.region, next.addr, next.length = span.grant.region, span.addr, args.Length
		next.access = args.Access & (remoteChanges | rdma.AccessRemoteRead | rdma.AccessFlushGlobal)
		if !zeroBased {
			next.iova = args.Addr
		}
		if old.window.type2 {
			next.qpn = qpn
		}
	}
	s.rebind(old, next)
	return nil
}

// Invalidate unbinds a type 2 window. Its owner and a peer alike can do so only on the QP that it is bound to.
func (s *Space) Invalidate(pd, qpn, key uint32) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	g := s.keys.Get(key >> tagBits)
	switch {
	case g == nil || g.key != key:
		return badWindow("invalidate", key, "no window has this key")
	case g.window == nil || !g.window.type2 || g.region == nil:
		return badWindow("invalidate", key, "only the key of a bound type 2 window can be invalidated")
	case g.pd != pd || qpn != g.qpn:
		return badWindow("invalidate", key, fmt.Sprintf("the window is bound to QP %d, and only that QP can invalidate it", g.qpn))
	}
	s.rebind(g, grant{key: key})
	return nil
}

func badWindow(operation string, key uint32, reason string) error {
	return &cause.Cause{Kind: cause.BadWindow, Key: key, Text: fmt.Sprintf("cannot %s R_Key %#x: %s", operation, key, reason)}
}
