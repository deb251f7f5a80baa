package run

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// LibraryName is the file of the preload library.
const LibraryName = "libroced-preload.so"

// FindLibrary returns the preload library that belongs to this executable: it
// lies beside it, or in ../lib/roced.
func FindLibrary() (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	beside := filepath.Dir(self)
	installed := filepath.Join(beside, "../lib/roced")
	for _, dir := range []string{beside, installed} {
		if library := filepath.Join(dir, LibraryName); unix.Access(library, unix.R_OK) == nil {
			return library, nil
		}
	}
	return "", fmt.Errorf("no readable %s in %s or %s; install the roced package, or build it in roced's source with: make -C preload OUT=%[2]s",
		LibraryName, beside, installed)
}

// CheckProvider reports whether libibverbs will find its rxe provider, through
// which programs drive roced's rings. A program, if named, may bring an
// rdma-core of its own.
func CheckProvider(program string) error {
	if os.Getenv("RDMAV_DRIVERS") != "" {
		return nil
	}
	own := filepath.SplitList(os.Getenv("LD_LIBRARY_PATH"))
	if program, err := filepath.EvalSymlinks(program); err == nil && filepath.IsAbs(program) {
		if prefix := filepath.Dir(filepath.Dir(program)); prefix != "/usr" {
			own = append(own, filepath.Join(prefix, "lib*"))
		}
	}
	system := []string{"/usr/lib*", "/usr/lib/*-linux-*", "/usr/local/lib*"}
	// The system's libibverbs loads only the providers that its configuration lists.
	listed := exists("/etc/libibverbs.d/rxe*") || exists("/usr/local/etc/libibverbs.d/rxe*")
	if slices.ContainsFunc(own, hasProvider) || listed && slices.ContainsFunc(system, hasProvider) {
		return nil
	}
	return errors.New("libibverbs has no rxe provider; install ibverbs-providers (Debian, Ubuntu) or libibverbs (Fedora, RHEL), " +
		"or set RDMAV_DRIVERS=rxe if the program brings its own")
}

func hasProvider(dir string) bool {
	const provider = "librxe-rdmav*.so"
	return exists(filepath.Join(dir, "libibverbs", provider)) || exists(filepath.Join(dir, provider))
}

func exists(pattern string) bool {
	matches, _ := filepath.Glob(pattern) // a malformed pattern matches nothing
	return len(matches) > 0
}

// checkProgram refuses a program into which the loader would not put the library.
func checkProgram(path, library string) error {
	if gainsPrivilege(path) {
		return fmt.Errorf("%s gains privileges when it starts, so the loader ignores LD_PRELOAD; "+
			"put it outermost, as in: sudo rocectl run -- COMMAND", path)
	}
	program, err := elf.Open(path)
	if err != nil {
		return nil // a script, or unreadable: exec decides
	}
	defer program.Close()
	if isStatic(program) {
		return staticError(path)
	}
	ours, err := elf.Open(library)
	if err != nil {
		return fmt.Errorf("%s: %w; build or install it again", library, err)
	}
	defer ours.Close()
	if program.Class != ours.Class || program.Machine != ours.Machine {
		return fmt.Errorf("%s is built for %v (%v) and %s for %v; use a native 64-bit build of the program",
			path, program.Machine, program.Class, library, ours.Machine)
	}
	return nil
}

func isStatic(program *elf.File) bool {
	// The loader itself has no interpreter either, but it has a name as a library.
	soname, _ := program.DynString(elf.DT_SONAME)
	return len(soname) == 0 && !slices.ContainsFunc(program.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP })
}

func staticError(path string) error {
	return fmt.Errorf("%s is statically linked, so no library can be preloaded into it; "+
		"link it dynamically (a Go program on roced's verbs package needs no rocectl run)", path)
}

// CheckLibc refuses a program that uses musl.
func CheckLibc(path string) error {
	program, err := elf.Open(path)
	if err != nil {
		return nil // a script, or unreadable
	}
	defer program.Close()
	for _, p := range program.Progs {
		if p.Type != elf.PT_INTERP {
			continue
		}
		if loader, _ := io.ReadAll(io.LimitReader(p.Open(), unix.PathMax)); bytes.Contains(loader, []byte("/ld-musl-")) {
			return fmt.Errorf("%s uses musl, as programs on Alpine do, and roced's preload library needs glibc 2.28 or later; "+
				"build it on a distribution with glibc (a Go program on roced's verbs package needs no library)", path)
		}
	}
	return nil
}

// CheckLinking refuses a static program that has libibverbs in it.
func CheckLinking(path string) error {
	program, err := elf.Open(path)
	if err != nil {
		return nil // a script, or unreadable
	}
	defer program.Close()
	constants := program.Section(".rodata")
	if !isStatic(program) || constants == nil {
		return nil
	}
	// Every libibverbs reads this variable. Written in capitals, it would be found in rocectl too.
	if data, _ := constants.Data(); bytes.Contains(data, bytes.ToUpper([]byte("rdmav_fork_safe"))) {
		return staticError(path)
	}
	return nil
}

func gainsPrivilege(path string) bool {
	var st unix.Stat_t
	if unix.Stat(path, &st) != nil {
		return false
	}
	_, err := unix.Getxattr(path, "security.capability", nil)
	return st.Mode&unix.S_ISUID != 0 && int(st.Uid) != os.Getuid() ||
		st.Mode&unix.S_ISGID != 0 && int(st.Gid) != os.Getgid() ||
		err == nil && os.Getuid() != 0
}
