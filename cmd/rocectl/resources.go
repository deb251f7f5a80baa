package main

import (
	"github.com/spf13/cobra"

	"github.com/roced/roced/cmd/rocectl/internal/text"
	"github.com/roced/roced/internal/admin"
)

// What processes hold beside their QPs.

func cmCommand(g *globals) *cobra.Command {
	return listCommand(g, "cm", "List the connection manager's listeners and connections", (*admin.Client).CM, cmTable)
}

func cmTable(t *text.Table, ids []admin.CMID) {
	t.HostRow("HOST", "LINK", "STATE", "PS", "LOCAL", "PEER", "LQPN", "RQPN", "PID", "COMM")
	for _, id := range ids {
		t.HostRow(id.Host, id.Link, id.State, id.PortSpace, orBlank(id.Src), orBlank(id.Dst), orBlank(id.LQPN), orBlank(id.RQPN), orBlank(id.PID), id.Command)
	}
}

func resCommand(g *globals) *cobra.Command {
	return listCommand(g, "res", "List each process's objects and memory", (*admin.Client).Resources, resTable)
}

func resTable(t *text.Table, processes []admin.Resources) {
	t.HostRow("HOST", "LINK", "PID", "UID", "CTX", "PD", "CQ", "QP", "SRQ", "MR", "MW", "AH", "CM-ID", "REGIONS", "RINGS", "COMM")
	for _, p := range processes {
		var uid any = p.UID
		if p.UID < 0 {
			uid = ""
		}
		t.HostRow(p.Host, p.Link, orBlank(p.PID), uid, p.Contexts, p.PDs, p.CQs, p.QPs, p.SRQs, p.MRs, p.MWs, p.AHs, p.CMIDs,
			text.Bytes(p.RegionBytes), text.Bytes(p.RingBytes), p.Command)
	}
}
