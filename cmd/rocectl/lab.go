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
	"github.com/roced/roced/internal/admin"
)

func init() { register(labCommand) }

func labCommand(*globals) *cobra.Command {
	var o labOptions
	cmd := &cobra.Command{
		Use:   "lab [flags] [-- COMMAND [ARG...]]",
		Short: "Run a command in an RDMA cluster of its own",
		Long: `Lab makes hosts h1, h2 and so on, at 192.0.2.1 upwards, each with an RDMA device, and runs COMMAND
on h1, or else a shell. It needs no root and no daemon. When the command ends, so does the lab,
with all that still runs in it, and rocectl exits as the command did.

The hosts share the machine's files, and have no way to the machine's network.
Open MPI and MPICH spread their ranks over them.`,
		Example: `  rocectl lab -- make test
  rocectl lab --hosts 4 -- mpirun -n 4 ./app
  rocectl lab --hosts 2 --fault loss=1% --fault delay=2ms --seed 7 -- ./test.sh`,
		Args: cobra.ArbitraryArgs,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := o.complete(cmd); err != nil {
				return usageError{err}
			}
			return o.runCommand(cmd, orShell(args))
		},
	}
	cmd.Flags().SetInterspersed(false) // flags after COMMAND are its own
	o.addFlags(cmd)
	cmd.AddCommand(labExecCommand())
	return cmd
}

func orShell(args []string) []string {
	if len(args) == 0 {
		return []string{cmp.Or(os.Getenv("SHELL"), "/bin/sh")}
	}
	return args
}

func (o *labOptions) runCommand(cmd *cobra.Command, args []string) error {
	faults := labFaults{ownSeed: !cmd.Flags().Changed("seed")}
	if faults.ownSeed {
		o.Seed = 1 + rand.Uint64N(1e9)
	}
	l, err := lab.Start(o.Config)
	if err != nil {
		return err
	}
	defer l.Close()
	if l.NotIsolated != nil {
		say("h1 shares this machine's name and TCP ports, so call it localhost: %v", l.NotIsolated)
		say("only programs that keep LD_PRELOAD find the device; rocectl lab --hosts 2 says how to allow namespaces")
	}
	var recording *capture.Recording
	if o.capture != "" {
		recording, err = record(cmd, l, o.capture)
		if err != nil {
			return err
		}
	}
	env := o.environment(l, args[0])
	faults.lab, faults.seed = l, o.Seed
	if err := faults.add(cmd.Context(), o.faults); err != nil {
		return err
	}

	status, err := o.trace.around(l.Hosts, true, env, func(env []string) (lab.Status, error) { return runInLab(l, o.checks, args, env) })

	if missed := faults.report(); missed != nil && o.requireHits {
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
	return exit(status, err)
}

// environment is the command's. Go programs on package verbs need neither the library nor the provider, so a lack of either is only told.
func (o *labOptions) environment(l *lab.Lab, program string) []string {
	o.run.RunDir = l.RunDir()
	env, err := run.Environment(l.Environ(os.Environ()), o.run)
	if err == nil {
		path, _ := exec.LookPath(program) // Run reports a program that is missing
		err = run.CheckProvider(path)
		if err == nil && !l.NoticesStaticPrograms() {
			err = run.CheckLinking(path)
		}
	}
	if err != nil {
		say("programs on libibverbs may find no device: %v", err)
	}
	return env
}

func record(cmd *cobra.Command, l *lab.Lab, file string) (*capture.Recording, error) {
	var sources []capture.Source
	for _, h := range l.Hosts {
		sources = append(sources, capture.Source{Name: h.Name, Node: admin.NewClient(h.RunDir)})
	}
	recording, err := capture.Record(cmd.Context(), file, sources)
	if err != nil {
		return nil, fmt.Errorf("--capture: %w", err)
	}
	return recording, nil
}

func labExecCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "exec HOST [-- COMMAND [ARG...]]",
		Short: "Run a command on a host of the lab",
		Long: `Exec runs COMMAND, or else a shell, on a host of the lab that it is in. The command has the caller's
environment, directory, open files and terminal, and gets its signals. rocectl exits as the command does.`,
		Example: "  rocectl lab exec h2 -- ib_write_bw &",
		Args:    cobra.MinimumNArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			l, err := lab.Current()
			if l == nil {
				return cmp.Or(err, errors.New("lab exec works inside a lab, as in: rocectl lab --hosts 2 -- rocectl lab exec h2 -- hostname"))
			}
			h, err := l.Find(args[0])
			if err != nil {
				return usageError{err}
			}
			args = args[1:]
			if len(args) > 0 && args[0] == "--" {
				args = args[1:]
			}
			return exit(l.Run(h, orShell(args), os.Environ()))
		},
	}
	cmd.Flags().SetInterspersed(false)
	return cmd
}

// hosts returns all hosts of the lab that rocectl is in. Outside a lab, and with --run-dir, it returns the one node, with no name.
func (g *globals) hosts(cmd *cobra.Command) ([]lab.Host, error) {
	l, err := lab.Current()
	if l == nil || cmd.Flags().Changed("run-dir") {
		return []lab.Host{{RunDir: g.runDir}}, err
	}
	return l.Hosts, nil
}
