package main

import (
	"os"

	"github.com/roced/roced/cmd/rocectl/internal/check"
	"github.com/roced/roced/cmd/rocectl/internal/lab"
)

// runChecked calls start, which runs a command to its end, with a checker if the options ask for one.
func runChecked(o check.Options, runDirs, env []string, start func(env []string) (lab.Status, error)) (lab.Status, error) {
	if !o.Enabled() {
		return start(env)
	}
	checker, err := check.Start(o, os.Stderr, runDirs...)
	if err != nil {
		return lab.Exited(exitFailure), err
	}
	status, err := start(checker.Environ(env))
	if verdict := checker.Finish(); status == 0 {
		status = lab.Exited(verdict)
	}
	return status, err
}

// runInLab runs a command on the lab's first host.
func runInLab(l *lab.Lab, o check.Options, args, env []string) (lab.Status, error) {
	return useLab(l, o, env, func(l *lab.Lab, env []string) (lab.Status, error) { return l.Run(l.Hosts[0], args, env) })
}

// useLab checks a lab's use, if the options ask for that. The checker's socket is among the lab's files, and goes with them.
func useLab(l *lab.Lab, o check.Options, env []string, use labUse) (lab.Status, error) {
	o.Root, o.Dir = l.Root, l.Dir
	var runDirs []string
	for _, h := range l.Hosts {
		runDirs = append(runDirs, h.RunDir)
	}
	return runChecked(o, runDirs, env, func(env []string) (lab.Status, error) {
		if err := l.Preserve(env); err != nil {
			return lab.Exited(exitFailure), err
		}
		return use(l, env)
	})
}
