package install

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/tests/testnet"
)

// asUser starts a command as an ordinary user, who has no daemon and no run directory.
const asUser = "env -u ROCED_RUN_DIR HOME=/nonexistent " + testnet.AsNobody

// withoutNamespaces is asUser in a container that has Docker's defaults.
var withoutNamespaces = testnet.Program("seccomp", refuseNamespaces) + " " + asUser + " --no-new-privs --bounding-set -all"

// refuseNamespaces runs a command under a filter that refuses the calls which Docker's refuses, of those that a lab needs.
func refuseNamespaces(args []string) error {
	const (
		load, equal, anyBit, result = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ, unix.BPF_JMP | unix.BPF_JSET, unix.BPF_RET
		number, firstArgument       = 0, 16
	)
	filter := []unix.SockFilter{{Code: load, K: number}}
	for call, errno := range map[uint32]unix.Errno{
		unix.SYS_UNSHARE: unix.EPERM, unix.SYS_SETNS: unix.EPERM, unix.SYS_MOUNT: unix.EPERM, unix.SYS_BPF: unix.EPERM, unix.SYS_CLONE3: unix.ENOSYS,
	} {
		filter = append(filter, unix.SockFilter{Code: equal, K: call, Jf: 1}, unix.SockFilter{Code: result, K: unix.SECCOMP_RET_ERRNO | uint32(errno)})
	}
	filter = append(filter,
		unix.SockFilter{Code: equal, K: unix.SYS_CLONE, Jf: 3},
		unix.SockFilter{Code: load, K: firstArgument},
		unix.SockFilter{Code: anyBit, K: unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWNET, Jf: 1},
		unix.SockFilter{Code: result, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
		unix.SockFilter{Code: result, K: unix.SECCOMP_RET_ALLOW},
	)
	runtime.LockOSThread() // the filter is the thread's
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return errno
	}
	return unix.Exec("/usr/bin/env", append([]string{"env"}, args...), os.Environ())
}

// mark is a variable by which marked finds the processes that a test has caused.
func mark(t *testing.T) string { return fmt.Sprintf("MARK=%d/%s", os.Getpid(), t.Name()) }

// marked returns the names of the living processes that have the test's mark, by PID.
func marked(t *testing.T) map[int]string {
	files, err := filepath.Glob("/proc/[0-9]*/environ")
	testnet.Check(t, err)
	found := map[int]string{}
	for _, file := range files {
		// Any process may end meanwhile.
		if env, _ := os.ReadFile(file); bytes.Contains(env, []byte(mark(t)+"\x00")) {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(file)))
			name, _ := os.ReadFile(filepath.Join(filepath.Dir(file), "comm"))
			found[pid] = strings.TrimSpace(string(name))
		}
	}
	return found
}
