package main

import (
	"errors"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/roced/roced/cmd/rocectl/internal/lab"
	"github.com/roced/roced/cmd/rocectl/internal/run"
	"github.com/roced/roced/cmd/rocectl/internal/text"
)

func labUpCommand() *cobra.Command {
	var o labOptions
	var foreground bool
	cmd := &cobra.Command{
		Use:   "up NAME [flags]",
		Short: "Start a lab that stays until lab down",
		Long: `Up starts a lab in the background, and returns when it is ready. From any terminal of this user,
"rocectl lab exec --lab NAME" then runs commands on its hosts, and the other commands take --lab NAME too.`,
		Example: "  rocectl lab up ci --hosts 3 --check",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			o.Name = args[0]
			if err := errors.Join(lab.CheckName(o.Name), o.complete(cmd)); err != nil {
				return usageError{err}
			}
			if !foreground {
				// The flag goes before any "--".
				at := slices.Index(append(slices.Clone(os.Args), "--"), "--")
				return exit(lab.Detach(slices.Insert(os.Args, at, "--foreground")[1:]))
			}
			holder, err := lab.Reserve(o.Name)
			if err != nil {
				return err
			}
			status, err := o.withLab(cmd, "", func(l *lab.Lab, _ run.Env) (lab.Status, error) {
				if err := holder.Hold(l); err != nil {
					return lab.Exited(exitFailure), err
				}
				return lab.Exited(exitOK), nil
			})
			if err != nil {
				say("%v", err)
			}
			holder.Release(status)
			return exit(status, nil)
		},
	}
	o.addFlags(cmd)
	cmd.Flags().BoolVar(&foreground, "foreground", false, "stay with the lab, and end it on SIGINT or SIGTERM")
	return cmd
}

func labDownCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "down NAME",
		Short: "End a lab, with all that runs in it",
		Long: `Down ends a lab that "rocectl lab up" has started. It prints the nodes' log, the faults' hits and the
summary of --check, and fails as --check and --require-hits call for.`,
		Args: cobra.ExactArgs(1),
		RunE: func(_ *cobra.Command, args []string) error { return exit(lab.Down(args[0])) },
	}
}

type listedLab struct {
	Name    string `json:"name"`
	Hosts   int    `json:"hosts"`
	Devices int    `json:"devices"`
	PID     int    `json:"pid"`
}

func labListCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use: "list", Short: "List this user's labs that are up", Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			labs, err := lab.List()
			if err != nil {
				return err
			}
			var rows []listedLab
			for _, l := range labs {
				rows = append(rows, listedLab{l.Name, len(l.Hosts), l.Devices, l.PID})
			}
			return list(g, rows, func(t *text.Table, rows []listedLab) {
				t.Row("NAME", "HOSTS", "DEVICES", "PID")
				for _, r := range rows {
					t.Row(r.Name, r.Hosts, r.Devices, r.PID)
				}
			})
		},
	}
}

// enterLab carries out --lab. Most commands only need the sockets of h1, which answer whatever has befallen it. The rest run there.
func (g *globals) enterLab(cmd *cobra.Command) error {
	switch path := cmd.CommandPath(); {
	case g.lab == "":
		return nil
	case cmd.Flags().Changed("run-dir"):
		return usagef("--lab and --run-dir each name a node; give one")
	case slices.Contains([]string{"rocectl lab", "rocectl lab up", "rocectl lab down", "rocectl demo"}, path):
		return usagef("%s does not take --lab; to run a command in a lab that is up, use rocectl lab exec --lab %s h1", path, g.lab)
	}
	l, err := lab.Named(g.lab)
	if err != nil {
		return exit(lab.Exited(exitFailure), err)
	}
	if l.PID == 0 { // this process is inside
		return nil
	}
	g.runDir = l.Hosts[0].RunDir
	for c := cmd; c != nil; c = c.Parent() {
		if slices.Contains([]string{"run", "perf", "ping", "doctor"}, c.Name()) {
			return execInLab(l, l.Hosts[0], append([]string{"rocectl"}, os.Args[1:]...))
		}
	}
	return nil
}

// execInLab runs a command on a host. A caller from outside gets what the lab adds to an environment.
func execInLab(l *lab.Lab, h lab.Host, args []string) error {
	env := os.Environ()
	if l.PID != 0 {
		env, _ = run.Environment(l.Environ(env), run.Options{RunDir: l.RunDir()}) // lab up has told of a missing library
		env = l.Restore(env)
	}
	return exit(l.Exec(h, args, env))
}
