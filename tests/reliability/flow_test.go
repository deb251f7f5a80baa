// Package reliability_test holds live nodes to their promises under loss, congestion, scale,
// failures and careless clients. Most tests have a full-length twin in soak_test.go.
package reliability_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

func TestMain(m *testing.M) { testnet.Main(m) }

const allAccess = verbs.AccessLocalWrite | verbs.AccessRemoteWrite | verbs.AccessRemoteRead | verbs.AccessRemoteAtomic

// must is for set-up that has no reason to fail. The lab's janitor cleans up after the panic.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func patience(t testnet.T) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), testnet.Patience)
	t.Cleanup(cancel)
	return ctx
}

func random(seed byte, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b)
	return b
}

// open makes a new client of a host's node.
func open(t testnet.T, h *testnet.Host) *verbs.PD {
	t.Helper()
	node, err := verbs.OpenNode(h.RunDir)
	testnet.Check(t, err)
	t.Cleanup(func() { _ = node.Close() }) // the daemon may have been killed
	return must(must(node.Open("")).AllocPD())
}

// connect makes a QP in each domain, and joins the two.
func connect(t testnet.T, a, b *verbs.PD) (qa, qb *verbs.QP) {
	t.Helper()
	qa, qb = must(a.CreateQP(verbs.QPConfig{})), must(b.CreateQP(verbs.QPConfig{}))
	join(t, qa, qb)
	return qa, qb
}

func join(t testnet.T, a, b *verbs.QP) {
	t.Helper()
	testnet.Check(t, a.Connect(must(b.Endpoint())))
	testnet.Check(t, b.Connect(must(a.Endpoint())))
}

// do posts one request, and waits for it.
func do(ctx context.Context, qp *verbs.QP, wr verbs.SendWR) error {
	if err := qp.PostSend(wr); err != nil {
		return err
	}
	_, err := qp.SendCQ().Next(ctx)
	return err
}

// expectNoLeak waits until a node holds nothing for anyone, and no more descriptors than it did.
func expectNoLeak(t *testing.T, n *testnet.Node, descriptors int) {
	t.Helper()
	n.Until("the node to free its clients' objects and descriptors", func() bool {
		return len(must(n.Admin.Resources(t.Context(), admin.Filter{}))) == 0 &&
			len(must(n.Admin.QPs(t.Context(), admin.Filter{}))) == 0 && n.Usage().Descriptors <= descriptors
	})
}

// errWrong marks a transfer that went wrong, as opposed to one that failed and said so.
var errWrong = errors.New("wrong result")

const (
	flowWindow  = 16
	flowMaxSize = 40 << 10
)

// flowSource is what both ends of every flow take their messages from.
var flowSource = random(1, 1<<20)

// A flow mixes SENDs, WRITEs, READs and atomics from one QP to another, and checks each of them:
// its data is in place when it completes, it completes once and in order, and it runs once.
type flow struct {
	from, to         *verbs.QP
	fromSource       *verbs.Region
	toSource         *verbs.Region
	fromSlots        *verbs.Region
	toSlots, counter *verbs.Region
	rng              *rand.Rand
	added            uint64
	done             atomic.Uint64 // messages; it also numbers them
}

// newFlow gives each end shared memory for one direction and private memory for the other.
func newFlow(t testnet.T, a, b *testnet.Host) *flow {
	t.Helper()
	from, to := open(t, a), open(t, b)
	f := &flow{
		fromSource: must(from.Alloc(len(flowSource), allAccess)),
		toSource:   must(to.Register(flowSource, verbs.AccessRemoteRead)),
		fromSlots:  must(from.Register(make([]byte, flowWindow*flowMaxSize), allAccess)),
		toSlots:    must(to.Alloc(flowWindow*flowMaxSize, allAccess)),
		counter:    must(to.Alloc(8, allAccess)),
		rng:        rand.New(rand.NewPCG(1, 2)),
	}
	copy(f.fromSource.Bytes(), flowSource)
	f.from, f.to = connect(t, from, to)
	return f
}

func (f *flow) close() {
	_ = f.from.PD().Device().Close()
	_ = f.to.PD().Device().Close()
}

// A message is a request, and what must be true once it has completed.
type message struct {
	wr        verbs.SendWR
	got, want []byte
	received  bool // it completes a receive too
}

func (f *flow) message(id uint64) message {
	size := f.rng.IntN(flowMaxSize >> f.rng.IntN(8))
	at, slot := f.rng.IntN(len(flowSource)-size), int(id%flowWindow)*flowMaxSize
	m := message{
		wr:  verbs.SendWR{ID: id, Imm: uint32(id), Local: f.fromSource.SGE(at, size), Remote: f.toSlots.Remote(slot)},
		got: f.toSlots.Bytes()[slot:][:size], want: flowSource[at:][:size],
	}
	m.wr.Op = []verbs.Op{verbs.OpSendImm, verbs.OpWriteImm, verbs.OpWrite, verbs.OpRead, verbs.OpFetchAdd}[f.rng.IntN(5)]
	switch m.wr.Op {
	case verbs.OpRead:
		m.wr.Local, m.wr.Remote, m.got = f.fromSlots.SGE(slot, size), f.toSource.Remote(at), f.fromSlots.Bytes()[slot:][:size]
	case verbs.OpFetchAdd:
		m.wr.Local, m.wr.Remote, m.wr.Value = f.fromSlots.SGE(slot, 8), f.counter.Remote(0), 1
		m.got, m.want = f.fromSlots.Bytes()[slot:][:8], binary.NativeEndian.AppendUint64(nil, f.added)
		f.added++
	default:
		m.received = m.wr.Op != verbs.OpWrite
	}
	clear(m.got)
	return m
}

