package main

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/roced/roced/cmd/rocectl/internal/decode"
)

func init() { register(decodeCommand) }

func decodeCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "decode FILE",
		Short: "List the RoCE packets of a capture, and check their ICRCs",
		Long: `List the RoCE packets of a pcap or pcapng file, and check their ICRCs. FILE may be compressed
with gzip, and - is standard input. It looks inside VXLAN, Geneve, GRE, ERSPAN and IP-in-IP.
RoCEv1 and other traffic is counted and passed over. An ICRC that the snap length cut off is
unknown. It needs no daemon.`,
		Example: "  rocectl decode roce.pcapng\n  rocectl --json decode roce.pcap.gz | jq 'select(.icrc_ok == false)'",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			in, name := cmd.InOrStdin(), "standard input"
			if args[0] != "-" {
				file, err := os.Open(args[0])
				if err != nil {
					return err
				}
				defer file.Close()
				in, name = file, args[0]
			}
			out := bufio.NewWriter(cmd.OutOrStdout())
			each := (&decode.Table{Out: out}).Print
			if g.json {
				each = func(p *decode.Packet) error { return printJSON(out, p) }
			}
			summary, err := decode.Read(flushFirst{in, out}, each)
			if err := cmp.Or(out.Flush(), err); err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
			if !g.json || summary.Cut > 0 || summary.RoCEv1 > 0 {
				fmt.Fprintln(cmd.ErrOrStderr(), summary)
			}
			return nil
		},
	}
}

// flushFirst shows what has been decoded before it waits for more of a live capture.
type flushFirst struct {
	in  io.Reader
	out *bufio.Writer
}

func (f flushFirst) Read(b []byte) (int, error) {
	if err := f.out.Flush(); err != nil {
		return 0, err
	}
	return f.in.Read(b)
}
