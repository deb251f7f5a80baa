package install

import (
	"fmt"
	"io"
	"os"
	"os/signal"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/tests/testnet"
)

// runners are the ways to run a command that must not show: each is followed by the command.
var runners = map[string]string{
	"lab":                asUser + " rocectl lab --",
	"lab exec":           asUser + " rocectl lab --hosts 2 -- rocectl lab exec h2 --",
	"without namespaces": withoutNamespaces + " rocectl lab --",
}

func TestLabPassesThrough(t *testing.T) {
	h, work := machine(t)
	testnet.Check(t, os.WriteFile(work+"/plain", []byte("echo no interpreter line"), 0o755))
	script := `cat; echo err >&2; echo seven >&7; echo "$PWD $(umask) $(ulimit -n) $WORD $#"; printf %s "$1" | od -An -tx1; trap -p HUP; exit 42`
	for name, runner := range runners {
		t.Run(name, func(t *testing.T) {
			h := h.In(t)
			output, status := h.Try("cd", work, "; umask 027; ulimit -Sn 777; trap '' HUP; echo in | WORD='a b'", runner, "bash -c", testnet.Quote(script),
				`- $'\xff' '' --help >out 2>err 7>seven`)
			out, errs, seven := h.Run("cat", work+"/out"), h.Run("cat", work+"/err"), h.Run("cat", work+"/seven")
			want := "in\n" + work + " 0027 777 a b 3\n ff\ntrap -- '' SIGHUP\n"
			if status != 42 || out != want || !strings.HasSuffix(errs, "err\n") || seven != "seven\n" || output != "" {
				t.Errorf("status %d, output %q (want %q), errors %q, descriptor 7 %q, else %q", status, out, want, errs, seven, output)
			}
			for command, want := range map[string]int{"sh -c 'kill -TERM $$'": 143, "sh -c 'kill -SEGV $$'": 139, "absent": 127, "/etc/passwd": 126, work + "/plain": 0} {
				if output, status := h.Try(runner, command, "|| exit"); status != want {
					t.Errorf("%s: status %d, want %d:\n%s", command, status, want, output)
				}
			}
		})
	}
	matches(t, h.Run("echo 'echo $0 on $(hostname)' | SHELL=/bin/dash", asUser, "rocectl lab"), `^/bin/dash on h1$`)
	// The user may be in a folder that it cannot reach by its path.
	matches(t, h.Run("cd", work, "; mkdir -m 700 closed; mkdir closed/open; cd closed/open; touch file;", asUser, "rocectl lab rocectl lab exec h1 ls"), `^file$`)
}

// listSignals prints the signals that it gets, until SIGUSR2.
var listSignals = testnet.Program("signals", func([]string) error {
	caught := make(chan os.Signal, 16)
	signal.Notify(caught, unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGUSR2)
	fmt.Println("ready")
	for sig := <-caught; sig != unix.SIGUSR2; sig = <-caught {
		fmt.Println(unix.SignalName(sig.(syscall.Signal)))
	}
	return nil
})

func TestLabPassesEachSignalOnce(t *testing.T) {
	h, work := machine(t)
	self, arguments, _ := strings.Cut(listSignals, " -")
	h.Run("install", self, work+"/test") // where the user can reach it
	for name, runner := range runners {
		t.Run(name, func(t *testing.T) {
			p := h.In(t).Start("exec", runner, work+"/test -"+arguments)
			want := "ready\n"
			for _, send := range []struct {
				to     int
				signal syscall.Signal
			}{{-p.PID, unix.SIGINT}, {p.PID, unix.SIGTERM}, {-p.PID, unix.SIGHUP}, {p.PID, unix.SIGINT}} {
				p.Expect(want)
				testnet.Check(t, unix.Kill(send.to, send.signal))
				want += unix.SignalName(send.signal) + "\n"
			}
			p.Expect(want)
			testnet.Check(t, unix.Kill(p.PID, unix.SIGUSR2))
			if output := p.Wait(); !strings.HasSuffix(output, want) {
				t.Errorf("got:\n%swant:\n%s", output, want)
			}
		})
	}
}

func TestLabOnATerminal(t *testing.T) {
	h, _ := machine(t)
	term := startTerminal(t, h, asUser+" env TERM=dumb SHELL=/bin/bash bash --norc")
	term.press("rocectl lab --hosts 2\n", `@h1:.*\$ $`)
	term.press("rocectl lab exec h2 -- sh -c 'hostname; stty size; exec sed s/^/got-/'\n", `h2\s+30 100\s`)
	term.press("one\n", "got-one")
	term.press("\x1a", `(?s)Stopped.*\$ $`)
	term.press("fg\n", `exec sed`)
	term.press("two\n", "got-two")
	term.press("\x03", `\$ $`)
	term.press("echo status $?; exit 5\n", `(?s)status 130.*\$ $`)
	term.press("echo status $?; rocectl lab -- sh -c 'hostname; exec sed s/^/got-/'\n", `status 5\s+h1\s`)
	term.press("\x1a", `(?s)Stopped.*\$ $`)
	term.press("fg\n", `exec sed`)
	term.press("three\n", "got-three")
	term.press("\x03", `\$ $`)
	term.press("echo status $?\n", `status 130`)
}

