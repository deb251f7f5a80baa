package main

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"os"

	"github.com/spf13/cobra"

	"github.com/roced/roced/cmd/rocectl/internal/decode"
	"github.com/roced/roced/internal/wire"
)

func decodeCommand(g *globals) *cobra.Command {
	var filter decode.Filter
	var summed bool
	cmd := &cobra.Command{
		Use:   "decode FILE",
		Short: "List the RoCE packets of a capture, and check their ICRCs",
		Long: `List the RoCE packets of a pcap or pcapng file, and check their ICRCs. FILE may be compressed
with gzip, and - is standard input. It looks inside VXLAN, Geneve, GRE, ERSPAN and IP-in-IP.
RoCEv1 and other traffic is counted and passed over. An ICRC that the snap length cut off is
unknown. It needs no daemon.`,
		Example: "  rocectl decode --summary roce.pcapng\n  rocectl decode --qp 4711 roce.pcapng\n  rocectl --json decode roce.pcap.gz | jq 'select(.icrc_ok == false)'",
		Args:    cobra.ExactArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			in, name, err := openInput(args[0])
			if err != nil {
				return err
			}
			defer in.Close()
			out := bufio.NewWriter(os.Stdout)
			flows := decode.Flows{}
			use := (&decode.Table{Out: out}).Print
			if summed {
				use = flows.Add
			} else if g.json {
				use = func(p *decode.Packet) error { return json.NewEncoder(out).Encode(p) }
			}
			if file, ok := in.(*os.File); ok && filter.QPs != nil {
				_, _ = decode.Read(io.NewSectionReader(file, 0, math.MaxInt64), filter.Learn) // a pipe cannot be read twice, and damage is told below
			}
			summary, err := decode.Read(flushFirst{in, out}, func(p *decode.Packet) error {
				if filter.QPs != nil && !filter.Selects(p) {
					return nil
				}
				return use(p)
			})
			if summed && (err == nil || summary.Packets > 0) {
				err = cmp.Or(err, list(g, flows.List(), decode.FlowTable))
			}
			if err := cmp.Or(out.Flush(), err); err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
			if !g.json || summary.Cut > 0 || summary.RoCEv1 > 0 {
				fmt.Fprintln(os.Stderr, summary)
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&summed, "summary", false, "print a row for each direction of each QP, instead of its packets")
	cmd.Flags().Func("qp", "only the packets to and from this `QPN`; give it again for more", func(text string) error {
		qpn, err := parseQPN(text)
		filter.QPs = append(filter.QPs, wire.QPN(qpn))
		return err
	})
	return cmd
}

// openInput opens a file, or standard input for -, and says what to call it.
func openInput(path string) (in io.ReadCloser, name string, err error) {
	if path == "-" {
		return io.NopCloser(os.Stdin), "standard input", nil
	}
	in, err = os.Open(path)
	return in, path, err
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
