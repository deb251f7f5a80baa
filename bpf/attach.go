package bpf

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// A Mode says where in the kernel the classifier runs.
type Mode int

// The modes of attachment.
const (
	Native  Mode = iota // in the driver
	Generic             // in the network stack, on any interface
)

// ErrNoNative means that the driver has no native XDP, or none at the interface's present
// MTU, offloads and queue count. Generic mode can still work.
var ErrNoNative = errors.New("the driver refuses native XDP")

// driverRefusals are the errors by which drivers say so. ixgbe, ice and bnxt give ENOMEM when they lack queues.
var driverRefusals = []unix.Errno{unix.EOPNOTSUPP, unix.EINVAL, unix.ERANGE, unix.ENOSPC, unix.ENOMEM}

// A BusyError reports another XDP program on the interface. That program stays attached.
type BusyError struct {
	Name string // empty without CAP_SYS_ADMIN, which the kernel wants before it tells
	ID   uint32
}

func (e *BusyError) Error() string {
	switch e.Name {
	case xdpProgRocedClassify:
		return fmt.Sprintf("another roced's XDP program (%s, id %d) is attached; stop that roced, or use another interface", e.Name, e.ID)
	case "":
		return fmt.Sprintf("another XDP program (id %d) is attached; remove it", e.ID)
	}
	return fmt.Sprintf("another XDP program (%s, id %d) is attached; remove it", e.Name, e.ID)
}

// Unwrap gives the kernel's error.
func (e *BusyError) Unwrap() error { return unix.EBUSY }

// Attach puts the classifier on an interface of the calling thread's network namespace.
// Only a descriptor holds it there, so it leaves when the process ends, however it ends.
// After an error, Attach may be called again with another mode.
func (c *Classifier) Attach(ifindex int, mode Mode) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.link != nil {
		return errors.New("the XDP program is attached already")
	}
	options := link.XDPOptions{Program: c.objects.RocedClassify, Interface: ifindex, Flags: link.XDPDriverMode}
	if mode == Generic {
		options.Flags = link.XDPGenericMode
	}
	attached, err := link.AttachXDP(options)
	if err == nil {
		c.link = attached
		return nil
	}
	if busy := Occupant(ifindex); busy != nil {
		return busy
	}
	if errno, ok := errors.AsType[unix.Errno](err); ok && mode == Native && slices.Contains(driverRefusals, errno) {
		return fmt.Errorf("%w (%w)", ErrNoNative, errno)
	}
	return fmt.Errorf("attach the XDP program: %w", err)
}

// Detach takes the classifier off its interface. Its counters can still be read.
func (c *Classifier) Detach() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	attached := c.link
	if attached == nil {
		return nil
	}
	c.link = nil
	return attached.Close()
}

// Occupant describes the XDP program on an interface, or returns nil if it finds none.
func Occupant(ifindex int) *BusyError {
	dev, err := netlink.LinkByIndex(ifindex)
	if err != nil || dev.Attrs().Xdp == nil || !dev.Attrs().Xdp.Attached {
		return nil
	}
	busy := &BusyError{ID: dev.Attrs().Xdp.ProgId}
	if prog, err := ebpf.NewProgramFromID(ebpf.ProgramID(busy.ID)); err == nil {
		defer prog.Close()
		if info, err := prog.Info(); err == nil {
			busy.Name = info.Name
		}
	}
	return busy
}
