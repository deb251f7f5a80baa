// Package dataplane is the objects of a link, and the calls that make, change and destroy them.
// Its workers carry the traffic. It is not part of roced's Go API: programs use packages verbs and embedded.
//
// Every exported method is safe from any goroutine. Errors wrap the errno that
// the kernel would give. The caller owns the graph of objects: it destroys a
// CQ or an SRQ only after the QPs that use it. Callbacks run on a worker, and
// must neither block nor call this package.
package dataplane

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/engine"
	"github.com/roced/roced/dataplane/internal/idle"
	"github.com/roced/roced/dataplane/internal/ids"
	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/dataplane/internal/worker"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/linkmode"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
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
	Below     []int        // the indexes of the interfaces that it is stacked on
	Addresses []netip.Addr // those that SetAddresses will give first, on which the mode may depend
	MTU       int
	MAC       [6]byte
	Mode      linkmode.Mode
	Trains    string // "auto", "on" or "off"
	ZeroCopy  string // likewise
	Workers   int    // 0 chooses by the number of CPUs
	CPUs      []int  // worker i is pinned to CPUs[i%len(CPUs)]
	// Driven has the callers of Drive run the engine. A goroutine takes over when they stop.
	Driven     bool
	DSCP       uint8 // for traffic that names no class of its own
	ECN        bool
	MaxMessage uint32  // 0 is 2 GiB
	Switch     *Switch // if set, the packets take that in place of the interface
	// Resolve finds a next hop, in bounded time. It is not asked for the link's own addresses.
	Resolve func(src, dst netip.Addr) (wire.NextHop, error)
	// InNamespace, if set, runs a function in the link's network namespace.
	InNamespace func(func() error) error
	// OnMAD, if set, takes the packets for QP 1, one at a time.
	OnMAD func(MAD)
	// OnFirstPacket goes with OnMAD, and is told when a connected QP first hears from its peer. In a flood it may not be.
	OnFirstPacket func(wire.QPN)
	MADRate       int // per second; 0 is 50,000
	Faults        *fault.Set
	Log           *slog.Logger
}

// Info says how a link is served.
type Info struct {
	port.Info
	Backend         string // "xdp", "socket" or "memory"
	Queues, Workers int
}

// Device is the engine of one link.
type Device struct {
	cfg     Config
	port    port.Port
	info    port.Info // as it was opened
	link    engine.Link
	workers []*linkWorker
	downs   atomic.Uint64
	toCM    chan cmMessage
	notes   chan []any // QP failures, logged off the workers
	closed  chan struct{}
	helpers sync.WaitGroup

	sourcePort atomic.Uint32 // the only one that the port can send from, or 0

	mu     sync.Mutex // guards the changes to link, and the fields below
	addrs  []netip.Addr
	routes map[routeKey]*route
	taps   []*Tap
}

// linkWorker is one of a device's workers.
type linkWorker struct {
	*worker.Worker
	index int
	qps   atomic.Int64
	sent  port.SendStats // belongs to the worker's engine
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
	d := &Device{
		cfg: cfg, routes: map[routeKey]*route{},
		toCM: make(chan cmMessage, cmBacklog), notes: make(chan []any, 256), closed: make(chan struct{}),
	}
	p, err := d.openPort()
	if err != nil {
		return nil, err
	}
	d.port, d.info = p, p.Info()
	d.link.QPs, d.link.OnMAD, d.link.MADRate = ids.New[*engine.QP](), d.noteMAD, cmp.Or(cfg.MADRate, defaultMADRate)
	d.link.Faults, d.link.Name = cfg.Faults, cfg.Interface
	d.link.Groups.Store(&map[netip.Addr][]*engine.QP{})
	d.sourcePort.Store(uint32(d.info.SourcePort))
	d.SetMTU(cfg.MTU)
	err = errors.Join(p.Steer(wire.GSI, true), p.Steer(wire.Multicast, true))
	for i := 0; i < cfg.Workers && err == nil; i++ {
		err = d.addWorker(i)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("%s: %w", cfg.Interface, err), d.release())
	}
	for _, w := range d.workers {
		w.Start()
	}
	d.helpers.Go(d.serveCM)
	d.helpers.Go(d.logFailures)
	return d, nil
}

func (d *Device) openPort() (port.Port, error) {
	cfg := &d.cfg
	if cfg.Switch != nil {
		d.link.Switch = &cfg.Switch.links
		return switchPort{d.link.Switch, &d.link}, nil
	}
	return port.Open(port.Config{
		Interface: cfg.Interface, Index: cfg.Index, Below: cfg.Below, Addresses: cfg.Addresses,
		Settings: linkmode.Settings{Mode: cfg.Mode, Trains: cfg.Trains, ZeroCopy: cfg.ZeroCopy},
	})
}

