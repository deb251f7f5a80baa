// Command roced serves RoCEv2 on ordinary Ethernet interfaces.
package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"

	"github.com/roced/roced/internal/config"
	"github.com/roced/roced/internal/version"
)

const description = `roced turns Ethernet interfaces into RoCEv2 devices, with no RDMA kernel module.

Every setting is a flag (--xdp-mode), a variable (ROCED_XDP_MODE) and a key of
the configuration file (xdp-mode), in that order of precedence.

SIGHUP reloads the configuration. SIGINT and SIGTERM stop roced.
It exits with 2 for bad usage or configuration, and 1 for any other failure.`

// failure is an error that a corrected command line or file would not cure.
type failure struct{ error }

func main() {
	stderr := newLogQueue(os.Stderr)
	err := command(stderr).Execute()
	if err != nil {
		_, _ = fmt.Fprintln(stderr, "roced:", err)
	}
	stderr.flush()
	if err == nil {
		return
	}
	if errors.As(err, new(failure)) {
		os.Exit(1)
	}
	os.Exit(2)
}

func command(stderr *logQueue) *cobra.Command {
	var check bool
	var namespacesDir string
	cmd := &cobra.Command{
		Use:           "roced",
		Short:         "Serve RoCEv2 on ordinary Ethernet interfaces",
		Long:          description,
		Example:       "  roced --interface eth0\n  roced --interface eth0 --xdp-mode off --run-dir \"$XDG_RUNTIME_DIR/roced\"",
		Version:       version.String(),
		SilenceErrors: true,
		SilenceUsage:  true,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 {
				return fmt.Errorf("unexpected argument %q; name an interface with --interface, and give a switch its value as in --ecn=false", args[0])
			}
			return nil
		},
		CompletionOptions: cobra.CompletionOptions{HiddenDefaultCmd: true},
		DisableAutoGenTag: true,
		RunE: func(cmd *cobra.Command, _ []string) error {
			load := func() (*config.Settings, error) {
				s, err := config.Load(cmd.Flags())
				if err == nil && len(s.Node.Links) == 0 {
					err = noInterface(s.Node.File)
				}
				return s, err
			}
			settings, err := load()
			if err != nil {
				return err
			}
			if check {
				return settings.Print(cmd.OutOrStdout())
			}
			if err := serve(settings, load, namespacesDir, stderr); err != nil {
				return failure{err}
			}
			return nil
		},
	}
	cmd.SetFlagErrorFunc(func(_ *cobra.Command, err error) error { return fmt.Errorf("%w; see roced --help", err) })
	cmd.Flags().SortFlags = false
	cmd.Flags().BoolVar(&check, "check", false, "check the configuration, print the settings in effect, and exit")
	cmd.Flags().StringVar(&namespacesDir, "namespaces-dir", "", "give each network namespace whose programs connect in this `directory` a node of its own, as for Kubernetes")
	for flag, words := range config.AddFlags(cmd.Flags()) {
		cobra.CheckErr(cmd.RegisterFlagCompletionFunc(flag, cobra.FixedCompletions(words, cobra.ShellCompDirectiveNoFileComp)))
	}
	cmd.AddCommand(&cobra.Command{
		Use:    "man DIR",
		Short:  "Write the manual page into DIR",
		Hidden: true,
		Args:   cobra.ExactArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			return doc.GenManTree(cmd, &doc.GenManHeader{Section: "8", Source: "roced " + version.String()}, args[0])
		},
	})
	return cmd
}

func noInterface(file string) error {
	if file == "" {
		return errors.New("no interface to serve; name one with --interface, such as --interface eth0")
	}
	return fmt.Errorf("%s: no interface to serve; name one with the key \"interface\"", file)
}
