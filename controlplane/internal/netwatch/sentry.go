package netwatch

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/net/bpf"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/wire"
)

const (
	// strayGrace lets the packets go by that passed the classifier just before it learnt their address.
	strayGrace = 50 * time.Millisecond
	// strayInterval is the least time between two reports for an address.
	strayInterval = time.Second
)

// Stray is a RoCE packet that reached the kernel's IP stack.
type Stray struct {
	To    netip.Addr
	Index int // the interface that it came by
}

// Sentry watches for what XDP cannot see: packets that come another way, and IPsec policies.
// It listens on raw sockets, which leave UDP port 4791 free for others. One goroutine at a time calls its methods.
type Sentry struct {
	host     *Host
	alarm    func()
	sockets  map[netip.Addr]*net.IPConn
	policies *nl.NetlinkSocket // nil in a kernel without IPsec
	readers  sync.WaitGroup

	stray           atomic.Pointer[Stray]
	policiesChanged atomic.Bool
}

// NewSentry calls alarm, which must not block, whenever there is news. The caller closes it.
func (h *Host) NewSentry(alarm func()) *Sentry {
	const policyGroup = 4 // XFRMNLGRP_POLICY
	s := &Sentry{host: h, alarm: alarm, sockets: map[netip.Addr]*net.IPConn{}}
	err := h.Do(func() (err error) {
		s.policies, err = nl.Subscribe(unix.NETLINK_XFRM, policyGroup)
		return err
	})
	if err == nil {
		s.readers.Go(s.readPolicies)
	}
	return s
}

func (s *Sentry) readPolicies() {
	for {
		if _, _, err := s.policies.Receive(); err != nil && !errors.Is(err, unix.ENOBUFS) {
			return // closed
		}
		s.policiesChanged.Store(true)
		s.alarm()
	}
}

// PoliciesChanged reports whether the IPsec policies, or the addresses that they may cover, have changed since the last call.
func (s *Sentry) PoliciesChanged() bool { return s.policies != nil && s.policiesChanged.Swap(false) }

// Stray returns a packet that was seen since the last call, or nil.
func (s *Sentry) Stray() *Stray { return s.stray.Swap(nil) }

// Watch replaces the addresses. The classifier must have them already.
func (s *Sentry) Watch(gids GIDTable) (err error) {
	s.policiesChanged.Store(true)
	for addr, socket := range s.sockets {
		if gids.Find(addr) < 0 {
			err = errors.Join(err, socket.Close())
			delete(s.sockets, addr)
		}
	}
	for _, gid := range gids {
		if gid.Addr.IsValid() && !gid.Derived && s.sockets[gid.Addr] == nil {
			err = errors.Join(err, s.host.Do(func() error { return s.listen(gid) }))
		}
	}
	return err
}

// Close stops watching.
func (s *Sentry) Close() {
	_ = s.Watch(nil) // nothing was written
	if s.policies != nil {
		s.policies.Close()
	}
	s.readers.Wait()
}

func (s *Sentry) listen(gid GID) error {
	network, addr, level, info := "ip4:udp", gid.Addr, unix.IPPROTO_IP, unix.IP_PKTINFO
	if addr.Is6() {
		network, level, info = "ip6:udp", unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO
	}
	if addr.Is6() && addr.IsLinkLocalUnicast() {
		addr = addr.WithZone(strconv.Itoa(gid.Index))
	}
	filter := strayFilter(addr.Is4())
	config := net.ListenConfig{Control: func(_, _ string, c syscall.RawConn) (err error) {
		return errors.Join(c.Control(func(fd uintptr) {
			err = errors.Join(
				unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}),
				unix.SetsockoptInt(int(fd), level, info, 1),
				setFreeBind(int(fd), addr),
			)
		}), err)
	}}
	socket, err := config.ListenPacket(context.Background(), network, addr.String())
	if err != nil {
		return fmt.Errorf("watching %v: %w", gid.Addr, err)
	}
	conn := socket.(*net.IPConn)
	s.sockets[gid.Addr] = conn
	quietUntil := time.Now().Add(strayGrace)
	s.readers.Go(func() { s.readStrays(conn, gid.Addr, quietUntil) })
	return nil
}

// setFreeBind lets a socket take an address that is still tentative.
func setFreeBind(fd int, addr netip.Addr) error {
	if addr.Is4() {
		return unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_FREEBIND, 1)
	}
	return unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_FREEBIND, 1)
}

func (s *Sentry) readStrays(socket *net.IPConn, addr netip.Addr, quietUntil time.Time) {
	data, control := make([]byte, 1), make([]byte, 64)
	for {
		_, n, _, _, err := socket.ReadMsgIP(data, control)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		// Before it was bound, the socket took packets for any address.
		if stray := parseStray(control[:max(n, 0)], addr.Is4()); stray.To == addr && time.Now().After(quietUntil) {
			quietUntil = time.Now().Add(strayInterval)
			s.stray.Store(&stray)
			s.alarm()
		}
	}
}

// parseStray returns the zero Stray for control data that it cannot read.
func parseStray(control []byte, isIPv4 bool) Stray {
	if isIPv4 {
		var m ipv4.ControlMessage
		_ = m.Parse(control)
		return Stray{fromIP(m.Dst), m.IfIndex}
	}
	var m ipv6.ControlMessage
	_ = m.Parse(control)
	return Stray{fromIP(m.Dst), m.IfIndex}
}

// strayFilter takes what the classifier would have: RoCE in the default partition, with no IP options or fragments.
func strayFilter(isIPv4 bool) []unix.SockFilter {
	const networkHeader = 1<<32 - 0x100000 // SKF_NET_OFF
	type field struct {
		offset      uint32
		size        int
		mask, value uint32
	}
	// A raw socket sees the IPv4 header, but not the IPv6 one.
	udp, fields := uint32(0), []field{{networkHeader + 6, 1, 0xff, unix.IPPROTO_UDP}}
	if isIPv4 {
		udp, fields = wire.IPv4Len, []field{{0, 1, 0x0f, wire.IPv4Len / 4}, {6, 2, 0xffff, 0x4000}} // DF alone
	}
	fields = slices.Concat([]field{{udp + 2, 2, 0xffff, wire.Port}, {udp + wire.UDPLen + 2, 2, 0x7fff, 0x7fff}}, fields)
	var program []bpf.Instruction
	for _, f := range fields {
		program = append(program,
			bpf.LoadAbsolute{Off: f.offset, Size: f.size}, bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: f.mask},
			bpf.JumpIf{Cond: bpf.JumpEqual, Val: f.value, SkipTrue: 1}, bpf.RetConstant{Val: 0})
	}
	raw, _ := bpf.Assemble(append(program, bpf.RetConstant{Val: 1 << 16})) // every instruction is valid
	filter := make([]unix.SockFilter, len(raw))
	for i, r := range raw {
		filter[i] = unix.SockFilter{Code: r.Op, Jt: r.Jt, Jf: r.Jf, K: r.K}
	}
	return filter
}
