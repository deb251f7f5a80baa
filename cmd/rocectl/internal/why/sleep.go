package why

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
)

// Sleep is how a process waits for a file.
type Sleep uint8

// The ways, by rising certainty that it waits for that file alone.
const (
	DoesNotWait Sleep = iota // or the kernel does not let us see
	Watches                  // with poll, select or epoll
	Reads
)

// SleepOn tells from the system calls of a process's threads whether one waits for the socket that has an inode.
func SleepOn(pid int, inode uint64) (how Sleep) {
	s := sleeper{fmt.Sprint("/proc/", pid), inode}
	threads, _ := filepath.Glob(s.dir + "/task/*/syscall")
	for _, file := range threads {
		var call int
		var first, second uint64
		text, _ := os.ReadFile(file)
		if _, err := fmt.Sscanf(string(text), "%d %v %v", &call, &first, &second); err == nil {
			how = max(how, s.in(call, first, second))
		}
	}
	return how
}

type sleeper struct {
	dir   string
	inode uint64
}

// in judges a system call by its first two arguments.
func (s sleeper) in(call int, first, second uint64) Sleep {
	const mostFDs = 1 << 12
	if runtime.GOARCH == "amd64" { // which has older calls with the same arguments
		if newer, old := map[int]int{7: unix.SYS_PPOLL, 23: unix.SYS_PSELECT6, 232: unix.SYS_EPOLL_PWAIT}[call]; old {
			call = newer
		}
	}
	var fds []int32
	switch call {
	case unix.SYS_READ:
		if s.isSocket(int32(first)) {
			return Reads
		}
	case unix.SYS_EPOLL_PWAIT, unix.SYS_EPOLL_PWAIT2:
		fds = append(fds, int32(first))
	case unix.SYS_PPOLL:
		polled := make([]unix.PollFd, min(second, mostFDs))
		s.read(first, polled)
		for _, p := range polled {
			fds = append(fds, p.Fd)
		}
	case unix.SYS_PSELECT6:
		set := make([]uint64, (min(first, mostFDs)+63)/64)
		s.read(second, set)
		for fd := range int32(64 * len(set)) {
			if set[fd/64]>>(fd%64)&1 != 0 {
				fds = append(fds, fd)
			}
		}
	}
	for _, fd := range fds {
		members, _ := os.ReadFile(fmt.Sprintf("%s/fdinfo/%d", s.dir, fd)) // of an epoll set
		if s.isSocket(fd) || strings.Contains(string(members), fmt.Sprintf(" ino:%x ", s.inode)) {
			return Watches
		}
	}
	return DoesNotWait
}

func (s sleeper) isSocket(fd int32) bool {
	target, _ := os.Readlink(fmt.Sprintf("%s/fd/%d", s.dir, fd))
	return target == fmt.Sprintf("socket:[%d]", s.inode)
}

// read leaves zeros if the memory cannot be read.
func (s sleeper) read(address uint64, into any) {
	memory, err := os.Open(s.dir + "/mem")
	if err != nil {
		return
	}
	defer memory.Close()
	bytes := make([]byte, binary.Size(into))
	_, _ = memory.ReadAt(bytes, int64(address))
	_, _ = binary.Decode(bytes, binary.NativeEndian, into) // they fit
}
