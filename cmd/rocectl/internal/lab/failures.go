package lab

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/fault"
)

// The faults that reach beyond RoCE. A node stops its own packets, and the keeper does the rest.

// condition is what faults have done to a host so far.
type condition struct {
	off, frozen bool
	stopped     []int         // the processes that freezing has stopped
	down        map[port]bool // these have no carrier
	cuts        map[way]bool  // that its own partitions ask for
}

// way leads from a port to an address of another.
type way struct {
	from, to port
	addr     netip.Addr
}

// cutWays counts, for each way, the hosts that have it cut.
type cutWays struct {
	sync.Mutex
	count map[way]int
}

// followFaults brings a host to the condition that its faults call for.
func (k *keeper) followFaults(s *site) {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.changed.Broadcast()
	active := s.faults.Active()
	off, frozen, wasSilent := active.Has(fault.PowerOff), active.Has(fault.Freeze), s.off || s.frozen
	err := errors.Join(k.followCarriers(s, active), k.followPartitions(s, active))
	if !wasSilent && (off || frozen) {
		err = errors.Join(err, k.connect(s, false))
	}
	switch {
	case off && !s.off:
		err = errors.Join(err, k.powerOff(s))
	case frozen && !s.frozen:
		s.stopped = s.stopPrograms()
	}
	if wasSilent && !off && !frozen {
		err = errors.Join(err, k.connect(s, true))
		s.node.Refresh()
		alive := s.programs() // a PID may have changed hands
		for _, pid := range slices.Backward(s.stopped) {
			if slices.Contains(alive, pid) {
				_ = unix.Kill(pid, unix.SIGCONT)
			}
		}
	}
	s.off, s.frozen = off, frozen
	if err != nil {
		complain("a fault of %s: %v", s.Name, err)
	}
}

// connect puts a host's ports on the switch or takes them off, which leaves their carrier as it is.
func (k *keeper) connect(s *site, connected bool) (err error) {
	master := 0
	if connected {
		master = switchIndex
	}
	for _, p := range k.ports(s.Host) {
		err = errors.Join(err, netlink.LinkSetMasterByIndex(p.onSwitch(), master))
	}
	return err
}

// followCarriers acts on the switch's end, as pulling the cable would. The host's end would lose its routes and addresses.
func (k *keeper) followCarriers(s *site, active *fault.Active) (err error) {
	for _, p := range k.ports(s.Host) {
		down, set := active.CutsAll(fault.PortDown, fault.Subject{Link: p.netdev()}), netlink.LinkSetUp
		if down == s.down[p] {
			continue
		}
		if down {
			set = netlink.LinkSetDown
		}
		s.down[p], err = down, errors.Join(err, set(p.onSwitch()), s.awaitCarrier(p, !down))
		s.node.Refresh()
	}
	return err
}

func (k *keeper) followPartitions(s *site, active *fault.Active) (err error) {
	if len(s.cuts) == 0 && !active.Has(fault.Partition) {
		return nil
	}
	cuts := map[way]bool{}
	for _, own := range k.ports(s.Host) {
		for _, peer := range k.hosts {
			for _, other := range k.ports(peer.Host) {
				for i, addr := range other.addrs() {
					if peer != s && active.CutsAll(fault.Partition, fault.Subject{Link: own.netdev(), Peer: addr}) {
						cuts[way{own, other, addr}], cuts[way{other, own, own.addrs()[i]}] = true, true
					}
				}
			}
		}
	}
	for w := range cuts {
		if !s.cuts[w] {
			err = errors.Join(err, k.countCut(w, 1))
		}
	}
	for w := range s.cuts {
		if !cuts[w] {
			err = errors.Join(err, k.countCut(w, -1))
		}
	}
	s.cuts = cuts
	return err
}

// countCut sends a way's packets to the switch itself while any host has it cut. A route would give the sender an error, where a partition is silent.
func (k *keeper) countCut(w way, change int) error {
	k.cut.Lock()
	defer k.cut.Unlock()
	k.cut.count[w] += change
	mac := w.to.mac()
	if k.cut.count[w] > 0 {
		mac = switchMAC
	}
	return k.hosts[w.from.host-1].do(func() error {
		link, err := netlink.LinkByName(w.from.netdev())
		if err != nil {
			return err
		}
		return unlessNoIPv6(w.addr, netlink.NeighSet(neighbour(link.Attrs().Index, w.addr, mac)))
	})
}

// powerOff leaves a host, which is off the switch, as a new boot would find it.
func (k *keeper) powerOff(s *site) error {
	s.stopPrograms() // so that none acts on the death of another
	s.node.Forget()
	s.stopped = nil
	for start := time.Now(); ; time.Sleep(time.Millisecond) {
		left := s.programs()
		if len(left) == 0 {
			break
		}
		if time.Since(start) > patience {
			return fmt.Errorf("the processes %v do not end", left)
		}
		for _, pid := range left {
			_ = unix.Kill(pid, unix.SIGKILL)
		}
		for _, pid := range left { // a process that has left its network still has its sockets
			for unix.Kill(pid, 0) == nil && time.Since(start) < patience {
				time.Sleep(time.Millisecond)
			}
		}
	}
	return s.do(func() error {
		if err := unix.Unmount(sharedMemory, unix.MNT_DETACH); err != nil {
			return fmt.Errorf("empty %s: %w", sharedMemory, err)
		}
		return errors.Join(k.boot(s.Host), destroyConnections())
	})
}

// destroyConnections ends the TCP connections that the kernel would go on closing for the dead. It runs on the host's thread.
func destroyConnections() error {
	const diagByFamily, destroy = 20, 21 // of linux/sock_diag.h
	const allStates, idStart, idEnd = ^uint32(0), 4, 52
	for _, family := range []byte{unix.AF_INET, unix.AF_INET6} {
		ask := func(command, flags int, id []byte) ([][]byte, error) {
			request := nl.NewNetlinkRequest(command, flags)
			request.AddRawData(slices.Concat([]byte{family, unix.IPPROTO_TCP, 0, 0}, nl.Uint32Attr(allStates), id))
			return request.Execute(unix.NETLINK_SOCK_DIAG, 0)
		}
		sockets, err := ask(diagByFamily, unix.NLM_F_DUMP, make([]byte, idEnd-idStart))
		for _, socket := range sockets {
			if _, refusal := ask(destroy, unix.NLM_F_ACK, socket[idStart:idEnd]); !errors.Is(refusal, unix.ENOENT) && refusal != nil {
				err = refusal
			}
		}
		if err != nil {
			return fmt.Errorf("its TCP connections may be closed when the power returns, because the kernel lacks CONFIG_INET_DIAG_DESTROY: %w", err)
		}
	}
	return nil
}

// awaitRunning waits while the host is frozen, as a login would. It is called with mu held.
func (s *site) awaitRunning() error {
	for s.frozen && !s.off {
		s.changed.Wait()
	}
	if s.off {
		return fmt.Errorf("%s has no power", s.Name)
	}
	return nil
}
