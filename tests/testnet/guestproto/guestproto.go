// Package guestproto holds the JSON messages between package lab and its agent in a guest.
package guestproto

import (
	"os"
	"syscall"
)

// A Request starts a script, or, if Signal is set, signals the one that was started under ID.
type Request struct {
	ID     int
	Script string
	Env    []string
	Signal syscall.Signal
}

// An Event is a piece of a script's output, or its end.
type Event struct {
	ID     int
	Output []byte
	Exited bool
	Status int
}

// Status is a process's exit status as a shell gives it: 128 + N after signal N.
func Status(state *os.ProcessState) int {
	if wait := state.Sys().(syscall.WaitStatus); wait.Signaled() {
		return 128 + int(wait.Signal())
	}
	return state.ExitCode()
}
