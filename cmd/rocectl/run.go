package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/cmd/rocectl/internal/lab"
	"github.com/roced/roced/cmd/rocectl/internal/run"
	"github.com/roced/roced/internal/abi"
)

type runOptions struct {
	run.Options
	observers
	netdev string
}

func runCommand(g *globals) *cobra.Command {
	var o runOptions
	cmd := &cobra.Command{
		Use:   "run [flags] -- COMMAND [ARG...]",
		Short: "Run an unmodified RDMA program on this node",
		Long: `Run replaces itself with COMMAND, in an environment where the stock libibverbs
and librdmacm find roced's devices. The command's children find them too.

On a link that hardware owns, the command runs on the kernel's device instead.
A process gets one kind or the other: that of --link, or of a device that its
arguments name, or else hardware if any is active.

With --interface no daemon is needed: run starts a node on that interface, for as
long as the command runs. That needs no capability, and no writable root. The
node takes its settings from roced's variables, such as ROCED_XDP_MODE.

With --check, run stays beside the command, explains its failed verbs and
completions, and reports what passes here and fails on hardware. With --trace,
it writes a timeline of the command's requests.

With ROCED_DEBUG=1, the cause of every refused call goes to standard error.`,
		Example: `  rocectl run -- ibv_devinfo
  rocectl run -- ib_write_bw 192.0.2.2
  rocectl run --check -- ./app
  rocectl run --interface eth0 -- ib_write_bw`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error { return o.run(cmd, g, args) },
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false) // flags after COMMAND are its own
	flags.StringVar(&o.netdev, "interface", "", "run a node on the interface of this `name`, for as long as the command")
	flags.StringVar(&o.Link, "link", "", "device or interface `name` that decides between roced and hardware")
	flags.BoolVar(&o.SharePages, "share-pages", false, "move the pages of large regions to shared memory, for speed")
	o.addFlags(flags)
	return cmd
}

func (o *runOptions) run(cmd *cobra.Command, g *globals, args []string) (err error) {
	if err := o.checks.Validate(); err != nil {
		return usageError{err}
	}
	l := &lab.Lab{Hosts: []lab.Host{{RunDir: g.runDir}}} // it stands for the daemon
	ownNode := cmd.Flags().Changed("interface")
	if ownNode {
		l, err = startNode(cmd, g, o.netdev)
		if err != nil {
			return err
		}
		defer l.Close()
	}
	links, err := l.Nodes(answerTimeout)[0].Links(cmd.Context())
	if err != nil {
		return err
	}
	observed := o.checks.Enabled() || o.trace != ""
	o.RunDir, o.SoftwareOnly = l.RunDir(), observed
	launch, err := run.Prepare(args, os.Environ(), links, o.Options)
	if err != nil {
		return err
	}
	for _, link := range links {
		if ownNode && link.Fallback != "" {
			say("%s falls back to the %s back end: %s", link.Netdev, link.Backend, link.Fallback)
		}
	}
	if launch.Note != "" {
		say("%s", launch.Note)
	}
	if !ownNode && !observed {
		return fmt.Errorf("cannot run %s: %w", launch.Path, unix.Exec(launch.Path, args, launch.Env))
	}
	return exit(o.observe(l, false, launch.Env, func(l *lab.Lab, env run.Env) (lab.Status, error) {
		if ownNode {
			return l.Run(l.Hosts[0], args, env)
		}
		return lab.RunChild(launch.Path, args, env)
	}))
}

// startNode carries out --interface.
func startNode(cmd *cobra.Command, g *globals, netdev string) (l *lab.Lab, err error) {
	if strings.TrimSpace(netdev) == "" {
		return nil, usagef("--interface needs the name of an interface, such as eth0")
	}
	config := lab.Config{Hosts: 1, Interface: netdev}
	// A run directory that the user has named lets a probe or a second shell find the node.
	// An image may name one in its environment and then be run with a read-only root.
	if cmd.Flags().Changed("run-dir") || g.runDir != abi.DefaultRunDir && canCreateIn(g.runDir) {
		config.RunDir, err = filepath.Abs(g.runDir)
		if err != nil {
			return nil, err
		}
	}
	return lab.Start(config)
}

func canCreateIn(dir string) bool {
	return os.MkdirAll(dir, 0o755) == nil && unix.Access(dir, unix.W_OK) == nil
}
