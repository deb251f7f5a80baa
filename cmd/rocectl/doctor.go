package main

import (
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/roced/roced/cmd/rocectl/internal/doctor"
	"github.com/roced/roced/cmd/rocectl/internal/text"
	"github.com/roced/roced/internal/config"
)

func doctorCommand(g *globals) *cobra.Command {
	var o doctor.Options
	cmd := &cobra.Command{
		Use:   "doctor [INTERFACE...]",
		Short: "Check this host, and say what to change",
		Long: `Check the kernel, privileges, locked memory, UDP port 4791, the RDMA libraries, and each interface's
state, MTU, XDP support and queues. Without an INTERFACE, it takes the running daemon's, else those
of the configuration, else all. It needs no daemon, changes nothing, and sees most as root.
It exits with 1 if it finds a failure; warnings alone give 0.`,
		RunE: func(cmd *cobra.Command, args []string) error {
			o.RunDir, o.Interfaces = g.runDir, args
			settings, err := config.Load(cmd.Flags())
			o.ConfigErr = err
			if err == nil {
				o.Configured = settings.Node.Links
			}
			findings := doctor.Examine(cmd.Context(), o)
			if err := list(g, findings, findingsTable); err != nil {
				return err
			}
			if i := slices.IndexFunc(findings, func(f doctor.Finding) bool { return f.Status == doctor.Failure }); i >= 0 {
				return fmt.Errorf("the %s check failed", findings[i].Check)
			}
			return nil
		},
	}
	cmd.Flags().String("config", "", "the daemon's configuration `file` (default "+config.DefaultFile+")")
	addXDPModeFlag(cmd, &o.XDPMode)
	return cmd
}

func findingsTable(t *text.Table, findings []doctor.Finding) {
	t.Row("STATUS", "CHECK", "NETDEV", "FINDING")
	for _, f := range findings {
		t.Row(f.Status, f.Check, f.Netdev, f.Detail)
		if f.Remedy != "" {
			t.Row(" ", " ", " ", "remedy: "+f.Remedy)
		}
	}
}
