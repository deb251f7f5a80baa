package lab

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/roced/roced/cmd/rocectl/internal/run"
	"github.com/roced/roced/cmd/rocectl/internal/text"
)

// The names under which this program plays the parts of a lab. None holds "rocectl",
// so that "pkill -9 rocectl" leaves the keeper alive to clean up.
const (
	keeperName = "lab-keeper"
	probeName  = "lab-signals"
	agentName  = "lab-rsh"
)

// Main plays the part of a lab that the program's name calls for, and exits. Under any other name it returns.
func Main() {
	name := filepath.Base(os.Args[0])
	play := map[string]func() error{keeperName: keep, probeName: probeSignals, agentName: remoteShell}[name]
	if play == nil {
		return
	}
	_ = os.WriteFile("/proc/self/comm", []byte(name), 0) // or ps shows "exe"
	if err := play(); err != nil {
		complain("%v", err)
		os.Exit(1)
	}
	os.Exit(0)
}

// part prepares this program to play a part. What is preloaded into the user's programs stays out of it.
func part(name string) *exec.Cmd {
	return &exec.Cmd{Path: "/proc/self/exe", Args: []string{name}, Env: run.Env(os.Environ()).WithPreloads(nil)}
}

func complain(format string, args ...any) {
	fmt.Fprintln(backgroundStderr{}, "rocectl:", text.EscapeLines(fmt.Sprintf(format, args...)))
}
