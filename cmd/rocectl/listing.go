package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/roced/roced/internal/admin"
)

// answerTimeout bounds a request. The socket of a stopped daemon still accepts.
const answerTimeout = 15 * time.Second

// request has the shape of admin.Client's methods.
type request[T any] = func(*admin.Client, context.Context, admin.Filter) (T, error)

// ask makes one request of the daemon.
func ask[T any](ctx context.Context, g *globals, call request[T], f admin.Filter) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	reply, err := call(admin.NewClient(g.runDir), ctx, f)
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("roced in %s gave no answer for %v; see whether it is stopped, and read its log", g.runDir, answerTimeout)
	}
	return reply, err
}

// list prints rows as a JSON array or, for people, with table.
func list[T any](cmd *cobra.Command, g *globals, rows []T, table func(io.Writer, []T) error) error {
	if g.json {
		return printJSON(cmd.OutOrStdout(), append([]T{}, rows...)) // [] rather than null
	}
	return table(cmd.OutOrStdout(), rows)
}

// listCommand makes a subcommand that prints the reply to one request.
func listCommand[T any](g *globals, name, summary string, call request[[]T], table func(io.Writer, []T) error) *cobra.Command {
	var f admin.Filter
	cmd := &cobra.Command{
		Use:   name,
		Short: summary,
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			rows, err := ask(cmd.Context(), g, call, f)
			if err != nil {
				return err
			}
			return list(cmd, g, rows, table)
		},
	}
	addLinkFlag(cmd, &f)
	return cmd
}

// addLinkFlag gives cmd and its subcommands --link.
func addLinkFlag(cmd *cobra.Command, f *admin.Filter) {
	cmd.PersistentFlags().StringVarP(&f.Link, "link", "l", "", "only this link, by device or interface `name`")
}

// qpnValue is a QP number on the command line: decimal, as rocectl and rdma
// print it, or hexadecimal, as perftest and tshark do. 0 means that none is set.
type qpnValue uint32

func (q *qpnValue) Set(s string) error {
	digits, hex := strings.CutPrefix(strings.ToLower(s), "0x")
	base := 10
	if hex {
		base = 16
	}
	n, err := strconv.ParseUint(digits, base, 24)
	if err != nil || n == 0 {
		return errors.New("a QP number is 1 to 16777215, or 0x1 to 0xffffff")
	}
	*q = qpnValue(n)
	return nil
}

func (q *qpnValue) String() string { return strconv.Itoa(int(*q)) }
func (q *qpnValue) Type() string   { return "QPN" }

// qpnArgument checks the argument count with count, and stores the first in f.
func qpnArgument(f *admin.Filter, count cobra.PositionalArgs) cobra.PositionalArgs {
	return cobra.MatchAll(count, func(_ *cobra.Command, args []string) error {
		if len(args) == 0 {
			return nil
		}
		if err := (*qpnValue)(&f.QPN).Set(args[0]); err != nil {
			return fmt.Errorf("%q: %w", args[0], err)
		}
		return nil
	})
}

// orBlank leaves a table's cell blank if v is not set.
func orBlank[T comparable](v T) any {
	var unset T
	if v == unset {
		return ""
	}
	return v
}
