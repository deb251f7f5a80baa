// Package check is rocectl run --check: it tells a programmer what is wrong with a program's verbs.
//
// It has three sources. The preload library in each process passes on its commands, and what it
// notices of posts and memory. The daemon tells of incidents on the QPs of each open device. The
// admin API shows the far end of a connection, if a known node serves it. One goroutine reads them all.
package check

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/cmd/rocectl/internal/lab"
	"github.com/roced/roced/cmd/rocectl/internal/run"
)

const (
	errorStatus    = 99
	socketVariable = "ROCED_CHECK"
	heapLibrary    = "libroced-heap.so"
)

// Options are the user's choices.
type Options struct {
	On       bool
	JSON     string   // a file for the findings
	JUnit    string   // likewise
	Suppress []string // kinds, libraries and functions
}

// AddFlags declares the flags.
func (o *Options) AddFlags(flags *pflag.FlagSet) {
	flags.BoolVar(&o.On, "check", false, "explain failed verbs, and report what would fail on hardware; errors turn status 0 into 99")
	flags.StringVar(&o.JSON, "check-json", "", "as --check, and also write the findings to this `file`, as JSON")
	flags.StringVar(&o.JUnit, "check-junit", "", "as --check, and also write the findings to this `file`, as JUnit XML")
	flags.StringSliceVar(&o.Suppress, "check-suppress", nil, "as --check, but pass over these `findings`: KIND, library=NAME, function=NAME or KIND:library=NAME")
}

// Enabled reports whether any of the flags was given.
func (o *Options) Enabled() bool { return o.On || o.JSON != "" || o.JUnit != "" || len(o.Suppress) > 0 }

// Validate refuses a suppression that is malformed, or names a kind that does not exist.
func (o *Options) Validate() error {
	_, err := parseSuppressions(o.Suppress)
	return err
}

// Checker follows the processes that were started in its environment.
type Checker struct {
	socket   string // as the programs see it
	root     string // leads from this process to the programs' root directory, if that is another
	listener int
	madeDir  string
	stop     int // an eventfd
	stopped  chan struct{}

	report    *report
	nodes     []*node
	processes map[uint64]*process // those that have ended too, whose children may use their objects
	connected []*process
	watched   []*device
	incidents []incident // read, and not yet explained
	qps       qpIndex
	modules   map[string]*module
}

// Start begins to listen, and prints to standard error. The lab's nodes are those that may serve the far end of a connection.
// The checker's socket is among the lab's files, if it has any, and goes with them.
func Start(o Options, l *lab.Lab) (*Checker, error) {
	c := &Checker{
		root: l.Root, listener: -1, stop: -1, stopped: make(chan struct{}),
		processes: map[uint64]*process{}, modules: map[string]*module{}, qps: qpIndex{byNumber: map[uint32][]*qp{}},
	}
	for _, h := range l.Hosts {
		var stat unix.Stat_t
		if unix.Stat(h.RunDir, &stat) == nil {
			c.nodeAt(h.RunDir, fileID{stat.Dev, stat.Ino})
		}
	}
	err := findHeapLibrary()
	if err == nil {
		c.report, err = newReport(o)
	}
	if err == nil {
		err = c.listen(l.Dir)
	}
	if err != nil {
		c.release()
		return nil, err
	}
	go c.serve()
	return c, nil
}

func findHeapLibrary() error {
	library, err := run.FindLibrary()
	if err != nil {
		return err
	}
	if unix.Access(filepath.Join(filepath.Dir(library), heapLibrary), unix.R_OK) != nil {
		return fmt.Errorf("--check needs %s beside %s; install or build roced again", heapLibrary, library)
	}
	return nil
}

// listen lets any user connect who knows the path, since a program may change its user. Only the programs know it.
func (c *Checker) listen(dir string) (err error) {
	if dir == "" {
		c.madeDir, err = os.MkdirTemp("", "roced-check-")
		if err != nil {
			return fmt.Errorf("--check needs a directory for its socket; set TMPDIR: %w", err)
		}
		dir, err = filepath.Abs(c.madeDir)
		err = errors.Join(err, os.Chmod(c.madeDir, 0o711))
		if err != nil {
			return err
		}
	}
	c.socket = filepath.Join(dir, "check-"+rand.Text()[:16])
	c.stop, err = unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		return err
	}
	c.listener, err = unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return err
	}
	if err := unix.Bind(c.listener, &unix.SockaddrUnix{Name: c.root + c.socket}); err != nil {
		return fmt.Errorf("--check cannot listen on %s; if that path is too long for a socket, set a shorter TMPDIR: %w", c.socket, err)
	}
	return errors.Join(os.Chmod(c.root+c.socket, 0o666), unix.Listen(c.listener, unix.SOMAXCONN))
}

// Environ returns an environment, which already has the preload library, in which programs are checked.
func (c *Checker) Environ(env run.Env) run.Env {
	var preloads []string
	for _, path := range env.Preloads() {
		dir, name := filepath.Split(path)
		if name == run.LibraryName { // whose hooks would pass by a heap library that came after it
			preloads = append(preloads, dir+heapLibrary)
		}
		if name != heapLibrary {
			preloads = append(preloads, path)
		}
	}
	return env.WithPreloads(preloads).With(socketVariable, c.socket)
}

// Finish takes what is left to read, prints the summary and writes the file. It returns what replaces a status of 0.
func (c *Checker) Finish() int {
	_, _ = unix.Write(c.stop, []byte{1, 0, 0, 0, 0, 0, 0, 1}) // cannot fail, and is not 0 in either byte order
	<-c.stopped
	c.release()
	return c.report.finish()
}

func (c *Checker) release() {
	unix.Close(c.listener)
	unix.Close(c.stop)
	if c.socket != "" {
		_ = os.Remove(c.root + c.socket)
	}
	if c.madeDir != "" {
		_ = os.Remove(c.madeDir)
	}
}
