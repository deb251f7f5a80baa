package session

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/ipc"
)

// Notifier is a socket pair of which a client gets one end. The daemon keeps
// both, to take messages back. It is a socket because MSG_DONTWAIT works
// whatever flags the client sets, and because the client sees the daemon go.
type Notifier struct{ Ours, Theirs int }

// NewNotifier makes the pair.
func NewNotifier() (Notifier, error) {
	pair, err := socketPair()
	if err != nil {
		return Notifier{}, err
	}
	_ = unix.Shutdown(pair[0], unix.SHUT_RD) // cannot fail on a new pair
	return Notifier{pair[0], pair[1]}, nil
}

// Send never blocks: it fails with EAGAIN if the socket is full.
func (n Notifier) Send(msg []byte) error {
	return unix.Sendto(n.Ours, msg, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, nil)
}

// TakeBack removes the oldest unread message. It waits for a client that is in
// the middle of a read, and a client can stay there: hold no lock that others need.
func (n Notifier) TakeBack(buf []byte) bool {
	got, _, err := unix.Recvfrom(n.Theirs, buf, unix.MSG_DONTWAIT)
	return err == nil && got > 0
}

// Close lets the client read what was sent, and then the end of the file.
func (n Notifier) Close() {
	_ = unix.Shutdown(n.Ours, unix.SHUT_RDWR) // wakes whoever waits on a duplicate of Ours
	ipc.CloseFDs([]int{n.Ours, n.Theirs})
}

func socketPair() ([2]int, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return pair, fmt.Errorf("roced cannot make a socket pair: %w", err)
	}
	return pair, nil
}
