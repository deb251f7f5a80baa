package dataplane

import (
	"net/netip"

	"github.com/roced/roced/dataplane/internal/engine"
	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/dataplane/internal/worker"
	"github.com/roced/roced/internal/linkmode"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// Switch joins devices of one process in memory, and has the threads for all their workers.
type Switch struct {
	links engine.Switch
	pool  worker.Pool
}

// NewSwitch returns a switch with no devices. It needs no closing.
func NewSwitch() *Switch { return &Switch{pool: worker.Pool{Cores: worker.Cores}} }

// MaxThreads is how many threads the switch uses under the heaviest load.
func (s *Switch) MaxThreads() int { return s.pool.Cores }

// switchPort is a device's port on a Switch. It has neither queues nor senders, since the engines reach each other's inboxes.
type switchPort struct {
	*engine.Switch
	link *engine.Link
}

func (switchPort) Info() port.Info {
	const anyMTU = 1<<16 - 1
	return port.Info{Mode: linkmode.Off, MaxMTU: anyMTU, Backlog: engine.InboxBacklog}
}

func (switchPort) Queues() []port.Queue                                { return nil }
func (switchPort) NewSender(int, *port.SendStats) (port.Sender, error) { return nil, nil }
func (switchPort) Steer(wire.QPN, bool) error                          { return nil }
func (switchPort) Counters() ([]rdma.Counter, uint64)                  { return port.NoClassifier(), 0 }

func (p switchPort) SetAddresses(addrs []netip.Addr) error {
	p.Switch.SetAddresses(p.link, addrs)
	return nil
}

func (p switchPort) Close() error {
	p.link.Down.Store(true)
	return p.SetAddresses(nil)
}
