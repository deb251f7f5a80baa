package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/roced/roced/cmd/rocectl/internal/lab"
	"github.com/roced/roced/cmd/rocectl/internal/text"
	"github.com/roced/roced/internal/admin"
)

// answerTimeout bounds each request of a daemon.
const answerTimeout = 15 * time.Second

// node returns the client of the one node that rocectl is pointed at.
func (g *globals) node() *admin.Client {
	node := admin.NewClient(g.runDir)
	node.Host, _ = os.Hostname()
	node.Timeout = answerTimeout
	return node
}

// nodes returns those of the lab that --lab names, or that rocectl is in. Otherwise, and with --run-dir, it returns the one node.
func (g *globals) nodes(cmd *cobra.Command) ([]*admin.Client, error) {
	l, err := lab.Named(g.lab)
	if l == nil || cmd.Flags().Changed("run-dir") {
		return []*admin.Client{g.node()}, err
	}
	return l.Nodes(answerTimeout), nil
}

// askEach joins the rows of all nodes. A link, a QP or a fault need not be on every one.
func askEach[T any](cmd *cobra.Command, g *globals, ask func(*admin.Client) ([]T, error)) (all []T, err error) {
	nodes, err := g.nodes(cmd)
	if err != nil {
		return nil, err
	}
	var notFound []error
	for _, node := range nodes {
		rows, err := ask(node)
		switch refusal, refused := errors.AsType[*admin.Error](err); {
		case refused && refusal.Status == http.StatusNotFound:
			notFound = append(notFound, err)
		case refused && refusal.Status == http.StatusBadRequest:
			return nil, usageError{err}
		case err != nil && g.allHosts:
			return nil, fmt.Errorf("%s: %w", node.Host, err)
		case err != nil:
			return nil, err
		}
		all = append(all, rows...)
	}
	if len(notFound) == len(nodes) {
		return nil, notFound[0]
	}
	return all, nil
}

// request has the shape of admin.Client's methods. Its rows embed admin.OnHost.
type request[T any] = func(*admin.Client, context.Context, admin.Filter) ([]T, error)

// ask makes a request of the node or, with --all-hosts, of every host.
func ask[T any](cmd *cobra.Command, g *globals, call request[T], f admin.Filter) ([]T, error) {
	if !g.allHosts {
		return call(g.node(), cmd.Context(), f)
	}
	return askEach(cmd, g, func(node *admin.Client) ([]T, error) {
		rows, err := call(node, cmd.Context(), f)
		for i := range rows {
			any(&rows[i]).(interface{ SetHost(string) }).SetHost(node.Host)
		}
		return rows, err
	})
}

func addAllHostsFlag(cmd *cobra.Command, g *globals) {
	cmd.Flags().BoolVarP(&g.allHosts, "all-hosts", "A", false, "ask every host of the lab, and name the host in each row")
}

// show prints a result as one line of JSON or, for people, as fill lays it out.
func show[T any](g *globals, result T, fill func(*text.Table, T)) error {
	if g.json {
		return json.NewEncoder(os.Stdout).Encode(result)
	}
	t := text.NewTable(os.Stdout)
	t.ShowHosts = g.allHosts
	fill(t, result)
	return t.Flush()
}

// list is show for rows. In JSON, none are [] rather than null.
func list[T any](g *globals, rows []T, fill func(*text.Table, []T)) error {
	return show(g, append([]T{}, rows...), fill)
}

// listing makes a command that prints the reply to one request. It reads f
// when it runs, after the flags and arguments have set it.
func listing[T any](g *globals, f *admin.Filter, call request[T], fill func(*text.Table, []T)) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, _ []string) error {
		rows, err := ask(cmd, g, call, *f)
		if err != nil {
			return err
		}
		return list(g, rows, fill)
	}
}

// listCommand makes a listing whose only options are --link and --all-hosts.
func listCommand[T any](g *globals, name, summary string, call request[T], fill func(*text.Table, []T)) *cobra.Command {
	f := new(admin.Filter)
	cmd := &cobra.Command{Use: name, Short: summary, Args: cobra.NoArgs, RunE: listing(g, f, call, fill)}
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
