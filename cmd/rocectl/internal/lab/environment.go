package lab

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/roced/roced/cmd/rocectl/internal/run"
	"github.com/roced/roced/internal/abi"
)

const (
	binDir      = "bin"
	namesFile   = "hostfile"
	defaultPath = "/usr/local/bin:/usr/bin:/bin"
)

// RunDir is where a command finds the node of its own host.
func (l *Lab) RunDir() string {
	if l.Root == "" {
		return l.Hosts[0].RunDir
	}
	return filepath.Join(l.Dir, ownRunDir)
}

// Environ adds to env what leads rocectl and MPI to the lab's hosts.
func (l *Lab) Environ(env run.Env) run.Env {
	path := filepath.Join(l.Dir, binDir) + ":" + cmp.Or(env.Get("PATH"), defaultPath)
	return l.leadMPI(env.With(dirVariable, l.Dir).With("PATH", path))
}

// Preserve gives roced's variables and libraries in env to every later process of the lab, whatever environment that has.
// A lab with no namespaces only notes them for Restore.
func (l *Lab) Preserve(env run.Env) (err error) {
	l.Variables = slices.DeleteFunc(slices.Clone(env), func(entry string) bool { return !strings.HasPrefix(entry, "ROCED_") || strings.HasSuffix(entry, "=") })
	l.Preloads = slices.DeleteFunc(env.Preloads(), func(path string) bool { return !isOwnLibrary(path) })
	if l.Root == "" {
		return nil
	}
	keep := func(name, value string) string {
		path := filepath.Join(abi.LabSettingsDir, name)
		err = errors.Join(err, os.Symlink(value, l.Root+path))
		return path
	}
	for _, entry := range l.Variables {
		name, value, _ := strings.Cut(entry, "=")
		keep(name, value)
	}
	var links []string // the loader would split a library's own path at a space
	if beside, err := run.FindLibrary(); err == nil {
		for _, library := range l.Preloads {
			links = append(links, keep(filepath.Base(library), filepath.Join(filepath.Dir(beside), filepath.Base(library))))
		}
	}
	return errors.Join(err, setPreloads(l.Root, links))
}

func isOwnLibrary(path string) bool { return strings.HasPrefix(filepath.Base(path), "libroced-") }

// Restore adds to the environment of a process from outside what Preserve has found.
func (l *Lab) Restore(env run.Env) run.Env {
	for _, entry := range l.Variables {
		name, value, _ := strings.Cut(entry, "=")
		env = env.With(name, cmp.Or(env.Get(name), value))
	}
	return env.WithPreloads(append(slices.DeleteFunc(env.Preloads(), isOwnLibrary), l.Preloads...))
}

// setPreloads makes these the lab's entries in the list of libraries that glibc loads into every program.
func setPreloads(root string, libraries []string) error {
	const file = "/etc/ld.so.preload"
	old, _ := os.ReadFile(root + file) // few machines have one
	lines := slices.DeleteFunc(strings.Split(string(old), "\n"), func(line string) bool { return line == "" || strings.HasPrefix(line, abi.LabSettingsDir) })
	return replaceFile(root+file, []byte(strings.Join(append(lines, libraries...), "\n")+"\n"))
}
