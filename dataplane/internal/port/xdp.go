package port

import (
	"errors"
	"fmt"
	"math/bits"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/bpf"
	"github.com/roced/roced/internal/ethtool"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

const (
	// singleBufferMTU is the largest link MTU that drivers fit in one buffer under XDP.
	singleBufferMTU = 3000
	// The receive buffers of all queues take about this many chunks.
	rxChunksInAll, rxChunksLeast, rxChunksMost = 4096, 512, 2048
)

// plan is one way to put an interface on AF_XDP.
type plan struct {
	mode                  Mode
	zeroCopy, multiBuffer bool
}

// plans lists the ways to try, fastest first.
func plans(cfg Config) (list []plan) {
	virtual, small := cfg.Kind == "veth", cfg.MTU <= singleBufferMTU
	add := func(wanted bool, p plan) {
		if wanted && (small || p.multiBuffer) && (cfg.Mode == p.mode || cfg.Mode == Auto || cfg.Mode == "") {
			list = append(list, p)
		}
	}
	// On a veth the cost is per frame, and only generic XDP sees a train uncut.
	add(virtual && cfg.Trains != "off", plan{Generic, false, true})
	// Multi-buffer forfeits zero-copy on some drivers, so it is asked for only when needed.
	add(!virtual, plan{Native, true, !small})
	add(true, plan{Native, false, true})
	add(true, plan{Native, false, false})
	add(true, plan{Generic, false, true})
	add(true, plan{Generic, false, false})
	return list
}

// xdpPort receives through AF_XDP. It sends through AF_XDP too, or else in trains through packet sockets.
type xdpPort struct {
	index      int
	info       Info
	classifier *bpf.Classifier
	queues     []*xsk
	carriers   []*packetSocket
}

func openXDP(cfg Config) (*xdpPort, error) {
	var err error
	for _, pl := range plans(cfg) {
		p := &xdpPort{index: cfg.Index}
		err = p.open(cfg, pl)
		if err == nil {
			return p, nil
		}
		err = errors.Join(err, p.Close())
		if !errors.Is(err, errNoQueue) && !errors.Is(err, bpf.ErrNoNative) {
			return nil, err
		}
	}
	if errors.Is(err, errNoQueue) && cfg.MTU > singleBufferMTU {
		err = fmt.Errorf("an MTU of %d needs multi-buffer AF_XDP (Linux 6.6); lower it, or start with --xdp-mode off: %w", cfg.MTU, err)
	}
	return nil, err
}

func (p *xdpPort) open(cfg Config, pl plan) (err error) {
	p.classifier, err = bpf.Load(pl.multiBuffer)
	if err != nil {
		return err
	}
	mode := bpf.Generic
	if pl.mode == Native {
		mode = bpf.Native
	}
	// Attach first: some drivers add queues then.
	err = p.classifier.Attach(cfg.Index, mode)
	if err != nil {
		return err
	}
	channels := max(ethtool.Interface{Name: cfg.Interface}.RXQueues(), 1) // an estimate, to share memory out among them
	chunks := min(max(rxChunksInAll>>bits.Len(uint(channels-1)), rxChunksLeast), rxChunksMost)
	// Only binding tells for certain how many queues there are.
	for queue := 0; ; queue++ {
		s, err := openXSK(xskConfig{cfg.Index, queue, chunks, pl.zeroCopy, pl.multiBuffer})
		if locked, ok := errors.AsType[*lockedMemoryError](err); ok {
			if queue >= channels {
				break
			}
			locked.queues = channels
		}
		if queue > 0 && errors.Is(err, errNoQueue) && errors.Is(err, unix.EINVAL) {
			break
		}
		if err != nil {
			return err
		}
		p.queues = append(p.queues, s)
		if err := p.classifier.SetSocket(queue, s.fd); err != nil {
			return err
		}
	}
	p.info = Info{Mode: pl.mode, ZeroCopy: pl.zeroCopy, MaxMTU: singleBufferMTU, Backlog: chunks}
	if pl.multiBuffer {
		p.info.MaxMTU = anyMTU
	}
	// A kernel with multi-buffer AF_XDP also has UDP segmentation on packet sockets.
	p.info.Trains = cfg.Trains == "on" || cfg.Trains != "off" && cfg.Kind == "veth" && pl.mode == Generic && pl.multiBuffer
	return nil
}

func (p *xdpPort) Info() Info { return p.info }

func (p *xdpPort) Queues() []Queue {
	queues := make([]Queue, len(p.queues))
	for i, s := range p.queues {
		queues[i] = s
	}
	return queues
}

func (p *xdpPort) NewSender(worker int, stats *SendStats) (Sender, error) {
	if !p.info.Trains {
		return &frameSender{queue: &p.queues[worker%len(p.queues)].txQueue, stats: stats}, nil
	}
	s, err := openPacketSocket(p.index)
	if err != nil {
		return nil, err
	}
	p.carriers = append(p.carriers, s)
	return newTrainSender(s.carry, true, stats), nil
}

func (p *xdpPort) SetAddresses(addrs []netip.Addr) error { return p.classifier.SetAddresses(addrs) }

func (p *xdpPort) Steer(qpn wire.QPN, on bool) error {
	if on {
		return p.classifier.AddQP(qpn)
	}
	return p.classifier.RemoveQP(qpn)
}

func (p *xdpPort) Counters() (counters []rdma.Counter, ringDrops uint64) {
	for _, s := range p.queues {
		ringDrops += s.drops()
	}
	counters, err := p.classifier.Counters()
	if err != nil { // only once closed
		counters = bpf.CounterNames()
	}
	return counters, ringDrops
}

func (p *xdpPort) Close() (err error) {
	if p.classifier != nil {
		err = p.classifier.Close()
	}
	for _, s := range p.queues {
		err = errors.Join(err, s.close())
	}
	for _, s := range p.carriers {
		err = errors.Join(err, unix.Close(s.fd))
	}
	return err
}
