package main

import (
	"bytes"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/roced/roced/cmd/rocectl/internal/report"
	"github.com/roced/roced/cmd/rocectl/internal/timeline"
)

func reportCommand(g *globals) *cobra.Command {
	var output string
	cmd := &cobra.Command{
		Use:   "report FILE",
		Short: "Sum up a trace, and say what a better program would do",
		Long: `Report reads a file of rocectl lab --trace or rocectl run --trace, and prints the operations, the traffic
between hosts, where requests waited, and remarks on what slows the programs down. - is standard input. It needs no daemon.`,
		Example: "  rocectl lab --hosts 4 --trace job.json -- mpirun -n 4 ./app\n  rocectl report job.json -o report.html",
		Args:    cobra.ExactArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			in, name, err := openInput(args[0])
			if err != nil {
				return err
			}
			defer in.Close()
			trace, err := timeline.Read(in)
			if err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
			r := report.Of(trace)
			if output != "" {
				if err := writePage(r, output, args[0]); err != nil {
					return err
				}
			}
			return show(g, r, report.Table)
		},
	}
	cmd.Flags().StringVarP(&output, "output", "o", "", "also write the report to this `file`, as one HTML page with charts")
	return cmd
}

func writePage(r *report.Report, path, tracePath string) error {
	page, _ := os.Stat(path) // it need not exist
	if trace, err := os.Stat(tracePath); err == nil && os.SameFile(page, trace) {
		return usagef("-o names the trace itself; give the page another file")
	}
	var html bytes.Buffer
	if err := r.WritePage(&html); err != nil {
		return err
	}
	return os.WriteFile(path, html.Bytes(), 0o666)
}
