package worker

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/engine"
)

// waiter is what a pool's first thread sleeps on. Its epoll set is edge-triggered, so no descriptor is ever read.
type waiter struct {
	// asleep is the epoll set and the RX queues. Those stay out of the set, where
	// each frame would cost its sender a callback even while the worker is awake.
	asleep              []unix.PollFd
	queues              []int32
	epoll, event, timer int
	armedAt             engine.Time
	events              [32]unix.EpollEvent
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

func (w *waiter) close() {
	for _, fd := range []int{w.epoll, w.event, w.timer} {
		if fd >= 0 {
			_ = unix.Close(fd)
		}
	}
}

func (w *waiter) add(fd int) error {
	return os.NewSyscallError("epoll_ctl",
		unix.EpollCtl(w.epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET, Fd: int32(fd)}))
}

// addQueue makes a new list, because a wait may be using the old one.
func (w *waiter) addQueue(fd int) {
	w.queues = append(w.queues, int32(fd))
	w.asleep = nil
	for _, fd := range w.queues {
		w.asleep = append(w.asleep, unix.PollFd{Fd: fd, Events: unix.POLLIN})
	}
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
func (w *waiter) arm(deadline, now engine.Time) {
	if deadline == engine.Never || w.armedAt > now && w.armedAt <= deadline {
		return
	}
	w.armedAt = deadline
	spec := unix.ItimerSpec{Value: unix.NsecToTimespec(int64(max(deadline-now, 1)))}
	_ = unix.TimerfdSettime(w.timer, 0, &spec, nil) // the arguments are valid
}

func (w *waiter) wait(asleep []unix.PollFd) []unix.EpollEvent {
	if _, err := unix.Ppoll(asleep, nil, nil); err != nil || asleep[0].Revents == 0 {
		return nil
	}
	return w.poll()
}

func (w *waiter) poll() []unix.EpollEvent {
	n, _ := unix.EpollWait(w.epoll, w.events[:], 0) // -1 if interrupted
	return w.events[:max(n, 0)]
}
