package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/roced/roced/cmd/rocectl/internal/text"
	"github.com/roced/roced/internal/admin"
)

func linkCommand(g *globals) *cobra.Command {
	f := new(admin.Filter)
	cmd := &cobra.Command{
		Use:   "link",
		Short: "List the RDMA devices",
		Long:  "List the RDMA devices: state, RoCE MTU, back end and why, XDP mode, and addresses.\nIt fails until the node serves, so a script can wait on it.",
		Args:  cobra.NoArgs,
		RunE:  listing(g, f, namedLinks, linkTable),
	}
	cmd.AddCommand(&cobra.Command{
		Use:    "show [LINK]",
		Short:  "Show a link's details and its GID table",
		Args:   cobra.MaximumNArgs(1),
		PreRun: func(_ *cobra.Command, args []string) { f.Link = cmp.Or(strings.Join(args, ""), f.Link) },
		RunE:   listing(g, f, namedLinks, linkDetails),
	})
	addLinkFlag(cmd, f)
	return cmd
}

func reloadCommand(g *globals) *cobra.Command {
	reload := func(c *admin.Client, ctx context.Context, _ admin.Filter) ([]admin.Link, error) {
		return c.Reload(ctx)
	}
	return &cobra.Command{
		Use:   "reload",
		Short: "Make the daemon read its configuration again",
		Long:  "Make the daemon read its configuration again, and list the links that result.\nAfter an error, the running configuration stays.",
		Args:  cobra.NoArgs,
		RunE:  listing(g, new(admin.Filter), reload, linkTable),
	}
}

func namedLinks(c *admin.Client, ctx context.Context, f admin.Filter) ([]admin.Link, error) {
	links, err := c.Links(ctx)
	if err != nil || f.Link == "" {
		return links, err
	}
	links = slices.DeleteFunc(links, func(l admin.Link) bool { return l.Name != f.Link && l.Netdev != f.Link })
	if len(links) == 0 {
		return nil, fmt.Errorf("no link is named %q; rocectl link lists them", f.Link)
	}
	return links, nil
}

func linkTable(t *text.Table, links []admin.Link) {
	t.Row("LINK", "NETDEV", "STATE", "MTU", "BACKEND", "XDP", "TRAINS", "GIDS", "REASON")
	for _, l := range links {
		var gids []string
		for _, gid := range l.GIDs {
			gids = append(gids, gid.Addr.String())
		}
		reason := l.Reason
		if len(l.Faults) > 0 {
			reason = fmt.Sprintf("injected faults: %s; %s", strings.Join(l.Faults, " "), reason)
		}
		t.Row(l.Name, l.Netdev, l.State, orBlank(l.ActiveMTU), l.Backend, l.XDPMode, onOff(l.Trains), strings.Join(gids, ","), reason)
	}
}

func linkDetails(t *text.Table, links []admin.Link) {
	for i, l := range links {
		if i > 0 {
			t.Row()
		}
		t.Pairs("link", l.Name, "port", l.Port, "netdev", l.Netdev, "state", l.State,
			"backend", l.Backend, "reason", l.Reason, "offload", l.Offload, "driver", l.Driver,
			"mac", l.MAC, "mtu", l.MTU, "active_mtu", l.ActiveMTU, "xdp_mode", l.XDPMode,
			"trains", onOff(l.Trains), "zero_copy", onOff(l.ZeroCopy), "queues", l.Queues, "workers", l.Workers)
		for _, fault := range l.Faults {
			t.Row("fault", fault)
		}
		for _, gid := range l.GIDs {
			entry := fmt.Sprintf("%s dev %s", gid.Addr, gid.Netdev)
			if gid.VLAN != 0 {
				entry += fmt.Sprint(" vlan ", gid.VLAN)
			}
			t.Row(fmt.Sprint("gid ", gid.Index), entry)
		}
	}
}

func onOff(on bool) string {
	if on {
		return "on"
	}
	return "off"
}
