package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/pflag"

	"github.com/roced/roced/cmd/rocectl/internal/check"
	"github.com/roced/roced/cmd/rocectl/internal/lab"
	"github.com/roced/roced/cmd/rocectl/internal/run"
	"github.com/roced/roced/cmd/rocectl/internal/timeline"
	"github.com/roced/roced/internal/abi"
)

// observers are --check and --trace, which rocectl lab and rocectl run both take.
type observers struct {
	checks check.Options
	trace  string
}

func (o *observers) addFlags(flags *pflag.FlagSet) {
	o.checks.AddFlags(flags)
	flags.Func("trace", "write a timeline of the programs' requests to this `file`, for Perfetto and rocectl report", func(path string) error {
		if path == "" || path == "-" {
			return errors.New("standard output is the command's; give a file")
		}
		o.trace = path
		return nil
	})
}

// labUse is what a lab is started for, as a rule to run a command to its end. It is given the environment for the lab's programs.
type labUse = func(l *lab.Lab, env run.Env) (lab.Status, error)

// observe traces and checks a use, as far as the flags ask for that.
// Unless the nodes are a cluster of their own, it traces only the programs that descend from the use.
func (o *observers) observe(l *lab.Lab, cluster bool, env run.Env, use labUse) (lab.Status, error) {
	if o.trace == "" {
		return o.check(l, env, use)
	}
	nodes := l.Nodes(0)
	if !cluster {
		nodes[0].Host, _ = os.Hostname()
	}
	recording, err := timeline.Record(o.trace, nodes, cluster)
	if err != nil {
		return lab.Exited(exitFailure), fmt.Errorf("--trace: %w", err)
	}
	if !cluster {
		env = env.With(abi.TraceEnv, recording.Token())
	}
	status, err := o.check(l, env, use)
	leftOut, failure := recording.Finish()
	if failure != nil {
		return cmp.Or(status, lab.Exited(exitFailure)), errors.Join(err, fmt.Errorf("--trace: %w", failure))
	}
	for _, what := range leftOut {
		say("%s leaves out %s", o.trace, what)
	}
	return status, err
}

func (o *observers) check(l *lab.Lab, env run.Env, use labUse) (status lab.Status, err error) {
	if o.checks.Enabled() {
		checker, err := check.Start(o.checks, l)
		if err != nil {
			return lab.Exited(exitFailure), err
		}
		defer func() { status = cmp.Or(status, lab.Exited(checker.Finish())) }()
		env = checker.Environ(env)
	}
	if err := l.Preserve(env); err != nil {
		return lab.Exited(exitFailure), err
	}
	return use(l, env)
}
