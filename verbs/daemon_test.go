package verbs_test

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/roced/roced/controlplane"
	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/backend/soft"
	"github.com/roced/roced/internal/settings"
	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// oneDaemon makes a rig whose two sides are on one roced.
func oneDaemon(t *testing.T) (*rig, *testnet.Host, *testnet.Node) {
	host, _ := testnet.Pair(t, testnet.Link{})
	daemon := host.Roced()
	here := place{node: openNode(t, host.RunDir)}
	return newRig(t, here, here), host, daemon
}

func TestNoDaemon(t *testing.T) {
	dir := t.TempDir()
	_, err := verbs.OpenNode(dir)
	if !errors.Is(err, verbs.ErrNoDevice) || !strings.Contains(err.Error(), "no roced serves "+dir) {
		t.Errorf("got %v", err)
	}
}

func TestOpenByInterfaceAndRoute(t *testing.T) {
	r, host, _ := oneDaemon(t)
	want := verbs.DeviceInfo{Name: "rxe_roced0", Interface: "eth0"}
	equal(r, "the devices", fmt.Sprint(must(r.a.node.Devices())(t)), fmt.Sprint([]verbs.DeviceInfo{want}))
	equal(r, "by interface", must(r.a.node.Open("eth0"))(t).Info(), want)
	host.Do(func() {
		equal(r, "by route", must(r.a.node.OpenRoute(host.Addr6.Next()))(t).Info(), want)
		r.fails("no route", second(r.a.node.OpenRoute(host.Addr4.Prev().Prev())), syscall.ENETUNREACH)
	})
}

func TestPortEvents(t *testing.T) {
	r, host, _ := oneDaemon(t)
	host.Run("ip address add 192.0.2.77/24 dev eth0")
	r.event(r.a, verbs.EventAddressChange)
	host.Run("ip link set eth0 down")
	r.event(r.a, verbs.EventPortError)
	equal(r, "active", must(r.a.dev.Port())(t).Active, false)
	host.Run("ip link set eth0 up")
	r.event(r.a, verbs.EventPortActive)
}

func TestDaemonDies(t *testing.T) {
	r, host, daemon := oneDaemon(t)
	e := r.everything()
	waiter := background(func() error { return second(e.cq.Next(r.ctx)) })
	daemon.Signal(syscall.SIGSTOP)
	awaitStop(t, daemon)
	command := background(func() error { return second(e.qp.Query()) })
	daemon.Kill()
	r.fails("a wait", <-waiter, verbs.ErrDeviceLost)
	r.fails("a command", <-command, verbs.ErrDeviceLost)
	r.event(r.a, verbs.EventDeviceFatal)
	r.fails("the next event", second(e.dev.NextEvent(r.ctx)), verbs.ErrDeviceLost)
	for what, err := range e.use() {
		r.fails(what, err, verbs.ErrDeviceLost)
	}
	r.ok(errors.Join(e.close()...))

	host.Roced()
	again := place{node: r.a.node}
	testInline(newRig(t, again, again))
}

func awaitStop(t *testing.T, daemon *testnet.Node) {
	testnet.Eventually(t, "every thread of roced to stop", func() bool {
		threads := must(os.ReadDir(fmt.Sprintf("/proc/%d/task", daemon.PID)))(t)
		for _, thread := range threads {
			if stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%s/stat", daemon.PID, thread.Name())); !strings.Contains(string(stat), ") T ") {
				return false
			}
		}
		return true
	})
}

// A stopped worker looks awake once it has been woken, however long the test takes.
func TestPostsWakeTheWorkerOnce(t *testing.T) {
	r, _, daemon := oneDaemon(t)
	a, _ := r.pair()
	daemon.Signal(syscall.SIGSTOP)
	defer daemon.Signal(syscall.SIGCONT)
	awaitStop(t, daemon)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	writes := func() int {
		io := must(os.ReadFile("/proc/thread-self/io"))(t)
		return must(strconv.Atoi(regexp.MustCompile(`syscw: (\d+)`).FindStringSubmatch(string(io))[1]))(t)
	}
	before := writes()
	for id := range uint64(100) {
		r.ok(a.PostSend(verbs.SendWR{ID: id, Op: verbs.OpWrite}))
	}
	if n := writes() - before; n > 1 {
		t.Errorf("100 posts made %d writes", n)
	}
	daemon.Signal(syscall.SIGCONT)
	r.inOrder(a.SendCQ(), 0, 100)
}

