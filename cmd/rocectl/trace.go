package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/roced/roced/cmd/rocectl/internal/lab"
	"github.com/roced/roced/cmd/rocectl/internal/timeline"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/admin"
)

// traceFile is the value of --trace.
type traceFile string

func (f *traceFile) addFlag(flags *pflag.FlagSet) {
	flags.Func("trace", "write a timeline of the programs' requests to this `file`, for Perfetto and rocectl report", func(path string) error {
		if path == "" || path == "-" {
			return errors.New("standard output is the command's; give a file")
		}
		*f = traceFile(path)
		return nil
	})
}

// around calls start, which runs a command to its end, and traces it if there is a file. In a lab it traces every program.
func (f traceFile) around(hosts []lab.Host, inLab bool, env []string, start func(env []string) (lab.Status, error)) (lab.Status, error) {
	if f == "" {
		return start(env)
	}
	var sources []timeline.Source
	for _, h := range hosts {
		name := h.Name
		if !inLab {
			name, _ = os.Hostname()
		}
		sources = append(sources, timeline.Source{Host: name, Node: admin.NewClient(h.RunDir)})
	}
	recording, err := timeline.Record(string(f), sources, inLab)
	if err != nil {
		return lab.Exited(exitFailure), fmt.Errorf("--trace: %w", err)
	}
	if !inLab {
		env = append(slices.DeleteFunc(env, func(entry string) bool { return strings.HasPrefix(entry, abi.TraceEnv+"=") }), recording.Environ())
	}
	status, err := start(env)
	leftOut, failure := recording.Finish()
	if failure != nil {
		return cmp.Or(status, lab.Exited(exitFailure)), errors.Join(err, fmt.Errorf("--trace: %w", failure))
	}
	for _, what := range leftOut {
		say("%s leaves out %s", f, what)
	}
	return status, err
}