// A turn is short enough for a small message to wait behind it, and the window leaves room in a receive ring like our own.
const (
	frameQuantum, frameWindow = 64, 256
	trainQuantum, trainWindow = 128, 1024
)

func (d *Device) addWorker(index int) (err error) {
	w := &linkWorker{index: index}
	cfg := worker.Config{
		Engine: engine.Config{Link: &d.link, Quantum: frameQuantum, Window: min(frameWindow, d.info.Backlog/4)},
		Idle:   idle.Config{CPU: -1, Embedded: d.cfg.Driven, Log: d.cfg.Log},
	}
	if d.info.Trains {
		cfg.Engine.Quantum, cfg.Engine.Window = trainQuantum, min(trainWindow, d.info.Backlog/2)
	}
	if d.cfg.Switch != nil {
		cfg.Engine.Quantum, cfg.Engine.Window, cfg.Pool = engine.DirectQuantum, trainWindow, &d.cfg.Switch.pool
	}
	if cpus := d.cfg.CPUs; len(cpus) > 0 {
		cfg.Idle.CPU = cpus[index%len(cpus)]
	}
	for i, queue := range d.port.Queues() {
		if i%d.cfg.Workers == index {
			cfg.Queues = append(cfg.Queues, queue)
		}
	}
	cfg.Engine.Sender, err = d.port.NewSender(index, &w.sent)
	if err == nil {
		w.Worker, err = worker.New(cfg)
	}
	if err == nil {
		d.workers = append(d.workers, w)
	}
	return err
}

// Close gives the link back. Close its clients first.
func (d *Device) Close() error {
	for _, w := range d.workers {
		w.Stop()
	}
	close(d.closed)
	d.helpers.Wait()
	d.closeTaps()
	return d.release()
}

func (d *Device) release() error {
	for _, w := range d.workers {
		w.Close()
	}
	return d.port.Close()
}

// Info says how the link is served.
func (d *Device) Info() Info {
	info := Info{Info: d.port.Info(), Backend: "xdp", Queues: len(d.port.Queues()), Workers: len(d.workers)}
	if d.cfg.Switch != nil {
		info.Backend = "memory"
	} else if info.Mode == linkmode.Off {
		info.Backend = "socket"
	}
	return info
}

// SetMTU follows a change of the link's MTU.
func (d *Device) SetMTU(linkMTU int) {
	d.link.PathMTU.Store(int32(max(rdma.PathMTU(min(linkMTU, d.port.Info().MaxMTU)), rdma.MTU256).Bytes()))
}

// SetCarrier follows the interface's carrier, without which a Switch passes nothing.
func (d *Device) SetCarrier(up bool) { d.link.Down.Store(!up) }

// LinkDown counts a loss of the link's carrier.
func (d *Device) LinkDown() { d.downs.Add(1) }

// Ping returns once every worker has been seen outside its engine: between steps, or in a copy.
func (d *Device) Ping() {
	for _, w := range d.workers {
		w.Do(engine.Request{Run: func(engine.Control) {}})
	}
}

// Drive runs one step of a driven device, unless someone else is doing so.
func (d *Device) Drive() {
	for _, w := range d.workers {
		w.Drive()
	}
}

// Release says that a caller of Drive is about to block, so that the device's goroutines take over now.
func (d *Device) Release() {
	for _, w := range d.workers {
		w.Release()
	}
}

// Counters returns all counters, always in the same order.
func (d *Device) Counters() []rdma.Counter {
	var sum transport.Counters
	for _, w := range d.workers {
		w.Do(engine.Request{Run: func(c engine.Control) {
			for i, v := range c.Counters() {
				sum[i] += v
			}
			sum[transport.SentFrames] += w.sent.Frames
			sum[transport.PortDoorbells] += w.sent.Doorbells
			sum[transport.SendErrors] += w.sent.Dropped
		}})
	}
	classifier, ringDrops := d.port.Counters()
	sum[transport.RingDrops], sum[transport.LinkDowned] = ringDrops, d.downs.Load()
	counters := make([]rdma.Counter, 0, len(sum)+len(classifier))
	for i, v := range sum {
		counters = append(counters, rdma.Counter{Name: transport.CounterInfo[i].Name, Help: transport.CounterInfo[i].Help, Value: v})
	}
	return append(counters, classifier...)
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
