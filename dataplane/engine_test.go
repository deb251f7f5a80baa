package dataplane

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"net"
	"net/netip"
	"os"
	"runtime"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/linkmode"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
	"github.com/roced/roced/tests/testnet"
)

func TestMain(m *testing.M) { testnet.Main(m) }

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(err error) { must(0, err) }

const (
	testDepth  = 1023
	testAccess = rdma.AccessLocalWrite | rdma.AccessRemoteWrite | rdma.AccessRemoteRead
)

// end is a client with one RC QP, which works its rings as a provider does.
type end struct {
	dev    *Device
	addr   netip.Addr
	client *Client
	qp     *QP
	peer   *end
	rq, cq abi.Ring
	buf    []byte
	key    uint32
	old    bool // it does not follow its QP to another worker
}

func (e *end) start() uint64 { return uint64(uintptr(unsafe.Pointer(&e.buf[0]))) }

func newEnd(t testing.TB, dev *Device, addr netip.Addr, mapped bool) *end {
	cfg := ClientConfig{Local: mapped}
	if !mapped {
		cfg.Mem, cfg.Maps = must(os.OpenFile("/proc/self/mem", os.O_RDWR, 0)), must(os.Open("/proc/self/maps"))
	}
	e := &end{dev: dev, addr: addr, client: must(dev.NewClient(cfg))}
	e.buf = must(unix.Mmap(-1, 0, 64<<10, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	t.Cleanup(func() {
		e.client.Close()
		check(unix.Munmap(e.buf))
	})
	e.key = must(e.client.Register(RegionSpec{Addr: e.start(), IOVA: e.start(), Length: uint64(len(e.buf)), Access: testAccess})).Key()
	cq := must(e.client.CreateCQ(CQSpec{Depth: 2 * testDepth}))
	e.qp = must(e.client.CreateQP(QPSpec{Type: rdma.QPTypeRC, SendCQ: cq, RecvCQ: cq, Caps: rdma.QPCaps{MaxSendWR: testDepth, MaxRecvWR: testDepth, MaxRecvSGE: 1}}))
	open := func(m Mapping) abi.Ring { return must(abi.OpenRing(e.client.rings.bytes(m))) }
	e.rq, e.cq = open(e.qp.RecvMapping()), open(cq.Mapping())
	return e
}

func (e *end) connect(peer *end) {
	e.peer = peer
	a := rdma.QPAttr{
		State: rdma.QPInit, Port: 1, Access: testAccess, Address: rdma.Address{Src: e.addr, Dst: peer.addr}, PathMTU: rdma.MTU1024,
		DestQP: peer.qp.Number(), Timeout: 18, RetryCount: 7, RNRRetry: 7, MinRNRTimer: 1, MaxRdAtomic: 16, MaxDestRdAtomic: 16,
	}
	check(e.qp.Modify(a, rdma.AttrState|rdma.AttrPKeyIndex|rdma.AttrPort|rdma.AttrAccess))
	a.State = rdma.QPRTR
	check(e.qp.Modify(a, rdma.AttrState|rdma.AttrAV|rdma.AttrPathMTU|rdma.AttrDestQP|rdma.AttrRQPSN|rdma.AttrMaxDestRdAtomic|rdma.AttrMinRNRTimer))
	a.State = rdma.QPRTS
	check(e.qp.Modify(a, rdma.AttrState|rdma.AttrSQPSN|rdma.AttrTimeout|rdma.AttrRetryCount|rdma.AttrRNRRetry|rdma.AttrMaxRdAtomic))
}

// linkedPair connects two devices across a veth pair.
func linkedPair(t testing.TB, mode linkmode.Mode, workers int, mapped bool) (a, b *end) {
	return linkedPairWith(t, Config{Mode: mode, Workers: workers}, mapped)
}

func linkedPairWith(t testing.TB, cfg Config, mapped bool) (a, b *end) {
	hostA, hostB := testnet.Pair(t, testnet.Link{})
	open := func(h, other *testnet.Host) *end {
		var dev *Device
		h.Do(func() {
			link := must(net.InterfaceByName("eth0"))
			hop := wire.NextHop{SrcMAC: [6]byte(h.MAC), DstMAC: [6]byte(other.MAC), Index: link.Index}
			cfg.Interface, cfg.Index, cfg.MTU, cfg.Driven = link.Name, link.Index, link.MTU, true
			cfg.Resolve = func(_, _ netip.Addr) (wire.NextHop, error) { return hop, nil }
			dev = must(Open(cfg))
			check(dev.SetAddresses([]netip.Addr{h.Addr4}))
		})
		t.Cleanup(func() { check(dev.Close()) })
		newEnd(t, dev, h.Addr4, true) // so that the next QP is not on the worker that has the RX queue
		return newEnd(t, dev, h.Addr4, mapped)
	}
	a, b = open(hostA, hostB), open(hostB, hostA)
	a.connect(b)
	b.connect(a)
	return a, b
}

// post publishes count requests with one doorbell. The last may be signalled.
func (e *end) post(op rdma.WROpcode, size, count int, last rdma.SendFlags) {
	head, _ := e.qp.sq.Reserve()
	for n := range uint32(count) {
		slot := e.qp.sq.Slot(head + n)
		w := slot.Send()
		w.Opcode, w.Flags, w.Length, w.NumSGE = op, 0, uint32(size), 1
		*w.Args.RDMA() = abi.RDMAArgs{Addr: e.peer.start(), RKey: e.peer.key}
		slot.SendSGEs()[0] = rdma.SGE{Addr: e.start(), Length: uint32(size), LKey: e.key}
	}
	e.qp.sq.Slot(head + uint32(count-1)).Send().Flags = last
	e.qp.sq.SetProducer(head + uint32(count))
	handle := e.qp.Handle()
	if !e.old {
		handle = e.qp.sq.Handle(handle)
	}
	if worker, wake := e.client.doorbells.Ring(handle); wake {
		must(unix.Write(e.client.WakeFDs()[worker], binary.NativeEndian.AppendUint64(make([]byte, 0, 8), 1)))
	}
}

func (e *end) postRecvs() {
	head, free := e.rq.Reserve()
	for n := range uint32(free) {
		slot := e.rq.Slot(head + n)
		slot.Recv().NumSGE, slot.RecvSGEs()[0] = 1, rdma.SGE{Addr: e.start(), Length: uint32(len(e.buf)), LKey: e.key}
	}
	e.rq.SetProducer(head + uint32(free))
}

// await takes count completions. It calls idle while there are none.
func (e *end) await(t testing.TB, count int, idle func()) {
	for end := time.Now().Add(time.Minute); count > 0; {
		tail, ready := e.cq.Peek()
		if ready == 0 {
			idle()
			if time.Now().After(end) {
				t.Fatalf("%d completions are missing: %+v", count, e.qp.Status())
			}
			continue
		}
		if wc := e.cq.Slot(tail).WC(); wc.Status != rdma.WCSuccess {
			t.Fatalf("%v: %s", wc.Status, e.qp.Status().LastError)
		}
		e.cq.SetConsumer(tail + 1)
		count--
	}
}

func nap() { time.Sleep(50 * time.Microsecond) }

func (d *Device) counter(c transport.Counter) uint64 { return d.Counters()[c].Value }

func TestNoAllocationPerPacket(t *testing.T) {
	for _, mode := range []linkmode.Mode{linkmode.Native, linkmode.Generic, linkmode.Off} {
		for _, mapped := range []bool{true, false} {
			t.Run(fmt.Sprint(mode, "/mapped=", mapped), func(t *testing.T) {
				a, b := linkedPair(t, mode, 2, mapped)
				copy(a.buf, bytes.Repeat([]byte("roced"), len(a.buf)/5))
				traffic := func(rounds int) {
					for range rounds {
						b.postRecvs()
						a.post(rdma.WRSend, 64, 500, 0)
						a.post(rdma.WRWrite, len(a.buf), 8, 0)
						a.post(rdma.WRRead, len(a.buf), 8, rdma.SendSignaled)
						a.await(t, 1, nap)
						b.await(t, 500, nap)
					}
				}
				traffic(10) // queues grow to their working size
				both := func(c transport.Counter) uint64 { return a.dev.counter(c) + b.dev.counter(c) }
				// The count is the whole process's. One allocation for each message or train would be over 600 in every
				// run. A busy machine adds some to a run in which it holds up a copy, or lets a longer queue form.
				var packets, allocations uint64 = 0, math.MaxUint64
				for run := 0; run < 5 && allocations > 200; run++ {
					var before, after runtime.MemStats
					packets = both(transport.SentPackets)
					runtime.ReadMemStats(&before)
					traffic(40)
					runtime.ReadMemStats(&after)
					packets, allocations = both(transport.SentPackets)-packets, after.Mallocs-before.Mallocs
				}
				t.Logf("%d allocations for %d packets", allocations, packets)
				pooled := testnet.Race && !mapped // under the race detector a sync.Pool drops items by chance, and copies use one
				if allocations > 200 && !pooled || packets < 60_000 {
					t.Error("too many allocations, or too few packets")
				}
				if !bytes.Equal(a.buf, b.buf) || b.buf[100] == 0 {
					t.Error("the data did not arrive")
				}
			})
		}
	}
}

// BenchmarkDoorbell shows what one doorbell for each batch saves, from the
// client to the port: 64-byte WRITEs leave 32 at a time, or one by one.
// One goroutine drives both ends, so the time is that of both.
func BenchmarkDoorbell(b *testing.B) {
	for _, mode := range []linkmode.Mode{linkmode.Native, linkmode.Generic} {
		for _, batch := range []int{32, 1} {
			b.Run(fmt.Sprint(mode, "/batch=", batch), func(b *testing.B) {
				x, y := linkedPair(b, mode, 1, true)
				drive := func() {
					y.dev.Drive()
					x.dev.Drive()
				}
				for b.Loop() {
					for left := 32 - batch; left >= 0; left -= batch {
						last := rdma.SendFlags(0)
						if left == 0 {
							last = rdma.SendSignaled
						}
						x.post(rdma.WRWrite, 64, batch, last)
						x.dev.Drive()
					}
					x.await(b, 1, drive)
				}
				b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(32*b.N), "ns/message")
			})
		}
	}
}
