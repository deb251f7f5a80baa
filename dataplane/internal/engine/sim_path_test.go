package engine

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// Bulk transfers over long, lossy and disorderly paths, in simulated time.

const (
	bulkBytes = 64 << 10
	// linkFrameTime makes a link of 400 Mbit/s, of which 100 ms hold five times a short path's window.
	linkFrameTime = 20 * time.Microsecond
)

// transfer keeps a QP's send queue full of one request.
type transfer struct {
	from    *end
	request *message
	target  []byte
	posted  int
}

// newTransfer moves data from the first host to the second.
func newTransfer(x, y *program, opcode rdma.WROpcode) *transfer {
	return newTransferOf(x, y, opcode, bulkBytes, transport.MaxRdAtomic)
}

func newTransferOf(x, y *program, opcode rdma.WROpcode, length int, rdAtomic uint8) *transfer {
	if opcode == rdma.WRRead {
		x, y = y, x
	}
	local, remote := x.host.alloc(length), y.host.alloc(length)
	a, b := connect(x, y, shape{kind: rdma.QPTypeRC, mtu: rdma.MTU1024, psn: wire.Mask24 - 5000, depth: 255, rdAtomic: rdAtomic}, 64)
	a.region, b.region, a.stopped, b.stopped = x.register(local), y.register(remote), true, true
	m := &message{opcode: opcode, length: length, pieces: [][]byte{local}}
	m.args.RDMA().Addr = addrOf(remote)
	return &transfer{from: a, request: m, target: remote}
}

func (tr *transfer) packets() int { return (tr.posted - tr.from.sq.Len()) * tr.request.length / 1024 }

// runTransfers returns each one's share of the link's rate.
func (w *world) runTransfers(t *testing.T, d Time, transfers ...*transfer) (shares []float64) {
	t.Helper()
	for _, tr := range transfers {
		shares = append(shares, -float64(tr.packets()))
	}
	for end := w.now + d; w.now < end && w.err == nil; w.run(time.Millisecond) {
		for _, tr := range transfers {
			for tr.from.postSend(tr.request) {
				tr.posted++
			}
		}
	}
	if w.err != nil {
		t.Fatal(w.err)
	}
	for i, tr := range transfers {
		shares[i] = (shares[i] + float64(tr.packets())) / float64(d/linkFrameTime)
	}
	return shares
}

func (w *world) count(c transport.Counter) (sum int) {
	for _, h := range w.hosts {
		for _, n := range h.nodes {
			sum += int(n.engine.counters[c])
		}
	}
	return sum
}

func newPath(t *testing.T, c conditions) (w *world, x, y *program) {
	c.engines, c.quantum, c.window, c.txRing = max(c.engines, 1), 128, 1024, 4096
	c.frameTime = linkFrameTime
	if c.bottleneck.frames > 0 {
		c.frameTime, c.bottleneck.frameTime = linkFrameTime/10, linkFrameTime
	}
	w = newWorld(rand.New(rand.NewPCG(1, 1)), c, plant{})
	t.Cleanup(w.close)
	return w, w.hosts[0].newProgram(true), w.hosts[1].newProgram(true)
}

func TestBulkOnPaths(t *testing.T) {
	for name, c := range map[string]struct {
		conditions
		share float64 // of the link's rate, at least
	}{
		"50 ms":                {conditions{delay: 50 * ms}, 0.9},
		"10 ms to rxe":         {conditions{delay: 10 * ms, stack: rxe}, 0.9},
		"10 ms, reordered":     {conditions{delay: 10 * ms, jitter: ms}, 0.9},
		"short, reordered":     {conditions{reordering: 0.05}, 0.9},
		"short, 1% loss":       {conditions{loss: 0.01}, 0.9},
		"short, 10% loss":      {conditions{loss: 0.1}, 0.2},
		"1 ms, 1% loss":        {conditions{delay: ms, loss: 0.01}, 0.5},
		"10 ms, a short queue": {conditions{delay: 10 * ms, bottleneck: bottleneck{frames: 256}}, 0.6},
		"short, a short queue": {conditions{bottleneck: bottleneck{frames: 64}}, 0.9},
	} {
		for what, opcode := range bulkOpcodes {
			t.Run(name+"/"+what, func(t *testing.T) {
				w, x, y := newPath(t, c.conditions)
				tr := newTransfer(x, y, opcode)
				length := 100*ms + 10*c.delay
				w.runTransfers(t, 2*length, tr)
				timeouts := w.count(transport.Timeouts) // those before the round trip was known
				if c.loss > 0 {
					length = time.Second + 7000*c.delay // so that the figure does not hang on a few losses
				}
				share := w.runTransfers(t, length, tr)[0]
				w.run(time.Second + length)
				copies := float64(w.hosts[1].nodes[0].engine.counters[transport.ReceivedBytes]) / 1024 / float64(tr.packets())
				timeouts = w.count(transport.Timeouts) - timeouts
				t.Logf("%.2f of the link; each byte arrived %.3f times; %d timeouts", share, copies, timeouts)
				if share < c.share || copies > 1.02 || timeouts > 0 {
					t.Errorf("want %g, at most 1.02, and none", c.share)
				}
			})
		}
	}
}

