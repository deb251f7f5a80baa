package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/roced/roced/cmd/rocectl/internal/ping"
	"github.com/roced/roced/cmd/rocectl/internal/text"
)

func pingCommand(g *globals) *cobra.Command {
	o := ping.Options{Interval: 200 * time.Millisecond, Wait: time.Second}
	var source string
	cmd := &cobra.Command{
		Use:   "ping ADDRESS",
		Short: "Check the RoCE path to a host",
		Long: `ping checks reachability, the round trip, the path MTU and the ICRC between this
node and another roced, or any RoCEv2 host with a connection manager. Nothing need
be started there. If the path is not sound, it names the likely cause, and fails.`,
		Example: `  rocectl ping 192.0.2.2
  rocectl ping fe80::2%eth0 --count 100 --interval 10ms`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if o.Count < 1 || o.Wait < time.Millisecond || o.Wait > time.Minute {
				return usagef("--count must be at least 1, and --timeout from 1ms to 1m")
			}
			ctx, stop := interruptible(cmd)
			defer stop()
			if err := findEnds(ctx, &o, source, args[0]); err != nil {
				return err
			}
			return runPing(ctx, g, o)
		},
	}
	flags := cmd.Flags()
	flags.IntVarP(&o.Count, "count", "c", 5, "`number` of probes for the round trip")
	flags.VarP(timeFlag(&o.Interval), "interval", "i", "`time` between them, such as 1 or 10ms")
	flags.VarP(timeFlag(&o.Wait), "timeout", "W", "`time` to wait for each answer")
	flags.StringVarP(&source, "source", "I", "", "this host's `address`, if the route is not to choose it")
	return cmd
}

// findEnds fills in the addresses. Of a name's addresses it takes the first of the source's family.
func findEnds(ctx context.Context, o *ping.Options, source, peer string) (err error) {
	if source != "" {
		o.Source, err = hostAddress(ctx, source, netip.Addr{})
		if err != nil {
			return fmt.Errorf("--source: %w", err)
		}
	}
	o.Peer, err = hostAddress(ctx, peer, o.Source)
	return err
}

// hostAddress gives one host's address, with the index of its zone. like may be the zero Addr.
func hostAddress(ctx context.Context, host string, like netip.Addr) (netip.Addr, error) {
	host = strings.TrimSpace(host)
	if _, _, err := net.SplitHostPort(host); err == nil {
		return netip.Addr{}, usagef("%q has a port, and ping needs none", host)
	}
	found, err := net.DefaultResolver.LookupIPAddr(ctx, strings.Trim(host, "[]"))
	if err != nil {
		return netip.Addr{}, err
	}
	for _, a := range found {
		ip, _ := netip.AddrFromSlice(a.IP)
		ip = ip.Unmap()
		switch {
		case like.IsValid() && like.Is4() != ip.Is4():
		case ip.IsMulticast():
			return ip, usagef("%v is a multicast group; give one host", ip)
		case ip.Is6() && ip.IsLinkLocalUnicast():
			return withZoneIndex(ip, a.Zone)
		default:
			return ip, nil
		}
	}
	return netip.Addr{}, usagef("%q has no address of the same IP version as %v", host, like)
}

func withZoneIndex(ip netip.Addr, zone string) (netip.Addr, error) {
	if _, err := strconv.Atoi(zone); err == nil {
		return ip.WithZone(zone), nil
	}
	netdev, err := net.InterfaceByName(zone)
	if err != nil {
		return ip, usagef("a link-local address needs one of this host's interfaces, as in %v%%eth0", ip)
	}
	return ip.WithZone(strconv.Itoa(netdev.Index)), nil
}

func runPing(ctx context.Context, g *globals, o ping.Options) error {
	o.RunDir, o.Node = g.runDir, g.node()
	o.Progress = func(number int, roundTrip time.Duration) {
		switch {
		case g.json:
		case roundTrip == 0:
			fmt.Printf("probe %d: no answer in %v\n", number, o.Wait)
		default:
			fmt.Printf("probe %d: %.3f ms\n", number, roundTrip.Seconds()*1e3)
		}
	}
	result, err := ping.Run(ctx, o)
	if err == nil && (g.json || result.Sent > 0) {
		err = show(g, result, pingTable)
	}
	if err == nil && result.Cause != "" {
		err = errors.New(result.Peer.String() + ": " + result.Cause + "\nremedy: " + result.Remedy)
	}
	return err
}

func pingTable(t *text.Table, r ping.Result) {
	t.Row()
	t.Row("path", fmt.Sprintf("%v (%s) to %v", r.Source, r.Link, r.Peer))
	t.Row("answers", fmt.Sprintf("%d of %d", r.Answered, r.Sent))
	if r.Answered > 0 {
		t.Row("round trip", fmt.Sprintf("min %.3f, median %.3f, max %.3f ms", r.MinUS/1e3, r.MedianUS/1e3, r.MaxUS/1e3))
	}
	switch {
	case r.PathMTU == 0:
		t.Row("path MTU", "unknown")
	case r.Roced:
		t.Row("path MTU", fmt.Sprint(r.PathMTU, ", by RoCE packets both ways"))
	default:
		t.Row("path MTU", fmt.Sprint(r.PathMTU, ", by UDP and ICMP towards the peer"))
	}
	t.Row("ICRC", r.ICRC)
	for _, warning := range r.Warnings {
		t.Row("warning", warning)
	}
}
