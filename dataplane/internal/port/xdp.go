package port

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"
	"net/netip"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/bpf"
	"github.com/roced/roced/internal/ethtool"
	"github.com/roced/roced/internal/linkmode"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

const (
	// The receive rings of all queues have about this many entries.
	rxChunksInAll, rxChunksLeast, rxChunksMost = 4096, 512, 2048
	// usualNICRing is taken for the length of a NIC's ring where its driver does not tell.
	usualNICRing = 1024
)

// xdpPort receives through AF_XDP. It sends through AF_XDP too, or else in trains through packet sockets.
type xdpPort struct {
	index         int
	info          Info
	socketTrains  bool // whether sockets would send trains
	classifier    *bpf.Classifier
	offloads      offloads
	queues        []*xsk
	txQueues      int // how many of them can send
	carriers      []*packetSocket
	trainsRefused atomic.Bool
	sockets       atomic.Pointer[udpPort] // nil until OpenSockets
}

func (p *xdpPort) open(cfg Config, facts linkmode.Facts, plan linkmode.Plan) (err error) {
	// A driver that has multi-buffer XDP would refuse the host a jumbo MTU while a program without it is attached.
	p.classifier, err = bpf.Load(plan.MultiBuffer || facts.Has(linkmode.XDPFragments))
	if err != nil {
		return err
	}
	mode := bpf.Generic
	if plan.Mode == linkmode.Native {
		mode = bpf.Native
	}
	// Attach first: some drivers add queues then.
	err = p.offloads.note(append([]int{cfg.Index}, cfg.Below...), func() error { return p.classifier.Attach(cfg.Index, mode) })
	if err != nil {
		return err
	}
	rx, tx := ethtool.Interface{Name: cfg.Interface}.Queues()
	rx = max(rx, 1) // an estimate, to share memory out among them
	socket := xskConfig{
		index: cfg.Index, zeroCopy: plan.ZeroCopy, multiBuffer: plan.MultiBuffer,
		rxChunks: min(max(rxChunksInAll>>bits.Len(uint(rx-1)), rxChunksLeast), rxChunksMost),
	}
	if plan.ZeroCopy {
		socket.nicChunks = cmp.Or(facts.RXRing, usualNICRing)
	}
	err = p.bindQueues(socket, rx)
	if errors.Is(err, errNoQueue) && facts.MTU > linkmode.SingleBufferMTU && !plan.ZeroCopy {
		return fmt.Errorf("%w; an MTU of %d needs multi-buffer AF_XDP (Linux 6.6)", err, facts.MTU)
	}
	if err != nil {
		return err
	}
	// A socket beyond the TX queues binds, and then reports success for frames that it throws away.
	p.txQueues = min(max(tx, 1), len(p.queues))
	p.info = Info{Mode: plan.Mode, ZeroCopy: plan.ZeroCopy, Trains: plan.Trains, MaxMTU: linkmode.SingleBufferMTU, Backlog: socket.rxChunks}
	if plan.MultiBuffer {
		p.info.MaxMTU = anyMTU
	}
	return nil
}

// bindQueues gives every queue a socket. Only binding tells for certain how many there are.
func (p *xdpPort) bindQueues(cfg xskConfig, expected int) error {
	for ; ; cfg.queue++ {
		s, err := openXSK(cfg)
		if locked, ok := errors.AsType[*lockedMemoryError](err); ok {
			if cfg.queue >= expected {
				return nil
			}
			locked.queues = expected
		}
		// In zero-copy, ixgbe and ice give the same error for an RX queue that has no TX queue beside it.
		if cfg.queue > 0 && errors.Is(err, errNoQueue) && errors.Is(err, unix.EINVAL) && (!cfg.zeroCopy || cfg.queue >= expected) {
			return nil
		}
		if err != nil {
			return err
		}
		p.queues = append(p.queues, s)
		if err := p.classifier.SetSocket(cfg.queue, s.fd); err != nil {
			return err
		}
	}
}

func (p *xdpPort) Info() Info {
	if sockets := p.sockets.Load(); sockets != nil {
		return sockets.Info()
	}
	return p.info.afterRefusal(&p.trainsRefused)
}

func (p *xdpPort) Queues() []Queue {
	if sockets := p.sockets.Load(); sockets != nil {
		return sockets.Queues()
	}
	queues := make([]Queue, len(p.queues))
	for i, s := range p.queues {
		queues[i] = s
	}
	return queues
}

func (p *xdpPort) NewSender(worker int, stats *SendStats) (Sender, error) {
	if sockets := p.sockets.Load(); sockets != nil {
		return sockets.NewSender(worker, stats)
	}
	if !p.info.Trains {
		return &frameSender{queue: &p.queues[worker%p.txQueues].txQueue, stats: stats}, nil
	}
	s, err := openPacketSocket(p.index)
	if err != nil {
		return nil, err
	}
	p.carriers = append(p.carriers, s)
	return newTrainSender(s.carry, true, &p.trainsRefused, stats), nil
}

func (p *xdpPort) SetAddresses(addrs []netip.Addr) error {
	if sockets := p.sockets.Load(); sockets != nil {
		return sockets.SetAddresses(addrs)
	}
	return p.classifier.SetAddresses(addrs)
}

func (p *xdpPort) Steer(qpn wire.QPN, on bool) error { return p.classifier.SetQP(qpn, on) }

func (p *xdpPort) Counters() (counters []rdma.Counter, ringDrops uint64) {
	for _, s := range p.queues {
		ringDrops += s.drops()
	}
	if sockets := p.sockets.Load(); sockets != nil {
		ringDrops += sockets.drops()
	}
	counters, err := p.classifier.Counters()
	if err != nil { // only once closed
		counters = bpf.CounterNames()
	}
	return counters, ringDrops
}

func (p *xdpPort) Progress() (progress Progress) {
	for _, s := range p.queues {
		progress.Arrived += uint64(s.rx.producer.Load()) + s.drops()
	}
	progress.Steered, progress.NoSocket, _ = p.classifier.Steered() // fails only once closed
	return progress
}

func (p *xdpPort) OpenSockets(addrs []netip.Addr) (Queue, error) {
	sockets, err := openUDP(p.index, addrs, p.socketTrains)
	if err != nil {
		return nil, err
	}
	p.sockets.Store(sockets)
	return sockets, nil
}

func (p *xdpPort) Detach() error { return errors.Join(p.classifier.Detach(), p.offloads.restore()) }

func (p *xdpPort) Close() (err error) {
	if p.classifier != nil {
		err = errors.Join(p.Detach(), p.classifier.Close())
	}
	if sockets := p.sockets.Load(); sockets != nil {
		err = errors.Join(err, sockets.Close())
	}
	for _, s := range p.queues {
		err = errors.Join(err, s.close())
	}
	for _, s := range p.carriers {
		err = errors.Join(err, unix.Close(s.fd))
	}
	return err
}
