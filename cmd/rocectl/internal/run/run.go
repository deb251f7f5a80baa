// Package run starts an unmodified RDMA program on a node's devices.
package run

import (
	"cmp"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"unicode"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/admin"
)

// Options are the user's choices.
type Options struct {
	RunDir     string
	Link       string // a device or an interface; empty to choose by the command
	SharePages bool
	// SoftwareOnly refuses a link that hardware owns, whose verbs roced does not see.
	SoftwareOnly bool
}

// Launch is a command that is ready to start.
type Launch struct {
	Path string
	Env  Env
	Note string // a choice that the user should hear of, if any
}

// Prepare checks that a command can use the node that has these links, and gives it its environment.
func Prepare(args []string, env Env, links []admin.Link, options Options) (*Launch, error) {
	path, err := exec.LookPath(args[0])
	if err != nil && !errors.Is(err, exec.ErrDot) {
		return nil, fmt.Errorf("cannot run %s: %w", args[0], errors.Unwrap(err))
	}
	link, note, err := chooseLink(links, options.Link, args[1:])
	if err != nil {
		return nil, err
	}
	software := link.Backend != admin.BackendHardware
	if !software && options.SoftwareOnly {
		return nil, fmt.Errorf("hardware owns %s, and only a software device can be checked or traced; choose another with --link, or use rocectl lab --check", link.Netdev)
	}
	if software {
		library, err := FindLibrary()
		if err != nil {
			return nil, err
		}
		if err := cmp.Or(checkProgram(path, library), CheckLibc(path), CheckProvider(path)); err != nil {
			return nil, err
		}
	}
	env, err = leadToNode(env, options, software)
	return &Launch{path, env, note}, err
}

// Environment adds to env what leads any program to a node's software devices.
// Even with an error, the result serves programs that need no library.
func Environment(env Env, options Options) (Env, error) { return leadToNode(env, options, true) }

func leadToNode(env Env, options Options, software bool) (Env, error) {
	// The command may change its directory.
	runDir, err := filepath.Abs(options.RunDir)
	if err != nil {
		return env, err
	}
	env = env.With(abi.RunDirEnv, runDir)

	// An outer rocectl run may have put the library there.
	preloads := slices.DeleteFunc(env.Preloads(), func(p string) bool { return filepath.Base(p) == LibraryName })
	if !software {
		return env.WithPreloads(preloads), nil
	}
	library, err := FindLibrary()
	// The loader splits LD_PRELOAD at spaces and colons, and LD_LIBRARY_PATH at colons and semicolons.
	switch dir := filepath.Dir(library); {
	case err != nil:
		return env, err
	case !strings.ContainsAny(dir, " :"):
	case strings.ContainsAny(dir, ":;"):
		return env, fmt.Errorf("the dynamic loader cannot be given %q; move rocectl and the library to a directory with no colon or semicolon", library)
	default:
		library, env = LibraryName, env.With("LD_LIBRARY_PATH", strings.Trim(env.Get("LD_LIBRARY_PATH")+":"+dir, ":"))
	}
	// A sanitizer's runtime that is linked in comes after the library. The library says this too, but a program's own defaults hide it.
	const anyOrder = "verify_asan_link_order=0"
	if asan := env.Get("ASAN_OPTIONS"); !strings.Contains(asan, anyOrder) {
		env = env.With("ASAN_OPTIONS", strings.TrimSuffix(anyOrder+":"+asan, ":"))
	}
	if options.SharePages {
		env = env.With("ROCED_SHARE_PAGES", "1")
	}
	return env.WithPreloads(append(preloads, library)), nil // last, as a sanitizer's runtime must be first
}

// Env is an environment, as os.Environ gives it. Its methods leave it as it is.
type Env []string

// Get returns a variable's value, or nothing.
func (e Env) Get(name string) string {
	for _, entry := range e {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value
		}
	}
	return ""
}

// With sets a variable, or removes it if the value is empty.
func (e Env) With(name, value string) Env {
	e = slices.DeleteFunc(slices.Clone(e), func(entry string) bool { return strings.HasPrefix(entry, name+"=") })
	if value == "" {
		return e
	}
	return append(e, name+"="+value)
}

// Preloads splits LD_PRELOAD as the loader does.
func (e Env) Preloads() []string {
	return strings.FieldsFunc(e.Get("LD_PRELOAD"), func(r rune) bool { return r == ':' || r == ' ' })
}

// WithPreloads sets LD_PRELOAD.
func (e Env) WithPreloads(libraries []string) Env {
	return e.With("LD_PRELOAD", strings.Join(libraries, ":"))
}

// chooseLink finds the link whose back end the program gets. One rdma_cm
// channel cannot span the kernel's devices and roced's, so it cannot have both.
func chooseLink(links []admin.Link, wanted string, args []string) (link admin.Link, note string, err error) {
	var served []admin.Link
	var problems []string
	for _, l := range links {
		switch {
		case wanted != "" && wanted != l.Name && wanted != l.Netdev:
		case l.Backend == admin.BackendNone:
			problems = append(problems, l.Netdev+": "+l.Reason)
		default:
			served = append(served, l)
		}
	}
	switch {
	case len(served) == 0 && len(problems) == 0:
		return link, "", fmt.Errorf("roced has no link %q; rocectl link lists them", wanted)
	case len(served) == 0:
		return link, "", fmt.Errorf("roced has no device (%s)", strings.Join(problems, "; "))
	}

	// A device's name may stand alone, or as in --ib-dev=NAME and UCX_NET_DEVICES=NAME:1.
	words := strings.FieldsFunc(strings.Join(args, " "), func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune("=:,", r) })
	hardware := func(l admin.Link) bool { return l.Backend == admin.BackendHardware }
	software := slices.IndexFunc(served, func(l admin.Link) bool { return !hardware(l) })
	named := slices.IndexFunc(served, func(l admin.Link) bool { return slices.Contains(words, l.Name) })
	active := slices.IndexFunc(served, func(l admin.Link) bool { return hardware(l) && l.State == admin.StateActive })
	switch {
	case named >= 0:
		return served[named], "", nil
	case software < 0:
		return served[0], "", nil
	case active < 0:
		return served[software], "", nil
	}
	return served[active], fmt.Sprintf("running on the hardware of %s; for %s, give --link %[2]s", served[active].Netdev, served[software].Netdev), nil
}
