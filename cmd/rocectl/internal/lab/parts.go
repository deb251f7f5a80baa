package lab

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/roced/roced/cmd/rocectl/internal/text"
)

// The names under which this program plays the parts of a lab. None holds "rocectl",
// so that "pkill -9 rocectl" leaves the keeper alive to clean up.
const (
	keeperName  = "lab-keeper"
	nodeName    = "lab-node"
	witnessName = "lab-witness"
	agentName   = "lab-rsh"
)

// Main plays the part of a lab that the program's name calls for, and exits. Under any other name it returns.
func Main() {
	name := filepath.Base(os.Args[0])
	play := map[string]func() error{keeperName: keep, nodeName: serveNode, witnessName: witness, agentName: remoteShell}[name]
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
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "LD_PRELOAD=") })
	return &exec.Cmd{Path: "/proc/self/exe", Args: []string{name}, Env: env}
}

func complain(format string, args ...any) {
	fmt.Fprintln(os.Stderr, "rocectl:", text.EscapeLines(fmt.Sprintf(format, args...)))
}
