package main

import (
	"context"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/roced/roced/cmd/rocectl/internal/text"
	"github.com/roced/roced/internal/admin"
)

var (
	qpTypes  = []string{"RC", "UC", "UD", "GSI", "SMI", "RAW_PACKET", "XRC_INI", "XRC_TGT", "DRIVER"}
	qpStates = []string{"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"}
)

// qpFilter selects QPs. The daemon applies the embedded part.
type qpFilter struct {
	admin.Filter
	pid           int
	rqpn          uint32
	types, states []string
	peer          netip.Addr
}

func (f *qpFilter) addFlags(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.IntVar(&f.pid, "pid", 0, "only the QPs of this process")
	flags.Var(qpnFlag(&f.rqpn), "rqpn", "only QPs connected to this remote QP")
	flags.TextVar(&f.peer, "peer", netip.Addr{}, "only QPs connected to this `address`")
	flags.Func("type", "only these `types`, such as rc,ud", oneOf(&f.types, qpTypes))
	flags.Func("state", "only these `states`, such as rts,err", oneOf(&f.states, qpStates))
}

func (f *qpFilter) rejects(qp admin.QP) bool {
	return f.pid != 0 && qp.PID != f.pid ||
		f.rqpn != 0 && qp.RQPN != f.rqpn ||
		f.types != nil && !slices.Contains(f.types, qp.Type) ||
		f.states != nil && !slices.Contains(f.states, qp.State) ||
		f.peer.IsValid() && (qp.Detail == nil || qp.Detail.Dst != f.peer.Unmap().WithZone(""))
}

func (f *qpFilter) fetch(c *admin.Client, ctx context.Context, base admin.Filter) ([]admin.QP, error) {
	qps, err := c.QPs(ctx, base)
	if err == nil && base.QPN != 0 && len(qps) == 0 {
		err = &admin.Error{Status: http.StatusNotFound, Message: fmt.Sprintf("there is no QP %d; rocectl qp lists them", base.QPN)}
	}
	return slices.DeleteFunc(qps, f.rejects), err
}

func killQP(c *admin.Client, ctx context.Context, f admin.Filter) ([]admin.QP, error) {
	qp, err := c.KillQP(ctx, f)
	return []admin.QP{qp}, err
}

func qpCommand(g *globals) *cobra.Command {
	var f qpFilter
	cmd := &cobra.Command{
		Use:     "qp",
		Short:   "List the queue pairs",
		Example: "  rocectl qp --state err\n  rocectl qp --link eth0 --peer 192.0.2.2",
		Args:    cobra.NoArgs,
		RunE:    listing(g, &f.Filter, f.fetch, qpTable),
	}
	show := &cobra.Command{
		Use:   "show [QPN]",
		Short: "Show a QP's attributes, queues, counters and last error",
		Args:  qpnArgument(&f.Filter, cobra.MaximumNArgs(1)),
		RunE:  listing(g, &f.Filter, f.fetch, qpDetails),
	}
	kill := &cobra.Command{
		Use:   "kill QPN",
		Short: "Move a QP to the error state",
		Long:  "Move a QP to the error state. Its work requests are flushed, and its program gets a fatal QP event.\nIt needs root or the daemon's admin-group.",
		Args:  qpnArgument(&f.Filter, cobra.ExactArgs(1)),
		RunE:  listing(g, &f.Filter, killQP, qpTable),
	}
	addLinkFlag(cmd, &f.Filter)
	f.addFlags(cmd)
	f.addFlags(show)
	addAllHostsFlag(cmd, g)
	addAllHostsFlag(show, g)
	cmd.AddCommand(show, kill)
	return cmd
}

func qpTable(t *text.Table, qps []admin.QP) {
	t.HostRow("HOST", "LINK", "LQPN", "TYPE", "STATE", "PEER", "RQPN", "SQ-PSN", "RQ-PSN", "PID", "COMM")
	for _, qp := range qps {
		var peer netip.Addr
		if qp.Detail != nil {
			peer = qp.Detail.Dst
		}
		t.HostRow(qp.Host, qp.Link, qp.LQPN, qp.Type, qp.State, orBlank(peer), orBlank(qp.RQPN), qp.SQPSN, qp.RQPSN, orBlank(qp.PID), qp.Command)
	}
}

func qpDetails(t *text.Table, qps []admin.QP) {
	for i, qp := range qps {
		if i > 0 {
			t.Row()
		}
		if qp.Host != "" {
			t.Row("host", qp.Host)
		}
		t.Pairs("link", qp.Link, "lqpn", fmt.Sprintf("%d (%#x)", qp.LQPN, qp.LQPN), "rqpn", fmt.Sprintf("%d (%#x)", qp.RQPN, qp.RQPN),
			"type", qp.Type, "state", qp.State, "pid", orBlank(qp.PID), "comm", qp.Command, "sq_psn", qp.SQPSN, "rq_psn", qp.RQPSN)
		d := qp.Detail
		if d == nil {
			continue
		}
		if d.MigState != "" {
			t.Pairs("path_mig_state", d.MigState, "alt_src", d.AltSrc, "alt_dst", d.AltDst)
		}
		t.Pairs("last_error", d.LastError, "src", orBlank(d.Src), "dst", orBlank(d.Dst), "path_mtu", d.PathMTU,
			"traffic_class", d.TrafficClass, "hop_limit", d.HopLimit, "qkey", fmt.Sprintf("%#x", d.QKey),
			"access", strings.Join(d.Access, ","), "timeout", d.Timeout, "retry_cnt", d.RetryCount,
			"rnr_retry", d.RNRRetry, "min_rnr_timer", d.MinRNRTimer,
			"max_rd_atomic", d.MaxRdAtomic, "max_dest_rd_atomic", d.MaxDestRdAtomic,
			"sq_queued", fmt.Sprintf("%d of %d", d.SendQueued, d.SendDepth),
			"rq_queued", fmt.Sprintf("%d of %d%s", d.RecvQueued, d.RecvDepth, map[bool]string{true: ", in an SRQ"}[d.SRQ]),
			"worker", d.Worker, "window", d.Window, "rtt_us", fmt.Sprintf("%.1f", d.RTTMicros))
		if r := d.Oldest; r.Op != "" {
			t.Row("oldest", fmt.Sprintf("%s of %d bytes, wr_id %d, for %v", r.Op, r.Length, r.ID, r.Age.Round(time.Microsecond)))
		}
		for _, c := range qpCounters(d.Counters) {
			t.Row(c.name, c.value)
		}
	}
}
