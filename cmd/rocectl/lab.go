package main

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"

	"github.com/spf13/cobra"

	"github.com/roced/roced/cmd/rocectl/internal/capture"
	"github.com/roced/roced/cmd/rocectl/internal/lab"
	"github.com/roced/roced/cmd/rocectl/internal/run"
)

func labCommand(g *globals) *cobra.Command {
	var o labOptions
	cmd := &cobra.Command{
		Use:   "lab [flags] [-- COMMAND [ARG...]]",
		Short: "Run a command in an RDMA cluster of its own",
		Long: `Lab makes hosts h1, h2 and so on, at 192.0.2.1 upwards, each with an RDMA device, and runs COMMAND
on h1, or else a shell. It needs no root and no daemon. When the command ends, so does the lab,
with all that still runs in it, and rocectl exits as the command did.

The hosts share the machine's files, and have no way to the machine's network.
Open MPI and MPICH spread their ranks over them. For a lab that outlives one command, see "lab up".`,
		Example: `  rocectl lab -- make test
  rocectl lab --hosts 4 -- mpirun -n 4 ./app
  rocectl lab --hosts 2 --fault loss=1% --fault delay=2ms --seed 7 -- ./test.sh`,
		Args: cobra.ArbitraryArgs,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := o.complete(cmd); err != nil {
				return usageError{err}
			}
			args = orShell(args)
			return exit(o.withLab(cmd, args[0], func(l *lab.Lab, env run.Env) (lab.Status, error) { return l.Run(l.Hosts[0], args, env) }))
		},
	}
	cmd.Flags().SetInterspersed(false) // flags after COMMAND are its own
	o.addFlags(cmd)
	cmd.AddCommand(labExecCommand(g), labUpCommand(), labDownCommand(), labListCommand(g))
	return cmd
}

func orShell(args []string) []string {
	if len(args) == 0 {
		return []string{cmp.Or(os.Getenv("SHELL"), "/bin/sh")}
	}
	return args
}

// withLab runs a lab for as long as its use, which may be to run a program.
func (o *labOptions) withLab(cmd *cobra.Command, program string, use labUse) (lab.Status, error) {
	if !cmd.Flags().Changed("seed") {
		o.Seed, o.ownSeed = 1+rand.Uint64N(1e9), true
	}
	l, err := lab.Start(o.Config)
	if err != nil {
		return lab.Exited(exitFailure), err
	}
	defer l.Close()
	if l.NotIsolated != nil {
		say("h1 shares this machine's name and TCP ports, so call it localhost: %v", l.NotIsolated)
		say("only programs that keep LD_PRELOAD find the device; rocectl lab --hosts 2 says how to allow namespaces")
	}
	var recording *capture.Recording
	if o.capture != "" {
		recording, err = capture.Record(cmd.Context(), o.capture, l.Nodes(0))
		if err != nil {
			return lab.Exited(exitFailure), fmt.Errorf("--capture: %w", err)
		}
	}
	env := o.environment(l, program)
	if err := o.addFaults(cmd.Context(), l); err != nil {
		return lab.Exited(exitFailure), err
	}

	status, err := o.observe(l, true, env, use)

	if missed := o.reportHits(l); missed != nil && o.requireHits {
		status, err = cmp.Or(status, lab.Exited(exitFailure)), errors.Join(err, fmt.Errorf("--require-hits: %w", missed))
	}
	if recording != nil {
		written, dropped, failure := recording.Finish()
		if failure != nil {
			status, err = cmp.Or(status, lab.Exited(exitFailure)), errors.Join(err, fmt.Errorf("--capture: %w", failure))
		} else if dropped > 0 {
			say("%s has %d packets, and lacks %d that came too fast", o.capture, written, dropped)
		}
	}
	return status, err
}

// environment is the command's. Go programs on package verbs need neither the library nor the provider, so a lack of either is only told.
func (o *labOptions) environment(l *lab.Lab, program string) run.Env {
	o.run.RunDir = l.RunDir()
	env, err := run.Environment(l.Environ(os.Environ()), o.run)
	if err == nil {
		path, _ := exec.LookPath(program) // Run reports a program that is missing
		err = cmp.Or(run.CheckLibc(path), run.CheckProvider(path))
		if err == nil && !l.NoticesStaticPrograms() {
			err = run.CheckLinking(path)
		}
	}
	if err != nil {
		say("programs on libibverbs may find no device: %v", err)
	}
	return env
}

func labExecCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "exec [--lab NAME] HOST [-- COMMAND [ARG...]]",
		Short: "Run a command on a host of the lab",
		Long: `Exec runs COMMAND, or else a shell, on a host of the lab that it is in, or that --lab names. The command has
the caller's environment, directory, open files and terminal. The PID of rocectl stands for the command's,
in signals and in a fault's process=. rocectl exits as the command does.`,
		Example: "  rocectl lab exec h2 -- ib_write_bw &",
		Args:    cobra.MinimumNArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			l, err := lab.Named(g.lab)
			if l == nil {
				return cmp.Or(err, errors.New("lab exec needs --lab NAME, or works inside a lab, as in: rocectl lab --hosts 2 -- rocectl lab exec h2 -- hostname"))
			}
			h, err := l.Find(args[0])
			if err != nil {
				return usageError{err}
			}
			args = args[1:]
			if len(args) > 0 && args[0] == "--" {
				args = args[1:]
			}
			return execInLab(l, h, orShell(args))
		},
	}
	cmd.Flags().SetInterspersed(false)
	return cmd
}
