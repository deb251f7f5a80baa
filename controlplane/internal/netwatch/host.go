// Package netwatch follows the host's network over netlink: interfaces and
// their addresses, the GID tables made from them, and the next hop to a peer.
package netwatch

import (
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/ethtool"
)

// Host is one network namespace. Its methods are safe from any goroutine, in
// whatever namespace that goroutine's thread is.
type Host struct {
	log     *slog.Logger
	fixed   *Interface // the only one, if the host is from Fixed
	ns      netns.NsHandle
	handle  *netlink.Handle
	raw     map[int]*nl.SocketHandle // for requests that handle lacks
	events  *nl.NetlinkSocket
	changed chan struct{}
	closed  chan struct{}
	reader  sync.WaitGroup

	scanning sync.Mutex // so that an older scan never replaces a newer one
	state    atomic.Pointer[State]

	mu        sync.Mutex
	resolvers map[*Resolver]struct{}
}

// Open starts to follow the network namespace of the calling thread.
func Open(log *slog.Logger) (*Host, error) {
	h := &Host{
		log: log, ns: netns.None(), resolvers: map[*Resolver]struct{}{},
		changed: make(chan struct{}, 1), closed: make(chan struct{}),
	}
	if err := h.open(); err != nil {
		h.Close()
		return nil, fmt.Errorf("reading the host's network over netlink: %w", err)
	}
	h.reader.Go(h.readEvents)
	return h, nil
}

func (h *Host) open() (err error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	h.ns, err = netns.GetFromPath(threadNamespace)
	if err != nil {
		return err
	}
	h.handle, err = netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	raw, err := nl.Subscribe(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	h.raw = map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: {Socket: raw}}
	// Subscribing comes before the first scan, so that no change falls between them.
	h.events, err = nl.Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_LINK, unix.RTNLGRP_NEIGH,
		unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV4_RULE,
		unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV6_RULE, unix.RTNLGRP_NEXTHOP)
	if err != nil {
		return err
	}
	_, err = h.Scan()
	return err
}

// Close stops following.
func (h *Host) Close() {
	close(h.closed)
	if h.events != nil {
		h.events.Close()
	}
	h.reader.Wait()
	if h.handle != nil {
		h.handle.Close()
	}
	for _, s := range h.raw {
		s.Close()
	}
	_ = h.ns.Close()
}

// Changed delivers a value when an interface or an address has changed, and
// Scan should be called.
func (h *Host) Changed() <-chan struct{} { return h.changed }

// State returns the result of the last Scan.
func (h *Host) State() *State { return h.state.Load() }

// Driver is the way to what no netlink route message tells of an interface, nor announces a change of.
func (h *Host) Driver(i *Interface) ethtool.Interface {
	if h.fixed != nil {
		return ethtool.Interface{Socket: -1} // which tells nothing
	}
	return ethtool.Interface{Name: i.Name, Socket: h.raw[unix.NETLINK_ROUTE].Socket.GetFd()}
}

const threadNamespace = "/proc/thread-self/ns/net"

// Do runs f on a thread that is in the host's namespace. Only a node that is
// embedded in a process with threads in several namespaces has to switch.
func (h *Host) Do(f func() error) error {
	if h.fixed != nil {
		return f()
	}
	return InNamespace(int(h.ns), f)
}

// InNamespace runs f on a thread that is in the network namespace of a descriptor.
func InNamespace(namespace int, f func() error) error {
	target, result := netns.NsHandle(namespace), make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		own, err := netns.GetFromPath(threadNamespace)
		if err != nil {
			result <- err
			return
		}
		defer own.Close()
		if own.Equal(target) {
			result <- f()
			runtime.UnlockOSThread()
			return
		}
		if err := netns.Set(target); err != nil {
			result <- fmt.Errorf("entering the node's network namespace, which takes CAP_SYS_ADMIN: %w", err)
			return
		}
		result <- f()
		// A thread that stays locked ends with its goroutine. The first one cannot end, and would keep the namespace.
		if netns.Set(own) == nil {
			runtime.UnlockOSThread()
		}
	}()
	return <-result
}

func (h *Host) readEvents() {
	for {
		messages, from, err := h.events.Receive()
		select {
		case <-h.closed:
			return
		default:
		}
		if err != nil {
			// Events were lost, so anything may have changed.
			if !errors.Is(err, unix.ENOBUFS) {
				h.log.Warn("reading netlink events", "err", err)
				time.Sleep(100 * time.Millisecond)
			}
			signal(h.changed)
			continue
		}
		if from.Pid != nl.PidKernel {
			continue
		}
		for _, m := range messages {
			h.dispatch(m)
		}
	}
}

func (h *Host) dispatch(m syscall.NetlinkMessage) {
	switch m.Header.Type {
	case unix.RTM_NEWLINK, unix.RTM_DELLINK, unix.RTM_NEWADDR, unix.RTM_DELADDR:
		signal(h.changed)
	case unix.RTM_NEWNEIGH, unix.RTM_DELNEIGH:
		if n, err := netlink.NeighDeserialize(m.Data); err == nil && n.IP != nil {
			key := neighbour{n.LinkIndex, fromIP(n.IP)}
			h.eachResolver(func(r *Resolver) { r.neighbourChanged(key) })
		}
	default:
		h.eachResolver((*Resolver).routesChanged)
	}
}

func (h *Host) eachResolver(f func(*Resolver)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for r := range h.resolvers {
		f(r)
	}
}

// signal leaves one value in c, which has room for one.
func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
