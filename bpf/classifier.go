// Package bpf loads and attaches roced's XDP classifier, and keeps its maps.
// It is not part of roced's Go API: programs use packages verbs and embedded.
//
// The classifier needs Linux 5.18, CAP_BPF and CAP_NET_ADMIN. Its compiled form
// is committed, so that building roced needs no clang.
package bpf

// The compiler's version is fixed because the output must be the same everywhere.
//go:generate go tool bpf2go -cc clang-14 -strip llvm-strip-14 -target bpfel xdp classifier.c -- -Wall -Wextra -Werror -I/usr/include/x86_64-linux-gnu -I/usr/include/aarch64-linux-gnu

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/wire"
)

// A Classifier is the XDP program of one interface, with its maps.
// Its methods are safe from any goroutine.
type Classifier struct {
	objects xdpObjects

	mu        sync.Mutex
	link      link.Link
	addresses map[[16]byte]bool // the keys of the kernel's map
}

// Load puts a classifier into the kernel, with no addresses, QPs or sockets.
// With frags it accepts frames that span several buffers, which some drivers refuse.
func Load(frags bool) (*Classifier, error) {
	spec, err := loadXdp()
	if err != nil {
		return nil, err
	}
	if frags {
		spec.Programs[xdpProgRocedClassify].Flags |= unix.BPF_F_XDP_HAS_FRAGS
	}
	if err := spec.Variables[xdpVarOpcodes].Set(opcodeView()); err != nil {
		return nil, fmt.Errorf("fill the XDP program's opcode table: %w", err)
	}
	c := &Classifier{addresses: map[[16]byte]bool{}}
	switch err := spec.LoadAndAssign(&c.objects, nil); {
	case errors.Is(err, unix.EPERM):
		// The library's own text blames the locked-memory limit, which BPF no longer counts against.
		return nil, fmt.Errorf("load the XDP program: %w; it needs CAP_BPF and CAP_NET_ADMIN, outside any user namespace", unix.EPERM)
	case err != nil:
		return nil, fmt.Errorf("load the XDP program: %w; it needs Linux 5.18 or later with AF_XDP", err)
	}
	return c, nil
}

// opcodeView is what the classifier knows of the opcode table.
func opcodeView() *[256]xdpOpcode {
	var view [256]xdpOpcode
	for op := range view {
		info := wire.Opcode(op).Info()
		view[op] = xdpOpcode{Outcome: uint8(classOf(info)), MinLen: uint8(info.HeaderLen + wire.ICRCLen)}
	}
	return &view
}

func classOf(info *wire.OpInfo) xdpOutcome {
	switch mask := info.Mask; {
	case mask.Has(wire.CNP):
		return xdpOutcomeCLASS_CNP
	case mask.Has(wire.Response):
		return xdpOutcomeCLASS_RESPONSE
	case mask.Has(wire.Atomic | wire.AtomicWrite):
		return xdpOutcomeCLASS_ATOMIC
	case mask.Has(wire.Flush):
		return xdpOutcomeCLASS_FLUSH
	case mask.Has(wire.Read):
		return xdpOutcomeCLASS_READ
	case mask.Has(wire.Write):
		return xdpOutcomeCLASS_WRITE
	case mask.Has(wire.Send):
		return xdpOutcomeCLASS_SEND
	}
	return xdpOutcomeDROP_OPCODE
}

// SetSocket sends the packets of an RX queue to an AF_XDP socket that is bound to it.
// The kernel forgets the socket when it is closed.
func (c *Classifier) SetSocket(queue, fd int) error {
	sockets := c.objects.RocedSockets
	if limit := int(sockets.MaxEntries()); queue < 0 || queue >= limit {
		return fmt.Errorf("RX queue %d: the XDP program serves %d queues; lower their number with ethtool -L", queue, limit)
	}
	if err := sockets.Put(uint32(queue), uint32(fd)); err != nil {
		return fmt.Errorf("steer RX queue %d to its socket: %w", queue, err)
	}
	return nil
}

// SetAddresses replaces the set of destinations that are this node's, joined multicast
// groups included. An address that is in both the old and the new set loses no packet.
func (c *Classifier) SetAddresses(addrs []netip.Addr) error {
	table := c.objects.RocedAddresses
	want := make(map[[16]byte]bool, len(addrs))
	for _, addr := range addrs {
		want[addr.As16()] = true
	}
	if limit := int(table.MaxEntries()); len(want) > limit {
		return fmt.Errorf("%d addresses and multicast groups: the XDP program holds %d: %w", len(want), limit, unix.ENOSPC)
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	var first [4]byte
	if i := slices.IndexFunc(addrs, netip.Addr.Is4); i >= 0 {
		first = addrs[i].As4()
	}
	if err := c.objects.FirstIpv4.Set(first); err != nil {
		return fmt.Errorf("steer %v: %w", netip.AddrFrom4(first), err)
	}
	for key := range c.addresses {
		if want[key] {
			continue
		}
		if err := table.Delete(key); err != nil {
			return fmt.Errorf("stop steering %v: %w", netip.AddrFrom16(key).Unmap(), err)
		}
		delete(c.addresses, key)
	}
	for key := range want {
		if c.addresses[key] {
			continue
		}
		if err := table.Put(key, uint8(0)); err != nil {
			return fmt.Errorf("steer %v: %w", netip.AddrFrom16(key).Unmap(), err)
		}
		c.addresses[key] = true
	}
	return nil
}

// SetQP lets a live QP's packets through, or has the kernel drop them again. QP 1 and the multicast QPN are set like any other.
func (c *Classifier) SetQP(qpn wire.QPN, live bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	index, bit := uint32(qpn/64), uint64(1)<<(qpn%64)
	var word uint64
	err := c.objects.RocedQps.Lookup(index, &word)
	if err == nil {
		word &^= bit
		if live {
			word |= bit
		}
		err = c.objects.RocedQps.Put(index, word)
	}
	if err != nil {
		return fmt.Errorf("set QP %d in the XDP program: %w", uint32(qpn), err)
	}
	return nil
}

// Close takes the classifier off its interface and out of the kernel.
func (c *Classifier) Close() error { return errors.Join(c.Detach(), c.objects.Close()) }
