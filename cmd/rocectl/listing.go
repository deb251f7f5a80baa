package main

import (
	"context"
	"errors"
	"fmt"
	"io"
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

// listing makes a command that prints the reply to one request. It reads f
// when it runs, after the flags and arguments have set it.
func listing[T any](g *globals, f *admin.Filter, call request[[]T], table func(io.Writer, []T) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, _ []string) error {
		rows, err := ask(cmd.Context(), g, call, *f)
		if err != nil {
			return err
		}
		return list(cmd, g, rows, table)
	}
}

// listCommand makes a listing whose only option is --link.
func listCommand[T any](g *globals, name, summary string, call request[[]T], table func(io.Writer, []T) error) *cobra.Command {
	f := new(admin.Filter)
	cmd := &cobra.Command{Use: name, Short: summary, Args: cobra.NoArgs, RunE: listing(g, f, call, table)}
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