// terminal is the keyboard and the screen of a pseudo-terminal.
type terminal struct {
	t    *testing.T
	keys io.Writer

	mu     sync.Mutex
	screen []byte
}

func startTerminal(t *testing.T, h *testnet.Host, command string) *terminal {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	testnet.Check(t, err)
	fd := int(master.Fd())
	testnet.Check(t, unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0))
	testnet.Check(t, unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: 30, Col: 100}))
	index, err := unix.IoctlGetInt(fd, unix.TIOCGPTN)
	testnet.Check(t, err)
	slave, err := os.OpenFile(fmt.Sprint("/dev/pts/", index), os.O_RDWR|unix.O_NOCTTY, 0)
	testnet.Check(t, err)
	defer slave.Close()
	cmd := h.Command("sh", "-c", "exec "+command)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = slave, slave, slave
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	testnet.Check(t, cmd.Start())
	term := &terminal{t: t, keys: master}
	go func() { _, _ = io.Copy(term, master) }() // until the shell ends
	t.Cleanup(func() {
		_, _, _ = cmd.Process.Kill(), cmd.Wait(), master.Close()
		if t.Failed() {
			t.Logf("on the screen: %q", term.text())
		}
	})
	term.press("", `\$ $`)
	return term
}

func (term *terminal) Write(b []byte) (int, error) {
	term.mu.Lock()
	defer term.mu.Unlock()
	term.screen = append(term.screen, b...)
	return len(b), nil
}

func (term *terminal) text() string {
	term.mu.Lock()
	defer term.mu.Unlock()
	return string(term.screen)
}

// press types keys, and waits for a pattern in what then appears.
func (term *terminal) press(keys, pattern string) {
	term.t.Helper()
	before := 0
	if keys != "" {
		before = len(term.text())
	}
	_, err := io.WriteString(term.keys, keys)
	testnet.Check(term.t, err)
	re := regexp.MustCompile(pattern)
	testnet.Eventually(term.t, pattern, func() bool { return re.MatchString(term.text()[before:]) })
}

func TestLabLeavesNothing(t *testing.T) {
	// The daemon has left its parent, its session and its process group, ignores what it can, and has a child of its own.
	const daemon = `(setsid sh -c 'trap "" TERM HUP INT; sleep 600 & echo up; wait' &)`
	ends := map[string]func(t *testing.T, p *testnet.Proc) error{
		"the command ends":   func(t *testing.T, _ *testnet.Proc) error { return killNamed(t, "tail") },
		"kill -9":            func(_ *testing.T, p *testnet.Proc) error { return unix.Kill(p.PID, unix.SIGKILL) },
		"kill -9 the job":    func(_ *testing.T, p *testnet.Proc) error { return unix.Kill(-p.PID, unix.SIGKILL) },
		"kill -9 the keeper": func(t *testing.T, _ *testnet.Proc) error { return killNamed(t, "lab-keeper") },
	}
	h, work := machine(t)
	for kind, start := range map[string]string{
		"with namespaces": asUser + " " + inLab("--hosts 2", "echo in $ROCED_LAB; touch /dev/shm/${TMPDIR##*/}; rocectl lab exec h2 -- bash -c "+testnet.Quote(daemon)+"; exec tail -f /dev/null"),
		"without":         withoutNamespaces + " " + inLab("", "echo in $ROCED_LAB;"+daemon+"; exec tail -f /dev/null"),
	} {
		for name, end := range ends {
			t.Run(kind+"/"+name, func(t *testing.T) {
				p := h.In(t).Start("exec env", mark(t), "TMPDIR="+work, start)
				dir := p.Expect(`(?s)in (/\S+)\n.*up\n`)[1]
				p.Until("the command", func() bool { return strings.Contains(fmt.Sprint(marked(t)), ":tail") })
				testnet.Check(t, end(t, p))
				if output, status := p.Result(); status == 0 {
					t.Errorf("exit status 0:\n%s", output)
				}
				testnet.Eventually(t, "the lab's processes to end", func() bool { return len(marked(t)) == 0 })
				h.In(t).Run("test ! -e", dir, "-a ! -e /dev/shm/$(basename", work+")")
				checkEmpty(t, work)
			})
		}
	}
}

func killNamed(t *testing.T, name string) error {
	for pid, found := range marked(t) {
		if found == name {
			return unix.Kill(pid, unix.SIGKILL)
		}
	}
	return fmt.Errorf("no %s among %v", name, marked(t))
}

// A login node limits address space and the size of files.
func TestLabUnderUlimit(t *testing.T) {
	h, _ := machine(t)
	limits := "ulimit -f 100000;"
	if !testnet.Race { // the detector reserves terabytes
		limits += " ulimit -v 16000000;"
	}
	matches(t, h.Run(limits, asUser, "rocectl lab -- ibv_devinfo"), "PORT_ACTIVE")
}
