// Package dataplane is the engine: for each link, workers that carry the
// traffic of its QPs between the clients' rings and the port. It is not part of
// roced's Go API: programs use packages verbs and embedded.
//
// Every exported method is safe from any goroutine. Errors wrap the errno that
// the kernel would give. The caller owns the graph of objects: it destroys a
// CQ or an SRQ only after the QPs that use it. Callbacks run on a worker, and
// must neither block nor call this package.
package dataplane

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/ids"
	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// Mode says how packets reach the engine.
type Mode = port.Mode

// The modes.
const (
	ModeAuto    = port.Auto
	ModeNative  = port.Native
	ModeGeneric = port.Generic
	ModeOff     = port.Off
)

// The limits of a queue.
const (
	MaxSGE      = 32
	MaxSRQSGE   = 27
	MaxInline   = 512
	MaxWR       = 1<<20 - 1
	MaxCQE      = 1<<22 - 1
	MaxRdAtomic = transport.MaxRdAtomic

	maxMessage = 1 << 31
)

// Config describes a link.
type Config struct {
	Interface string
	Index     int
	Kind      string // the netlink link type
	MTU       int
	MAC       [6]byte
	Mode      Mode
	Trains    string // "auto", "on" or "off"
	Workers   int    // 0 chooses by the number of CPUs
	CPUs      []int  // worker i is pinned to CPUs[i%len(CPUs)]
	// Driven has the callers of Drive run the engine. A goroutine takes over when they stop.
	Driven     bool
	DSCP       uint8 // for traffic that names no class of its own
	ECN        bool
	MaxMessage uint32 // 0 is 2 GiB
	// Resolve finds a next hop, in bounded time. It is not asked for the link's own addresses.
	Resolve func(src, dst netip.Addr) (NextHop, error)
	// InNamespace, if set, runs a function in the link's network namespace.
	InNamespace func(func() error) error
	// OnMAD, if set, takes the packets for QP 1, on one goroutine off the workers.
	OnMAD func(MAD)
	// OnFirstPacket goes with OnMAD, and is told when a connected QP first hears from its peer. In a flood it may not be.
	OnFirstPacket func(wire.QPN)
	MADRate       int // per second; 0 is 50,000
	Log           *slog.Logger
}

// Info says how a link is served.
type Info struct {
	Backend          string // "xdp" or "socket"
	XDPMode          string
	Trains, ZeroCopy bool
	Queues, Workers  int
	MaxMTU           int // the largest link MTU that works without opening the device again
}

// Device is the engine of one link.
type Device struct {
	cfg     Config
	port    port.Port
	info    port.Info
	workers []*worker
	started time.Time
	pathMTU atomic.Int32
	downs   atomic.Uint64
	mads    chan MAD
	heard   chan wire.QPN
	madPSN  atomic.Uint32
	notes   chan []any // QP failures, logged off the workers
	closed  chan struct{}
	helpers sync.WaitGroup

	qps    *ids.Table[*QP]
	groups atomic.Pointer[map[netip.Addr][]*QP]
	taps   atomic.Pointer[[]*Tap]

	mu     sync.Mutex // guards the changes to the three above, and the fields below
	addrs  []netip.Addr
	routes map[routeKey]*route
}

// Open takes over a link's RoCE traffic. Call it in the link's network namespace.
func Open(cfg Config) (*Device, error) {
	if cfg.Workers == 0 {
		cfg.Workers = min(max(runtime.NumCPU()/4, 1), 4)
	}
	if cfg.Workers < 0 || cfg.Workers > abi.MaxWorkers {
		return nil, fmt.Errorf("%d workers are outside 1 to %d: %w", cfg.Workers, abi.MaxWorkers, unix.EINVAL)
	}
	if cfg.MaxMessage == 0 || cfg.MaxMessage > maxMessage {
		cfg.MaxMessage = maxMessage
	}
	if cfg.Log == nil {
		cfg.Log = slog.New(slog.DiscardHandler)
	}
	p, err := port.Open(port.Config{Interface: cfg.Interface, Index: cfg.Index, Kind: cfg.Kind, MTU: cfg.MTU, Mode: cfg.Mode, Trains: cfg.Trains})
	if err != nil {
		return nil, err
	}
	d := &Device{
		cfg: cfg, port: p, info: p.Info(), started: time.Now(), qps: ids.New[*QP](), routes: map[routeKey]*route{},
		mads: make(chan MAD, madQueue), heard: make(chan wire.QPN, madQueue),
		notes: make(chan []any, 256), closed: make(chan struct{}),
	}
	d.groups.Store(&map[netip.Addr][]*QP{})
	d.SetMTU(cfg.MTU)
	err = errors.Join(p.Steer(wire.GSI, true), p.Steer(wire.Multicast, true))
	for i := 0; i < cfg.Workers && err == nil; i++ {
		var w *worker
		w, err = newWorker(d, i)
		d.workers = append(d.workers, w)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("%s: %w", cfg.Interface, err), d.release())
	}
	if !cfg.Driven {
		raisePriority()
	}
	for _, w := range d.workers {
		w.start()
	}
	if cfg.OnMAD != nil {
		d.helpers.Go(d.deliverMADs)
	}
	d.helpers.Go(d.logFailures)
	return d, nil
}

