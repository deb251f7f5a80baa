package dataplane

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/transport"
)

// waiter is what a worker sleeps on. Its epoll set is edge-triggered, so no descriptor is ever read.
type waiter struct {
	// asleep is the epoll set and the RX queues. Those stay out of the set, where
	// each frame would cost its sender a callback even while the worker is awake.
	asleep              []unix.PollFd
	epoll, event, timer int
	armedAt             transport.Time
	woken, polled       [32]unix.EpollEvent
}

func (w *waiter) open() error {
	var errs [3]error
	w.epoll, errs[0] = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	w.event, errs[1] = newEventFD()
	w.timer, errs[2] = unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK)
	if err := cmp.Or(errs[:]...); err != nil {
		return fmt.Errorf("make a worker's descriptors: %w", err)
	}
	w.addQueue(w.epoll)
	return cmp.Or(w.add(w.event), w.add(w.timer))
}

func newEventFD() (int, error) { return unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK) }

func (w *waiter) close() (err error) {
	for _, fd := range []int{w.epoll, w.event, w.timer} {
		if fd >= 0 {
			err = errors.Join(err, unix.Close(fd))
		}
	}
	return err
}

func (w *waiter) add(fd int) error {
	return os.NewSyscallError("epoll_ctl",
		unix.EpollCtl(w.epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET, Fd: int32(fd)}))
}

func (w *waiter) addQueue(fd int) {
	w.asleep = append(w.asleep, unix.PollFd{Fd: int32(fd), Events: unix.POLLIN})
}

// remove is needed before a close, because the client still has the descriptor.
func (w *waiter) remove(fd int) {
	_ = unix.EpollCtl(w.epoll, unix.EPOLL_CTL_DEL, fd, nil) // it is known to be there
}

var one = binary.NativeEndian.AppendUint64(nil, 1)

func (w *waiter) wake() {
	_, _ = unix.Write(w.event, one) // the counter cannot fill
}

// arm makes sure of a wake-up by the deadline. A timer that will fire sooner is
// left alone: deadlines move at every ACK, and setting one costs more than a wasted wake-up.
func (w *waiter) arm(deadline, now transport.Time) {
	if deadline == transport.Never || w.armedAt > now && w.armedAt <= deadline {
		return
	}
	w.armedAt = deadline
	spec := unix.ItimerSpec{Value: unix.NsecToTimespec(int64(max(deadline-now, 1)))}
	_ = unix.TimerfdSettime(w.timer, 0, &spec, nil) // the arguments are valid
}

func (w *waiter) wait() []unix.EpollEvent {
	if _, err := unix.Ppoll(w.asleep, nil, nil); err != nil || w.asleep[0].Revents == 0 {
		return nil
	}
	n, _ := unix.EpollWait(w.epoll, w.woken[:], 0) // -1 if interrupted
	return w.woken[:max(n, 0)]
}

func (w *waiter) poll() []unix.EpollEvent {
	n, _ := unix.EpollWait(w.epoll, w.polled[:], 0)
	return w.polled[:max(n, 0)]
}

// spinPolicy decides whether an idle worker keeps looking for work, which
// saves a wake-up if work comes soon. But where cores are few, the program that
// would bring that work may be waiting for this very core. So spinning goes on
// only while it mostly succeeds, and is otherwise just tried now and then.
type spinPolicy struct {
	limit     time.Duration
	idleSince transport.Time // 0 while busy
	score     int
	triedAt   transport.Time
}

const (
	spinTrial    = 20 * time.Millisecond
	spinTopScore = 32
	spinPenalty  = 4
)

// spinLimit is about twice what sleeping and waking cost. That goes with the
// cost of a system call, which is twenty times the usual in an emulated guest.
func spinLimit(w *waiter) time.Duration {
	call := time.Second
	for range 16 {
		start := time.Now()
		w.poll()
		call = min(call, time.Since(start))
	}
	return min(max(100*call, 50*time.Microsecond), time.Millisecond)
}

func (s *spinPolicy) worked() {
	if s.idleSince != 0 {
		s.idleSince, s.score = 0, min(s.score+1, spinTopScore)
	}
}

func (s *spinPolicy) keepsSpinning(now transport.Time) bool {
	if s.idleSince == 0 {
		if s.score == 0 && now-s.triedAt < spinTrial {
			return false
		}
		s.idleSince, s.triedAt = now, now
	}
	if now-s.idleSince < s.limit {
		return true
	}
	s.idleSince, s.score = 0, max(s.score-spinPenalty, 0)
	return false
}

// raisePriority lets a worker that wakes take the core from a program that
// spins on its CQ. It covers every thread, and so all later ones, because the
// Go scheduler needs other threads to run before it lets a worker go on.
// Without CAP_SYS_NICE there is still the short time slice.
var raisePriority = sync.OnceFunc(func() {
	const slice = 100 * time.Microsecond
	threads, _ := os.ReadDir("/proc/self/task") // without /proc, the priority stays
	for _, thread := range threads {
		tid, _ := strconv.Atoi(thread.Name())
		attr, err := unix.SchedGetAttr(tid, 0)
		if err != nil || attr.Policy != unix.SCHED_NORMAL || attr.Nice != 0 {
			continue // the operator has chosen
		}
		attr.Runtime, attr.Nice = uint64(slice), -20
		if unix.SchedSetAttr(tid, attr, 0) != nil {
			attr.Nice = 0
			_ = unix.SchedSetAttr(tid, attr, 0)
		}
	}
})
