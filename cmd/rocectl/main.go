// Command rocectl inspects, measures and troubleshoots a roced node.
//
// The files of this package turn flags into calls and results into output; the
// work itself is done by the packages under internal.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/roced/roced/cmd/rocectl/internal/lab"
	"github.com/roced/roced/cmd/rocectl/internal/text"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/version"
)

// Exit statuses, which scripts depend on.
const (
	exitOK      = 0
	exitFailure = 1
	exitUsage   = 2
)

// globals holds the flags that every subcommand takes. They have their values
// by the time a subcommand's RunE is called.
type globals struct {
	runDir string
	lab    string
	json   bool

	allHosts bool // of the commands that have --all-hosts
	started  bool // Cobra's errors have no types, but all that come before this is set are about usage
}

// An error from a subcommand's RunE exits with status 1, unless usagef made it; bad flags and arguments exit with status 2.
var subcommands = []func(*globals) *cobra.Command{
	labCommand, runCommand, demoCommand, faultCommand, whyCommand, reportCommand, decodeCommand, doctorCommand, pingCommand, perfCommand,
	linkCommand, reloadCommand, qpCommand, cmCommand, resCommand, statCommand, topCommand, captureCommand,
}

// usageError is a mistake in the command line.
type usageError struct{ error }

func usagef(format string, args ...any) error {
	return usageError{fmt.Errorf(format, args...)}
}

// commandEnded carries the status of the user's command out of RunE, and why it could not run, if so.
type commandEnded struct {
	status lab.Status
	err    error
}

func (commandEnded) Error() string { return "the command ended" }

// exit is what RunE returns to end rocectl as the user's command ended.
func exit(status lab.Status, err error) error { return commandEnded{status, err} }

func main() {
	lab.Main()
	os.Exit(execute())
}

func execute() int {
	g := new(globals)
	cmd, err := newRoot(g).ExecuteC()
	if err == nil {
		return exitOK
	}
	if ended, ok := errors.AsType[commandEnded](err); ok {
		if ended.err != nil {
			say("%v", ended.err)
		}
		ended.status.Exit()
	}
	say("%v", err)
	if !g.started || errors.As(err, new(usageError)) {
		fmt.Fprintf(os.Stderr, "Run '%s --help' for usage.\n", cmd.CommandPath())
		return exitUsage
	}
	return exitFailure
}

// say writes a message of rocectl's own to standard error.
func say(format string, args ...any) {
	fmt.Fprintln(os.Stderr, "rocectl:", text.EscapeLines(fmt.Sprintf(format, args...)))
}

func newRoot(g *globals) *cobra.Command {
	root := &cobra.Command{
		Use:   "rocectl",
		Short: "Run an RDMA lab, or inspect, measure and troubleshoot a roced node",
		Long: `rocectl talks to the roced daemon through the sockets in its run directory.
rocectl lab needs no daemon: it runs a cluster of its own for as long as a command.

It exits with 0 on success, 1 on failure and 2 on wrong usage.`,
		Version:           version.String(),
		SilenceErrors:     true,
		SilenceUsage:      true,
		DisableAutoGenTag: true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			g.started = true
			if !cmd.Flags().Changed("run-dir") {
				g.runDir = abi.RunDir()
			}
			if err := g.enterLab(cmd); err != nil {
				return err
			}
			// The verbs package and the programs that rocectl starts look here.
			return os.Setenv(abi.RunDirEnv, g.runDir)
		},
		RunE: func(*cobra.Command, []string) error {
			return usagef("no command given")
		},
	}
	flags := root.PersistentFlags()
	flags.StringVar(&g.runDir, "run-dir", abi.DefaultRunDir, "`directory` of the daemon's sockets; also $"+abi.RunDirEnv)
	flags.StringVar(&g.lab, "lab", "", "act on the lab of this `name`, which rocectl lab up has started")
	flags.BoolVarP(&g.json, "json", "j", false, "print JSON")
	for _, build := range subcommands {
		root.AddCommand(build(g))
	}
	return root
}

// interruptible returns a context that ends on Ctrl-C, SIGTERM or SIGHUP, for
// a command that has something to finish or to clean up. Should that hang, as on
// a full pipe, the signals end the process again after a while.
func interruptible(cmd *cobra.Command) (context.Context, context.CancelFunc) {
	ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	context.AfterFunc(ctx, func() { time.AfterFunc(3*time.Second, stop) })
	return ctx, stop
}