// Close gives the link back. Close its clients first.
func (d *Device) Close() error {
	for _, w := range d.workers {
		w.stop()
	}
	close(d.closed)
	d.helpers.Wait()
	d.closeTaps()
	return d.release()
}

func (d *Device) release() (err error) {
	for _, w := range d.workers {
		err = errors.Join(err, w.waiter.close())
	}
	return errors.Join(err, d.port.Close())
}

// Info says how the link is served.
func (d *Device) Info() Info {
	info := Info{
		Backend: "xdp", XDPMode: string(d.info.Mode), Trains: d.info.Trains, ZeroCopy: d.info.ZeroCopy,
		Queues: len(d.port.Receivers()), Workers: len(d.workers), MaxMTU: d.info.MaxMTU,
	}
	if d.info.Mode == port.Off {
		info.Backend = "socket"
	}
	return info
}

// PathMTU is the largest path MTU that fits a link MTU, or 0 if none does.
func PathMTU(linkMTU int) rdma.MTU {
	// The longest headers before a full payload are those of a WRITE ONLY with immediate data, over IPv6.
	overhead := wire.IPv6Len + wire.UDPLen + wire.OpWriteOnlyImm.Info().HeaderLen + wire.ICRCLen
	mtu := rdma.MTU4096
	for mtu > 0 && mtu.Bytes()+overhead > linkMTU {
		mtu--
	}
	return mtu
}

// SetMTU follows a change of the link's MTU.
func (d *Device) SetMTU(linkMTU int) {
	d.pathMTU.Store(int32(max(PathMTU(min(linkMTU, d.info.MaxMTU)), rdma.MTU256).Bytes()))
}

// LinkDown counts a loss of the link's carrier.
func (d *Device) LinkDown() { d.downs.Add(1) }

// Ping returns once every worker has passed a batch boundary.
func (d *Device) Ping() {
	for _, w := range d.workers {
		w.do(func() {})
	}
}

// Drive runs one step of a driven device, unless someone else is doing so.
func (d *Device) Drive() {
	for _, w := range d.workers {
		w.drive()
	}
}

// Release says that a caller of Drive is about to block, so that the device's goroutines take over now.
func (d *Device) Release() {
	for _, w := range d.workers {
		w.release()
	}
}

// now is never 0, which the transport takes for no time at all.
func (d *Device) now() transport.Time { return time.Since(d.started) + time.Second }

// Counters returns all counters, always in the same order.
func (d *Device) Counters() []rdma.Counter {
	var sum transport.Counters
	for _, w := range d.workers {
		w.do(func() {
			for i, v := range w.counters {
				sum[i] += v
			}
			sum[transport.SentFrames] += w.sendStats.Frames
			sum[transport.PortDoorbells] += w.sendStats.Doorbells
			sum[transport.SendErrors] += w.sendStats.Dropped
		})
	}
	classifier, ringDrops := d.port.Counters()
	sum[transport.RingDrops], sum[transport.LinkDowned] = ringDrops, d.downs.Load()
	counters := make([]rdma.Counter, 0, len(sum)+len(classifier))
	for i, v := range sum {
		counters = append(counters, rdma.Counter{Name: transport.CounterInfo[i].Name, Help: transport.CounterInfo[i].Help, Value: v})
	}
	for _, c := range classifier {
		counters = append(counters, rdma.Counter(c))
	}
	return counters
}

// noteFailure never makes a worker wait for the log. The QP keeps the cause in any case.
func (d *Device) noteFailure(attrs ...any) {
	select {
	case d.notes <- attrs:
	default:
	}
}

func (d *Device) logFailures() {
	for {
		select {
		case attrs := <-d.notes:
			d.cfg.Log.Warn("QP failed", attrs...)
		case <-d.closed:
			return
		}
	}
}