// countingNode is an embedded node that counts its steps. A post makes one for each doorbell.
type countingNode struct {
	*controlplane.Node
	engine controlplane.Engine
	steps  atomic.Int32
}

func (c *countingNode) Engine(string) soft.Engine { return c }
func (c *countingNode) Release()                  { c.engine.Release() }

func (c *countingNode) Drive() {
	c.steps.Add(1)
	c.engine.Drive()
}

func TestChainRingsOneDoorbell(t *testing.T) {
	host, _ := testnet.Pair(t, testnet.Link{})
	config := settings.DefaultNode()
	config.Embedded, config.Links = true, []settings.Link{settings.DefaultLink("eth0")}
	counter := new(countingNode)
	host.Do(func() { counter.Node = must(controlplane.Start(config))(t) })
	counter.engine = counter.Node.Engine("rxe_roced0")
	here := place{node: new(verbs.Node)}
	backend.Attach(here.node, counter.Close, &soft.Provider{Embedded: counter})
	t.Cleanup(func() { testnet.Check(t, here.node.Close()) })

	r := newRig(t, here, here)
	a, b := r.pair(smallQueues)
	for first := 0; first < 40; first += 5 { // half of these chains wrap the ring of 8 slots
		sends, receives := numbered(first, 5)
		r.ok(b.PostRecv(receives...))
		counter.steps.Store(0)
		r.ok(a.PostSend(sends...))
		equal(r, "doorbells", counter.steps.Load(), 1)
		r.inOrder(a.SendCQ(), first, 5)
	}
}

func TestNothingLeaks(t *testing.T) {
	r, _, _ := oneDaemon(t)
	count := func() (descriptors, mappings int) {
		return len(must(os.ReadDir("/proc/self/fd"))(t)), strings.Count(string(must(os.ReadFile("/proc/self/maps"))(t)), "/memfd:")
	}
	descriptors, mappings := count()
	for range 20 {
		r.a.dev = must(r.a.node.Open(""))(t)
		r.a.pd, r.b.pd = must(r.a.dev.AllocPD())(t), must(r.a.dev.AllocPD())(t)
		r.ok(r.everything().dev.Close())
	}
	if d, m := count(); d > descriptors || m > mappings {
		t.Errorf("descriptors went from %d to %d, and shared mappings from %d to %d", descriptors, d, mappings, m)
	}
}

// BenchmarkPost measures the client's share of a 64-byte WRITE, and then the whole node's.
func BenchmarkPost(b *testing.B) {
	pd := must(must(verbs.Open(""))(b).AllocPD())(b)
	defer pd.Device().Close()
	config := verbs.QPConfig{Caps: verbs.QPCaps{MaxSendWR: 1023, MaxInline: 1}}
	qp, peer, mem := must(pd.CreateQP(config))(b), must(pd.CreateQP(config))(b), must(pd.Alloc(128, anyAccess))(b)
	testnet.Check(b, errors.Join(qp.Connect(must(peer.Endpoint())(b)), peer.Connect(must(qp.Endpoint())(b))))
	chain := make([]verbs.SendWR, 1000)
	for i := range chain {
		chain[i] = verbs.SendWR{Op: verbs.OpWrite, Flags: verbs.Unsignaled, Local: mem.SGE(0, 64), Remote: mem.Remote(64)}
	}
	chain[len(chain)-1].Flags = 0
	var posting time.Duration
	for b.Loop() {
		start := time.Now()
		testnet.Check(b, qp.PostSend(chain...))
		posting += time.Since(start)
		must(qp.SendCQ().Next(b.Context()))(b)
	}
	b.ReportMetric(float64(posting)/float64(b.N*len(chain)), "ns/post")
	b.ReportMetric(float64(b.Elapsed())/float64(b.N*len(chain)), "ns/message")
}
