package ping

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/ipc"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// closedPort is traceroute's, on which hosts run nothing.
const closedPort = 33434

// packetSize is the longest UDP payload under a path MTU.
func packetSize(mtu rdma.MTU) int { return mtu.LinkMTU() - wire.IPv6Len - wire.UDPLen }

// expectedMTU is what a connection to the peer would use.
func (c *check) expectedMTU() rdma.MTU {
	if c.Roced {
		return min(c.prober.MTU, c.peerMTU)
	}
	return c.prober.MTU
}

// findPathMTU tries each path MTU, from the expected one down. Silence at
// the smallest tells nothing of sizes: the peer may never answer such packets.
func (c *check) findPathMTU(ctx context.Context) error {
	for mtu := c.expectedMTU(); mtu >= rdma.MTU256; mtu-- {
		crosses, err := c.crosses(ctx, mtu)
		if crosses {
			c.PathMTU = mtu.Bytes()
			return nil
		}
		if err == nil && mtu == c.expectedMTU() {
			crosses, err = c.crosses(ctx, rdma.MTU256)
			if !crosses {
				return err
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// crosses reports whether a packet of a path MTU reaches the peer. Only roced answers
// a long MAD, so any other host is sent a datagram, which its kernel refuses.
func (c *check) crosses(ctx context.Context, mtu rdma.MTU) (bool, error) {
	tries := 3
	if c.Answered < c.Sent {
		tries = 8 // or a loss would pass for a limit
	}
	for ; tries > 0 && ctx.Err() == nil; tries-- {
		if c.Roced {
			if roundTrip, err := c.probe(mtu); roundTrip > 0 || err != nil {
				return roundTrip > 0, err
			}
		} else if err := c.knock(closedPort, packetSize(mtu)); refused(err) || errors.Is(err, syscall.EMSGSIZE) {
			return refused(err), nil
		}
	}
	return false, nil
}

func refused(knocked error) bool { return errors.Is(knocked, syscall.ECONNREFUSED) }

// knock sends the peer a UDP datagram through the kernel, unfragmented, and returns what ICMP says of it.
func (c *check) knock(port uint16, size int) error {
	peer := c.Options.Peer
	from := netip.AddrPortFrom(c.prober.Source.WithZone(peer.Zone()), 0)
	conn, err := net.DialUDP("udp", net.UDPAddrFromAddrPort(from), net.UDPAddrFromAddrPort(netip.AddrPortFrom(peer, port)))
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := forbidFragments(conn, peer); err != nil {
		return err
	}
	if _, err := conn.Write(make([]byte, size)); err != nil {
		return err
	}
	if err := conn.SetDeadline(time.Now().Add(c.Wait)); err != nil {
		return err
	}
	_, err = conn.Read(make([]byte, 1))
	return err
}

func forbidFragments(conn *net.UDPConn, peer netip.Addr) error {
	level, option := unix.IPPROTO_IP, unix.IP_MTU_DISCOVER
	if peer.Is6() {
		level, option = unix.IPPROTO_IPV6, unix.IPV6_MTU_DISCOVER
	}
	return ipc.Control(conn, func(fd int) error { return unix.SetsockoptInt(fd, level, option, unix.IP_PMTUDISC_DO) })
}
