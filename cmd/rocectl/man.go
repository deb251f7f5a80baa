//go:build man

package main

import (
	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"

	"github.com/roced/roced/internal/version"
)

// The man pages are written at build time, by `go run -tags man . man DIR`.
// The tag keeps a Markdown renderer out of the command itself.
func init() {
	subcommands = append(subcommands, func(*globals) *cobra.Command {
		return &cobra.Command{
			Use:    "man DIR",
			Hidden: true,
			Args:   cobra.ExactArgs(1),
			RunE: func(cmd *cobra.Command, args []string) error {
				header := &doc.GenManHeader{Section: "1", Source: "roced " + version.String(), Manual: "roced manual"}
				return doc.GenManTree(cmd.Root(), header, args[0])
			},
		}
	})
}
