// Package check is rocectl run --check: it tells a programmer what is wrong with a program's verbs.
//
// It has three sources. The preload library in each process passes on its commands, and what it
// notices of posts and memory. The daemon tells of incidents on the QPs of each open device. The
// admin API shows the far end of a connection, if a known node serves it. One goroutine reads them all.
package check

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/cmd/rocectl/internal/run"
)

const (
	errorStatus    = 99
	socketVariable = "ROCED_CHECK"
	preloadLibrary = "libroced-preload.so"
	heapLibrary    = "libroced-heap.so"
)

// Options are the user's choices, and where the checker's socket goes.
type Options struct {
	On       bool
	JSON     string   // a file for the findings
	JUnit    string   // likewise
	Suppress []string // kinds, libraries and functions

	// Dir is an existing directory for the socket, as the programs see it. By default the checker makes one.
	Dir string
	// Root leads from this process to the programs' root directory, if that is another.
	Root string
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
	root     string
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

// Start begins to listen. The summary goes to stderr. runDirs are those of nodes that may serve the far end of a connection.
func Start(o Options, stderr io.Writer, runDirs ...string) (*Checker, error) {
	c := &Checker{
		root: o.Root, listener: -1, stop: -1, stopped: make(chan struct{}),
		processes: map[uint64]*process{}, modules: map[string]*module{},
	}
	for _, dir := range runDirs {
		var stat unix.Stat_t
		if unix.Stat(dir, &stat) == nil {
			c.nodeAt(dir, fileID{stat.Dev, stat.Ino})
		}
	}
	err := findHeapLibrary()
	if err == nil {
		c.report, err = newReport(o, stderr)
	}
	if err == nil {
		err = c.listen(o.Dir)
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
	c.socket = filepath.Join(dir, secretName())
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
func (c *Checker) Environ(env []string) []string {
	env = slices.DeleteFunc(slices.Clone(env), func(entry string) bool { return strings.HasPrefix(entry, socketVariable+"=") })
	for i, entry := range env {
		if list, ok := strings.CutPrefix(entry, "LD_PRELOAD="); ok {
			env[i] = "LD_PRELOAD=" + withHeapLibrary(list)
		}
	}
	return append(env, socketVariable+"="+c.socket)
}

// withHeapLibrary puts it just before the preload library, whose hooks would otherwise pass it by.
func withHeapLibrary(list string) string {
	var preloads []string
	for path := range strings.SplitSeq(list, ":") {
		dir, name := filepath.Split(path)
		if name == preloadLibrary {
			preloads = append(preloads, dir+heapLibrary)
		}
		if name != heapLibrary {
			preloads = append(preloads, path)
		}
	}
	return strings.Join(preloads, ":")
}

// Finish takes what is left to read, prints the summary and writes the file. It returns what replaces a status of 0.
func (c *Checker) Finish() int {
	_, _ = unix.Write(c.stop, []byte{1, 0, 0, 0, 0, 0, 0, 1}) // cannot fail, and is not 0 in either byte order
	<-c.stopped
	c.release()
	failed, err := c.report.finish()
	switch {
	case failed:
		return errorStatus
	case err != nil:
		return 1
	}
	return 0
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
