package lab

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// A named lab outlives the command that asked for it. Its caller is a process in the background, the holder, which listens on an
// abstract socket: that name is unique, and goes with the process however that ends. The holder tells each client about
// the lab, in JSON. A client that then sends a byte brings the lab down, and is told how that went.

// logName is that of the file in memory which a holder in the background has for its standard error.
const logName = "lab-log"

var validName = regexp.MustCompile(`^\w[\w.-]{0,63}$`)

// CheckName refuses what cannot be the name of a lab.
func CheckName(name string) error {
	if !validName.MatchString(name) {
		return fmt.Errorf("%q cannot name a lab; use up to 64 letters, digits and characters of _.-", name)
	}
	return nil
}

func addressOf(name string) *net.UnixAddr {
	return &net.UnixAddr{Name: fmt.Sprintf("@roced/lab/%d/%s", os.Geteuid(), name)}
}

// ours reports whether the other end is this user's. An abstract socket has no permissions.
func ours(conn *net.UnixConn) bool { return credentials(conn).Uid == uint32(os.Geteuid()) }

// ending is how a named lab ended.
type ending struct {
	Status Status
	Log    string
}

// Holder has the name of a lab.
type Holder struct {
	listener *net.UnixListener
	down     chan *net.UnixConn
	waiting  *net.UnixConn // the client that has brought the lab down, if any
}

// Reserve takes a name. The caller calls Release.
func Reserve(name string) (*Holder, error) {
	listener, err := net.ListenUnix("unix", addressOf(name))
	if errors.Is(err, unix.EADDRINUSE) {
		return nil, fmt.Errorf("a lab is named %s already; choose another name, or run: rocectl lab down %[1]s", name)
	}
	return &Holder{listener: listener, down: make(chan *net.UnixConn, 1)}, err
}

// Hold says on standard output that the lab is up. It returns when a client or a signal brings it down, or its keeper dies.
func (h *Holder) Hold(l *Lab) error {
	signals, died := make(chan os.Signal, 1), make(chan struct{})
	signal.Notify(signals, unix.SIGHUP, unix.SIGINT, unix.SIGTERM)
	go func() {
		_ = unix.Waitid(unix.P_PID, l.keeper.Process.Pid, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil) // Close may reap it first
		close(died)
	}()
	go acceptAll(h.listener, func(conn *net.UnixConn) { h.serve(conn, l) })
	fmt.Printf("%s is up. Try: rocectl lab exec --lab %[1]s h%d -- ibv_devinfo\n", l.Name, len(l.Hosts))
	select {
	case h.waiting = <-h.down:
	case <-signals:
	case <-died:
		return errors.New("the lab's keeper has died")
	}
	return nil
}

func (h *Holder) serve(conn *net.UnixConn, l *Lab) {
	if ours(conn) && json.NewEncoder(conn).Encode(l) == nil {
		if n, _ := conn.Read(make([]byte, 1)); n == 1 {
			h.down <- conn
			return
		}
	}
	_ = conn.Close()
}

// Release frees the name once the lab is closed, and tells the client that has brought it down.
func (h *Holder) Release(status Status) {
	_ = h.listener.Close()
	if h.waiting == nil {
		return
	}
	end := ending{Status: status}
	if name, _ := os.Readlink("/proc/self/fd/2"); strings.HasPrefix(name, "/memfd:"+logName) {
		end.Log = takeLog(os.Stderr)
	}
	_ = json.NewEncoder(h.waiting).Encode(end) // it may have left
}

func takeLog(log *os.File) string {
	text, _ := io.ReadAll(io.NewSectionReader(log, 0, 1<<30)) // memory does not fail
	_ = log.Truncate(0)
	return string(text)
}

// Detach runs this program again in the background, with these arguments, and returns when it has said that its lab is up, or has ended.
func Detach(args []string) (Status, error) {
	self, err := os.Executable()
	if err != nil {
		return Exited(1), err
	}
	fd, err := unix.MemfdCreate(logName, unix.MFD_CLOEXEC)
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_SETFL, unix.O_APPEND)
	}
	if err != nil {
		return Exited(1), fmt.Errorf("make the lab's log: %w", err)
	}
	// A test runner waits for its pipes to close. And what this process ignores, the lab's commands must not.
	for _, fd := range inheritable() {
		unix.CloseOnExec(fd)
	}
	signal.Notify(make(chan os.Signal, 1), unix.SIGHUP, unix.SIGINT)
	log, holder := os.NewFile(uintptr(fd), logName), exec.Command(self, args...)
	holder.Stderr, holder.SysProcAttr = log, &syscall.SysProcAttr{Setsid: true}
	output, err := holder.StdoutPipe()
	if err := cmp.Or(err, holder.Start()); err != nil {
		return Exited(1), err
	}
	signal.Reset()
	status := Exited(0)
	line, err := bufio.NewReader(output).ReadString('\n')
	if err != nil {
		_ = holder.Wait() // the log has the cause
		status = cmp.Or(Status(holder.ProcessState.Sys().(syscall.WaitStatus)), Exited(1))
	}
	fmt.Fprint(os.Stderr, takeLog(log))
	fmt.Print(line)
	return status, nil
}

// meet connects to a lab's holder, and hears of the lab.
func meet(name string) (*Lab, *net.UnixConn, *json.Decoder, error) {
	conn, err := net.DialUnix("unix", nil, addressOf(name))
	if err == nil {
		l, in := new(Lab), json.NewDecoder(conn)
		if ours(conn) && in.Decode(l) == nil {
			l.PID = int(credentials(conn).Pid)
			return l, conn, in, nil
		}
		_ = conn.Close()
	}
	return nil, nil, nil, fmt.Errorf("you have no lab named %q; rocectl lab list shows those that are up", name)
}

// Named returns this user's lab of a name. With no name it is Current.
func Named(name string) (*Lab, error) {
	l, err := Current()
	if name == "" || l != nil && l.Name == name {
		return l, err
	}
	l, conn, _, err := meet(name)
	if err != nil {
		return nil, err
	}
	return l, conn.Close()
}

// List returns this user's named labs.
func List() (labs []*Lab, err error) {
	sockets, err := os.ReadFile("/proc/net/unix")
	var names []string
	for _, match := range regexp.MustCompile(`(?m) `+addressOf("").Name+`(\S+)$`).FindAllSubmatch(sockets, -1) {
		names = append(names, string(match[1]))
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		if l, conn, _, err := meet(name); err == nil { // or it has just gone
			labs = append(labs, l)
			_ = conn.Close()
		}
	}
	return labs, err
}

// Down returns when nothing of a named lab is left. It prints what the lab has had to say, and returns its status.
func Down(name string) (Status, error) {
	_, conn, in, err := meet(name)
	if err != nil {
		return Exited(1), err
	}
	defer conn.Close()
	var end ending
	if _, err := conn.Write([]byte{0}); err != nil || in.Decode(&end) != nil {
		return Exited(1), fmt.Errorf("something else has ended %s meanwhile", name)
	}
	_, _ = io.Copy(io.Discard, conn) // until the holder has gone
	fmt.Fprint(os.Stderr, end.Log)
	return end.Status, nil
}
