package ping

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

const (
	rewritten    = "NAT, or anything else that rewrites IP or UDP headers, breaks the ICRC"
	routeWithout = "give the hosts a path without it"
)

func (c *check) fail(cause, remedy string) { c.Cause, c.Remedy = cause, remedy }

func (c *check) warn(format string, args ...any) {
	c.Warnings = append(c.Warnings, fmt.Sprintf(format, args...))
}

// explainUnresolved names why there is no next hop, or returns the error if it is not the path's.
func (c *check) explainUnresolved(err error, links []admin.Link) error {
	var errno syscall.Errno
	errors.As(err, &errno)
	switch errno {
	case syscall.ENETUNREACH, syscall.EHOSTUNREACH:
		c.fail("this host has no route to the peer", "see ip route, and that the interface is up")
	case syscall.ENETDOWN:
		c.fail("the interface that leads to the peer is down", "see rocectl link")
	case syscall.ETIMEDOUT:
		c.fail("neither the peer nor a router for it answers ARP or neighbour discovery", "check the address, that the host is up, and the VLAN")
	case syscall.ENODEV, syscall.EADDRNOTAVAIL:
		c.fail("the route to the peer, or the source address, is on an interface that roced does not serve", "see ip route get and rocectl link")
		if slices.ContainsFunc(links, func(l admin.Link) bool { return l.Backend == admin.BackendHardware }) {
			c.Remedy += "; a hardware link cannot send probes, so ping this host from the other end"
		}
	default:
		return err
	}
	return nil
}

// conclude judges what the probes found, and by how much the link's counters grew meanwhile.
func (c *check) conclude(ctx context.Context, grown map[string]uint64) {
	damaged := grown["icrc_errors"]
	if damaged > 0 {
		c.ICRC = ICRCBad
	} else if c.Answered > 0 {
		c.ICRC = ICRCGood
	}
	if len(c.link.Faults) > 0 {
		c.warn("this node has injected faults (%s); rocectl fault clear removes them", strings.Join(c.link.Faults, " "))
	}
	switch {
	case c.Answered == 0 && damaged > 0:
		c.fail("the answers arrive with a wrong ICRC; "+rewritten, routeWithout)
	case c.Answered == 0 && c.link.State != admin.StateActive:
		c.fail(fmt.Sprintf("the link %s is %s", c.Link, c.link.State), "see rocectl link")
	case c.Answered == 0 && grown["send_err"]+grown["cm_send_errors"] > 0:
		c.fail("this host did not send the probes", "see rocectl doctor, and this host's firewall")
	case c.Answered == 0:
		c.explainSilence()
	default:
		c.judgeAnswers(damaged, ctx.Err() == nil)
	}
}

// explainSilence asks the peer's kernel, since its RoCE does not answer.
func (c *check) explainSilence() {
	switch atRoCE := c.knock(wire.Port, 0); {
	case refused(atRoCE):
		c.fail("the peer, or a firewall before it, says that nothing listens on UDP port 4791",
			"start roced or add a RoCEv2 device on the interface that has the address, and let the port through")
	case errors.Is(atRoCE, syscall.EHOSTUNREACH) || errors.Is(atRoCE, syscall.ENETUNREACH) || errors.Is(atRoCE, syscall.EACCES):
		c.fail("the network says that the peer cannot be reached, or that it is forbidden", "check the address, the routers and the firewalls")
	case refused(c.knock(closedPort, 0)):
		c.fail("the peer is up, but its RoCE does not answer: a firewall drops UDP port 4791, or the peer finds our ICRC wrong; "+rewritten,
			"let the port through both ways; if the peer counts ICRC errors, "+routeWithout)
	default:
		c.fail("the peer answers neither RoCE nor other UDP: it is down, has no route back, or a firewall drops both",
			"try ping, and let UDP port 4791 through both ways")
	}
}

func (c *check) judgeAnswers(damaged uint64, finished bool) {
	if c.Answered < c.Sent {
		c.warn("%d of %d probes or their answers were lost", c.Sent-c.Answered, c.Sent)
	}
	if damaged > 0 {
		c.warn("packets with a wrong ICRC reached this link meanwhile: %d; something on the way from this peer or another damages them", damaged)
	}
	expected := c.expectedMTU().Bytes()
	switch {
	case !finished:
	case c.PathMTU == 0 && c.Roced:
		c.fail("short probes pass, and long ones of no path MTU do", "check the MTUs on the way, and try again if the path loses packets")
	case c.PathMTU == 0:
		c.warn("the path MTU is not known: the peer sends no ICMP for a closed UDP port, or a firewall drops it")
	case c.PathMTU < expected:
		c.fail(fmt.Sprintf("packets of path MTU %d, which connections would use, do not get through; those of %d do", expected, c.PathMTU),
			fmt.Sprintf("raise the MTU of every interface on the way to %d, or lower that of %s to %d",
				rdma.MTUOf(expected).LinkMTU(), c.link.Netdev, rdma.MTUOf(c.PathMTU).LinkMTU()))
	case expected < c.link.ActiveMTU:
		c.warn("the route or the peer's link allows less than this link's path MTU of %d; rdma_cm settles on %d, and other programs must be told",
			c.link.ActiveMTU, expected)
	}
}
