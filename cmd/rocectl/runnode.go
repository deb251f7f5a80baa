package main

import (
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/cmd/rocectl/internal/check"
	"github.com/roced/roced/cmd/rocectl/internal/lab"
	"github.com/roced/roced/cmd/rocectl/internal/run"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/admin"
)

// runWithNode is rocectl run --interface.
func runWithNode(cmd *cobra.Command, g *globals, netdev string, args []string, options run.Options, checks check.Options, trace traceFile) error {
	if strings.TrimSpace(netdev) == "" {
		return usagef("--interface needs the name of an interface, such as eth0")
	}
	config := lab.Config{Hosts: 1, Interface: netdev}
	// A run directory that the user has named lets a probe or a second shell find the node.
	// An image may name one in its environment and then be run with a read-only root.
	if cmd.Flags().Changed("run-dir") || g.runDir != abi.DefaultRunDir && canCreateIn(g.runDir) {
		dir, err := filepath.Abs(g.runDir)
		if err != nil {
			return err
		}
		config.RunDir = dir
	}
	l, err := lab.Start(config)
	if err != nil {
		return err
	}
	defer l.Close()

	options.RunDir = l.RunDir()
	links, err := admin.NewClient(options.RunDir).Links(cmd.Context())
	if err != nil {
		return err
	}
	launch, err := run.Prepare(args, os.Environ(), links, options)
	if err != nil {
		return err
	}
	for _, link := range links {
		if link.Fallback != "" {
			say("%s falls back to the %s back end: %s", link.Netdev, link.Backend, link.Fallback)
		}
	}
	if launch.Note != "" {
		say("%s", launch.Note)
	}
	return exit(trace.around(l.Hosts, false, launch.Env, func(env []string) (lab.Status, error) { return runInLab(l, checks, args, env) }))
}

func canCreateIn(dir string) bool {
	return os.MkdirAll(dir, 0o755) == nil && unix.Access(dir, unix.W_OK) == nil
}
