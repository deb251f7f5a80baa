package main

import (
	"io"

	"github.com/spf13/cobra"

	"github.com/roced/roced/cmd/rocectl/internal/text"
	"github.com/roced/roced/internal/admin"
)

func init() {
	register(func(g *globals) *cobra.Command {
		return listCommand(g, "res", "List each process's objects and memory", (*admin.Client).Resources, resTable)
	})
}

func resTable(w io.Writer, processes []admin.Resources) error {
	t := newHostTable(w, len(processes) > 0 && processes[0].Host != "", "LINK", "PID", "UID", "CTX", "PD", "CQ", "QP", "SRQ", "MR", "MW", "AH", "CM-ID", "REGIONS", "RINGS", "COMM")
	for _, p := range processes {
		var uid any = p.UID
		if p.UID < 0 {
			uid = ""
		}
		t.Row(p.Host, p.Link, orBlank(p.PID), uid, p.Contexts, p.PDs, p.CQs, p.QPs, p.SRQs, p.MRs, p.MWs, p.AHs, p.CMIDs,
			text.Bytes(p.RegionBytes), text.Bytes(p.RingBytes), p.Command)
	}
	return t.Flush()
}