// step moves one window of messages.
func (f *flow) step(ctx context.Context) error {
	var window []message
	var chain []verbs.SendWR
	for i := range uint64(flowWindow) {
		m := f.message(f.done.Load() + i)
		if m.received {
			if err := f.to.PostRecv(verbs.RecvWR{ID: m.wr.ID, Local: f.toSlots.SGE(int(i)*flowMaxSize, flowMaxSize)}); err != nil {
				return err
			}
		}
		window, chain = append(window, m), append(chain, m.wr)
	}
	if err := f.from.PostSend(chain...); err != nil {
		return err
	}
	for _, m := range window {
		c, err := f.from.SendCQ().Next(ctx)
		if err != nil {
			return err
		}
		if c.ID != m.wr.ID || !bytes.Equal(m.got, m.want) {
			return fmt.Errorf("%w: request %d (%v of %d bytes) completed as %d, or its data differs", errWrong, m.wr.ID, m.wr.Op, len(m.want), c.ID)
		}
		if !m.received {
			continue
		}
		c, err = f.to.RecvCQ().Next(ctx)
		if err != nil {
			return err
		}
		if c.ID != m.wr.ID || c.Imm != m.wr.Imm || c.Length != len(m.want) {
			return fmt.Errorf("%w: request %d (%v of %d bytes) was received as %+v", errWrong, m.wr.ID, m.wr.Op, len(m.want), c)
		}
	}
	f.done.Add(flowWindow)
	return nil
}

// stroll is step for a bystander, which must leave some CPU for what the test is about.
func (f *flow) stroll(ctx context.Context) error {
	time.Sleep(2 * time.Millisecond)
	return f.step(ctx)
}

// run moves at least that many messages.
func (f *flow) run(t testnet.T, messages int) {
	t.Helper()
	for range (messages + flowWindow - 1) / flowWindow {
		testnet.Check(t, f.step(patience(t)))
	}
}

// A background is a step that is repeated until it fails or is stopped.
type background struct {
	t     *testing.T
	steps atomic.Int64
	ended chan struct{}
	err   error
	stop  func() // fails the test if a step has failed
}

func repeat(t *testing.T, step func(context.Context) error) *background {
	ctx, cancel := context.WithCancel(context.Background())
	b := &background{t: t, ended: make(chan struct{})}
	go func() {
		defer close(b.ended)
		for b.err == nil {
			b.err = step(ctx)
			if b.err == nil {
				b.steps.Add(1)
				b.err = ctx.Err()
			}
		}
	}()
	b.stop = sync.OnceFunc(func() {
		cancel()
		<-b.ended
		if !errors.Is(b.err, context.Canceled) {
			t.Errorf("after %d steps in the background: %v", b.steps.Load(), b.err)
		}
	})
	t.Cleanup(b.stop)
	return b
}

func (b *background) hasEnded() bool {
	select {
	case <-b.ended:
		return true
	default:
		return false
	}
}

// advance waits for n more steps.
func (b *background) advance(n int64) {
	b.t.Helper()
	goal := b.steps.Load() + n
	testnet.Eventually(b.t, "the transfer to go on", func() bool { return b.steps.Load() >= goal || b.hasEnded() })
	if b.hasEnded() {
		b.t.FailNow() // stop says why
	}
}

// failure waits for a step to fail, and returns its error in place of failing the test.
func (b *background) failure() error {
	b.t.Helper()
	testnet.Eventually(b.t, "the transfer to fail", b.hasEnded)
	err := b.err
	b.err = context.Canceled
	return err
}

const bulkSize = 64 << 10

// bulk returns a step that completes one WRITE of bulkSize, with depth of them in flight.
func bulk(t *testing.T, qp *verbs.QP, to verbs.Remote, depth int) func(context.Context) error {
	t.Helper()
	return bulkOf(t, verbs.OpWrite, qp, to, depth)
}

func bulkOf(t *testing.T, op verbs.Op, qp *verbs.QP, to verbs.Remote, depth int) func(context.Context) error {
	t.Helper()
	wr := verbs.SendWR{Op: op, Local: must(qp.PD().Alloc(bulkSize, allAccess)).SGE(0, bulkSize), Remote: to}
	for range depth - 1 {
		testnet.Check(t, qp.PostSend(wr))
	}
	return func(ctx context.Context) error { return do(ctx, qp, wr) }
}

// startBulk starts a stream of WRITEs between two new clients.
func startBulk(t *testing.T, a, b *testnet.Host) *background {
	t.Helper()
	from, to := connect(t, open(t, a), open(t, b))
	return repeat(t, bulk(t, from, must(to.PD().Alloc(bulkSize, allAccess)).Remote(0), 16))
}
