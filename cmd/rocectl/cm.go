package main

import (
	"io"

	"github.com/spf13/cobra"

	"github.com/roced/roced/internal/admin"
)

func init() {
	register(func(g *globals) *cobra.Command {
		return listCommand(g, "cm", "List the connection manager's listeners and connections", (*admin.Client).CM, cmTable)
	})
}

func cmTable(w io.Writer, ids []admin.CMID) error {
	t := newHostTable(w, len(ids) > 0 && ids[0].Host != "", "LINK", "STATE", "PS", "LOCAL", "PEER", "LQPN", "RQPN", "PID", "COMM")
	for _, id := range ids {
		t.Row(id.Host, id.Link, id.State, id.PortSpace, orBlank(id.Src), orBlank(id.Dst), orBlank(id.LQPN), orBlank(id.RQPN), orBlank(id.PID), id.Command)
	}
	return t.Flush()
}
