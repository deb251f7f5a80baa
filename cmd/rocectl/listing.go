package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/roced/roced/cmd/rocectl/internal/lab"
	"github.com/roced/roced/cmd/rocectl/internal/text"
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

// hostsOf is globals.hosts, with a name also for a node outside a lab.
func hostsOf(cmd *cobra.Command, g *globals) ([]lab.Host, error) {
	hosts, err := g.hosts(cmd)
	if len(hosts) == 1 && hosts[0].Name == "" {
		hosts[0].Name, _ = os.Hostname()
	}
	return hosts, err
}

func addAllHostsFlag(cmd *cobra.Command, g *globals) {
	cmd.Flags().BoolVarP(&g.allHosts, "all-hosts", "A", false, "ask every host of the lab, and name the host in each row")
}

// hosted is a row that can name its host.
type hosted[T any] interface {
	*T
	SetHost(string)
}

// askAll is ask or, with --all-hosts, joins the rows of every host. A link or a QP need not be on all of them.
func askAll[T any, Row hosted[T]](cmd *cobra.Command, g *globals, call request[[]T], f admin.Filter) (all []T, err error) {
	if !g.allHosts {
		return ask(cmd.Context(), g, call, f)
	}
	hosts, err := hostsOf(cmd, g)
	if err != nil {
		return nil, err
	}
	var notFound []error
	for _, h := range hosts {
		rows, err := ask(cmd.Context(), &globals{runDir: h.RunDir}, call, f)
		if hasStatus(err, http.StatusNotFound) {
			notFound = append(notFound, err)
		} else if err != nil {
			return nil, fmt.Errorf("%s: %w", h.Name, err)
		}
		for i := range rows {
			Row(&rows[i]).SetHost(h.Name)
		}
		all = append(all, rows...)
	}
	if len(notFound) == len(hosts) {
		return nil, notFound[0]
	}
	return all, nil
}

// listing makes a command that prints the reply to one request. It reads f
// when it runs, after the flags and arguments have set it.
func listing[T any, Row hosted[T]](g *globals, f *admin.Filter, call request[[]T], table func(io.Writer, []T) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, _ []string) error {
		rows, err := askAll[T, Row](cmd, g, call, *f)
		if err != nil {
			return err
		}
		return list(cmd, g, rows, table)
	}
}

// listCommand makes a listing whose only options are --link and --all-hosts.
func listCommand[T any, Row hosted[T]](g *globals, name, summary string, call request[[]T], table func(io.Writer, []T) error) *cobra.Command {
	f := new(admin.Filter)
	cmd := &cobra.Command{Use: name, Short: summary, Args: cobra.NoArgs, RunE: listing[T, Row](g, f, call, table)}
	addAllHostsFlag(cmd, g)
	addLinkFlag(cmd, f)
	return cmd
}

// orBlank leaves a table's cell blank if v is not set.
func orBlank[T comparable](v T) any {
	var unset T
	if v == unset {
		return ""
	}
	return v
}

// hostTable is a table whose first column, the host, is left out unless the rows name it.
type hostTable struct {
	*text.Table
	named bool
}

func newHostTable(w io.Writer, named bool, heading ...any) hostTable {
	t := hostTable{text.NewTable(w), named}
	if len(heading) > 0 {
		t.Row(append([]any{"HOST"}, heading...)...)
	}
	return t
}

func (t hostTable) Row(cells ...any) {
	if !t.named {
		cells = cells[1:]
	}
	t.Table.Row(cells...)
}
