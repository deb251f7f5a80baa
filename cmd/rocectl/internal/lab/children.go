package lab

import (
	"errors"
	"os"
	"os/signal"
	"slices"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// adoptOrphans makes this process the parent of each descendant that loses its own.
func adoptOrphans() error {
	return os.NewSyscallError("prctl PR_SET_CHILD_SUBREAPER", unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
}

// children lists the children of this process, the dead included.
func children() []int {
	return slices.DeleteFunc(numbersIn("/proc"), func(pid int) bool {
		// Only a child can be waited for, and WNOWAIT leaves it as it is.
		return unix.Waitid(unix.P_PID, pid, new(unix.Siginfo), unix.WEXITED|unix.WNOHANG|unix.WNOWAIT|unix.WALL, nil) != nil
	})
}

// killChildren kills a generation at a time, since the children of the dead become ours.
func killChildren(spared []int) {
	for {
		killed := slices.DeleteFunc(children(), func(pid int) bool {
			return slices.Contains(spared, pid) || unix.Kill(pid, unix.SIGKILL) != nil
		})
		if len(killed) == 0 {
			return
		}
		for _, pid := range killed {
			_, _ = unix.Wait4(pid, nil, unix.WALL, nil) // if interrupted, the next round finds it again
		}
	}
}

// family is the keeper's children. Its lock keeps them from being reaped, so that a PID stays theirs.
type family struct {
	sync.Mutex
	running map[int]chan syscall.WaitStatus
	ending  bool
}

func newFamily() *family {
	f := &family{running: map[int]chan syscall.WaitStatus{}}
	deaths := make(chan os.Signal, 1)
	signal.Notify(deaths, syscall.SIGCHLD)
	go func() {
		for range deaths {
			f.reap()
		}
	}()
	return f
}

func (f *family) reap() {
	f.Lock()
	defer f.Unlock()
	for {
		var status syscall.WaitStatus
		pid, _ := syscall.Wait4(-1, &status, syscall.WNOHANG, nil)
		if pid <= 0 {
			return
		}
		if ended := f.running[pid]; ended != nil {
			ended <- status
			delete(f.running, pid)
		}
	}
}

// start starts a child in the namespaces of the calling thread, which must live as long as the process.
func (f *family) start(path string, args []string, umask int, attr *syscall.ProcAttr) (pid int, ended <-chan syscall.WaitStatus, err error) {
	f.Lock()
	defer f.Unlock()
	if f.ending {
		return 0, nil, errors.New("the lab is ending")
	}
	defer unix.Umask(unix.Umask(umask))
	attr.Sys.Pdeathsig = syscall.SIGKILL
	pid, err = syscall.ForkExec(path, args, attr)
	if err != nil {
		return 0, nil, err
	}
	f.running[pid] = make(chan syscall.WaitStatus, 1)
	return pid, f.running[pid], nil
}

// ifRunning calls do unless the child has been reaped, and reports whether it did.
func (f *family) ifRunning(pid int, do func()) bool {
	f.Lock()
	defer f.Unlock()
	if f.running[pid] != nil {
		do()
	}
	return f.running[pid] != nil
}

// end kills all children, and lets no more start.
func (f *family) end() {
	f.Lock()
	defer f.Unlock()
	f.ending = true
	killChildren(nil)
}