var bulkOpcodes = map[string]rdma.WROpcode{"WRITE": rdma.WRWrite, "READ": rdma.WRRead}

// The path is found anew while the transfer runs, and the transfer's own queue is never taken for it.
func TestWindowFollowsAChangingPath(t *testing.T) {
	w, x, y := newPath(t, conditions{})
	tr := newTransfer(x, y, rdma.WRWrite)
	w.runTransfers(t, 3*time.Second, tr)
	if window := tr.from.qp.transport.Status().Window; window > w.window {
		t.Errorf("the window is %d on a short path", window)
	}
	w.delay = 25 * time.Millisecond
	w.runTransfers(t, 3*time.Second, tr)
	if share := w.runTransfers(t, 500*time.Millisecond, tr)[0]; share < 0.9 {
		t.Errorf("%.2f of the link after its delay has grown", share)
	}
}

// Only between roced peers do the parts of a READ count as one against max_rd_atomic.
func TestLongREADsFillALongPath(t *testing.T) {
	for stack, want := range map[stack][2]float64{roced: {0.6, 1}, nic: {0.1, 0.35}} {
		w, x, y := newPath(t, conditions{delay: 10 * time.Millisecond, stack: stack})
		tr := newTransferOf(x, y, rdma.WRRead, 4<<20, 1)
		w.runTransfers(t, 300*time.Millisecond, tr)
		if share := w.runTransfers(t, time.Second, tr)[0]; share < want[0] || share > want[1] {
			t.Errorf("stack %d: %.2f of the link, want %v", stack, share, want)
		}
	}
}

// A receiver that stalls loses more at once than one report can tell of.
func TestRecoveryFromALongOutage(t *testing.T) {
	for what, opcode := range bulkOpcodes {
		w, x, y := newPath(t, conditions{delay: 50 * time.Millisecond})
		w.frameTime /= 4
		tr := newTransfer(x, y, opcode)
		w.runTransfers(t, time.Second, tr)
		for range 3 {
			w.loss = 1
			w.runTransfers(t, 10*time.Millisecond, tr)
			w.loss = 0
			w.runTransfers(t, 25*time.Millisecond, tr)
		}
		timeouts := w.count(transport.Timeouts)
		w.runTransfers(t, 600*time.Millisecond, tr)
		share := w.runTransfers(t, 200*time.Millisecond, tr)[0] / 4
		t.Logf("%s: %.2f of the link afterwards", what, share)
		if share < 0.15 || w.count(transport.Timeouts) > timeouts {
			t.Errorf("%s: want 0.15, and no timeout", what)
		}
	}
}

func TestIncastIsFair(t *testing.T) {
	w, _, y := newPath(t, conditions{bottleneck: bottleneck{frames: 64}})
	var transfers []*transfer
	for range 8 {
		transfers = append(transfers, newTransfer(w.hosts[0].newProgram(true), y, rdma.WRWrite))
	}
	w.runTransfers(t, 200*time.Millisecond, transfers...)
	var sum, squares float64
	shares := w.runTransfers(t, time.Second, transfers...)
	for _, share := range shares {
		sum, squares = sum+share, squares+share*share
	}
	fairness := sum * sum / squares / float64(len(shares))
	t.Logf("%.2f of the bottleneck, fairness %.2f: %.2f", sum, fairness, shares)
	if sum < 0.9 || fairness < 0.9 {
		t.Error("want 0.9 of each")
	}
}

func TestWorkersShareTheCreditOfAPeer(t *testing.T) {
	w, x, y := newPath(t, conditions{engines: 3})
	w.frameTime = 0
	var transfers []*transfer
	for range 24 {
		transfers = append(transfers, newTransfer(x, y, rdma.WRWrite))
	}
	w.runTransfers(t, 10*time.Millisecond, transfers...)
	for range 10 {
		w.runTransfers(t, time.Millisecond, transfers...)
		inFlight := 0
		for _, tr := range transfers {
			inFlight += tr.from.qp.transport.Charged()
		}
		if inFlight < w.window/2 || inFlight > w.window+w.quantum {
			t.Fatalf("%d packets are in flight from three workers, and the peer's ring is for %d", inFlight, w.window)
		}
	}
}
