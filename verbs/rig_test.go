package verbs_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

const (
	anyAccess = verbs.AccessLocalWrite | verbs.AccessRemoteWrite | verbs.AccessRemoteRead | verbs.AccessRemoteAtomic
	// aWhile is how long a test watches for something that must not happen.
	aWhile = 30 * time.Millisecond
)

// must(f())(t) is f's value, and fails the test on f's error.
func must[T any](v T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		testnet.Check(t, err)
		return v
	}
}

// A rig is a fresh context on each of two devices. In most tests a is the requester.
type rig struct {
	*testing.T
	ctx  context.Context
	a, b side
}

type side struct {
	node *verbs.Node
	dev  *verbs.Device
	pd   *verbs.PD
}

func newRig(t *testing.T, a, b place) *rig {
	open := func(p place) side {
		dev := must(p.node.Open(p.name))(t)
		t.Cleanup(func() {
			if err := dev.Close(); err != nil && !errors.Is(err, verbs.ErrClosed) {
				t.Error(err)
			}
		})
		return side{p.node, dev, must(dev.AllocPD())(t)}
	}
	ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience/4)
	t.Cleanup(cancel)
	return &rig{t, ctx, open(a), open(b)}
}

// rxe says whether kernel rxe stands in for hardware. It has faults of its own.
func (r *rig) rxe() bool {
	info := r.a.dev.Info()
	return info.Hardware && strings.HasPrefix(info.Name, "rxe")
}

// lacks reports whether err says that a NIC lacks a feature, and logs that. On roced it allows no error.
func (r *rig) lacks(feature string, err error) bool {
	r.Helper()
	if r.a.dev.Info().Hardware && errors.Is(err, errors.ErrUnsupported) {
		r.Logf("this NIC has no %s", feature)
		return true
	}
	r.ok(err)
	return false
}

func (r *rig) has(typ verbs.QPType) bool {
	qp, err := r.a.pd.CreateQP(verbs.QPConfig{Type: typ})
	if err == nil {
		err = qp.Close()
	}
	return !r.lacks(typ.String()+" QPs", err)
}

func (r *rig) hasWindows(typ verbs.WindowType) bool {
	window, err := r.a.pd.AllocWindow(typ)
	if err == nil {
		err = window.Close()
	}
	return !r.lacks("memory windows", err)
}

func (r *rig) ok(err error) {
	r.Helper()
	testnet.Check(r, err)
}

func (r *rig) fails(what string, err, want error) {
	r.Helper()
	if !errors.Is(err, want) {
		r.Errorf("%s: got %v, want %v", what, err, want)
	}
}

func equal[T comparable](r *rig, what string, got, want T) {
	r.Helper()
	if got != want {
		r.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}

func (r *rig) same(what string, got, want []byte) {
	r.Helper()
	if !bytes.Equal(got, want) {
		r.Errorf("%s: got %d bytes % .16x, want %d bytes % .16x", what, len(got), got, len(want), want)
	}
}

var noise = rand.NewChaCha8([32]byte{})

// scramble fills b with bytes that no other buffer has.
func scramble(b []byte) []byte {
	_, _ = noise.Read(b)
	return b
}

// region allocates scrambled memory with all the ordinary rights, and any others.
func (r *rig) region(s side, size int, more ...verbs.Access) *verbs.Region {
	r.Helper()
	access := anyAccess
	for _, a := range more {
		access |= a
	}
	region := must(s.pd.Alloc(size, access))(r)
	scramble(region.Bytes())
	return region
}

// pair connects a QP on a to one on b. A second configuration is for b.
func (r *rig) pair(configs ...verbs.QPConfig) (a, b *verbs.QP) {
	r.Helper()
	configs = append(configs, verbs.QPConfig{}, verbs.QPConfig{})
	a, b = must(r.a.pd.CreateQP(configs[0]))(r), must(r.b.pd.CreateQP(configs[1]))(r)
	r.connect(a, b)
	return a, b
}

func (r *rig) connect(a, b *verbs.QP, adjust ...func(*verbs.QPAttr)) {
	r.Helper()
	r.ok(a.Connect(must(b.Endpoint())(r), adjust...))
	r.ok(b.Connect(must(a.Endpoint())(r), adjust...))
}

// addr returns a side's first address of a family, which is global if it has such a one.
func (r *rig) addr(s side, v6 bool) netip.Addr {
	r.Helper()
	addrs := slices.DeleteFunc(must(s.dev.Port())(r).Addrs, func(a netip.Addr) bool { return a.Is6() != v6 })
	if len(addrs) == 0 {
		r.Fatalf("the suite needs an IPv4 and an IPv6 address on %s", s.dev.Info().Interface)
	}
	return addrs[max(0, slices.IndexFunc(addrs, netip.Addr.IsGlobalUnicast))]
}

// next takes a completion that must have succeeded.
func (r *rig) next(cq *verbs.CQ) verbs.Completion {
	r.Helper()
	return must(cq.Next(r.ctx))(r)
}

// try posts a request and returns its outcome.
func (r *rig) try(qp *verbs.QP, wr verbs.SendWR) error {
	r.Helper()
	wr.ID = rand.Uint64()
	r.ok(qp.PostSend(wr))
	c, err := qp.SendCQ().Next(r.ctx)
	if c.ID != wr.ID || c.QP != qp.Number() {
		r.Fatalf("%v %#x on QP %#x: the completion is %+v (%v)", wr.Op, wr.ID, qp.Number(), c, err)
	}
	return err
}

func (r *rig) do(qp *verbs.QP, wr verbs.SendWR) {
	r.Helper()
	if err := r.try(qp, wr); err != nil {
		r.Fatalf("%v: %v", wr.Op, err)
	}
}

func (r *rig) quiet(what string, cq *verbs.CQ) {
	r.Helper()
	ctx, cancel := context.WithTimeout(r.ctx, aWhile)
	defer cancel()
	if c, err := cq.Next(ctx); !errors.Is(err, context.DeadlineExceeded) {
		r.Errorf("%s: got the completion %+v (%v), want none", what, c, err)
	}
}

// event waits for an event of one type, and passes over any others.
func (r *rig) event(s side, typ verbs.EventType) verbs.Event {
	r.Helper()
	for {
		e, err := s.dev.NextEvent(r.ctx)
		if err != nil {
			r.Fatalf("waiting for the event %q: %v", typ, err)
		}
		if e.Type == typ {
			return e
		}
	}
}

// background runs a call that blocks, and gives it time to fall asleep.
func background(call func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- call() }()
	time.Sleep(aWhile)
	return done
}

func second[T any](_ T, err error) error { return err }
