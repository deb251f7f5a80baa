package session

import "sync"

// Channel is an open rdma_cm channel. Its calls come one at a time.
type Channel interface {
	// Command runs one write() of rdma_user_cm.h, and returns
	// the data of the reply. It must not keep msg. Errors wrap a unix.Errno.
	Command(msg []byte) (response []byte, err error)
	Close()
}

// cmFile relays a connection's commands to a Channel, and keeps the client's
// descriptor readable while the channel has an event.
type cmFile struct {
	Notifier
	channel Channel

	updating sync.Mutex // held across TakeBack, which mu must never be

	mu        sync.Mutex
	ready     bool // an event waits
	signalled bool // the socket holds its one message
	renew     bool // an event has been read since that message was sent
	inCommand bool // the socket is left alone until the command ends
	closed    bool
}

// OpenChannel makes the File of an rdma_cm channel. The channel that open starts
// calls ready, with whether an event waits, when its queue fills and when an event leaves it.
// ready never blocks. flush returns once the descriptor agrees with it, and may wait for the client.
func OpenChannel(call *Call, open func(ready func(bool), flush func()) Channel) (File, error) {
	n, err := NewNotifier()
	if err != nil {
		return nil, err
	}
	f := &cmFile{Notifier: n}
	f.channel = open(f.setReady, func() { f.update(false) })
	call.Sending = []int{n.Theirs}
	return f, nil
}

func (f *cmFile) Command(call *Call) ([]byte, error) {
	f.mu.Lock()
	f.inCommand = true
	f.mu.Unlock()
	// A client that has read the last event must find its descriptor idle, so this precedes the reply.
	defer f.update(true)
	return f.channel.Command(call.Msg)
}

// Inherit is part of Inheritable. All that a forked child does counts as done by the process that opened the channel.
func (f *cmFile) Inherit(*Session, *Call) (File, error) { return inheritedChannel{f}, nil }

type inheritedChannel struct{ *cmFile }

func (inheritedChannel) Close() {}

func (f *cmFile) setReady(ready bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	// The kernel wakes a waiter for each event, so those that remain are signalled afresh.
	f.renew = f.renew || f.ready && f.signalled
	f.ready = ready
	switch {
	case f.inCommand:
	case f.renew:
		go f.update(false)
	default:
		f.signal()
	}
}

// signal makes the descriptor readable if an event waits.
func (f *cmFile) signal() {
	if f.ready && !f.signalled && !f.closed {
		f.signalled = f.Send([]byte{1}) == nil
	}
}

// update makes the descriptor agree with the channel.
func (f *cmFile) update(endOfCommand bool) {
	f.updating.Lock()
	defer f.updating.Unlock()
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.renew && !f.closed {
		f.mu.Unlock()
		f.TakeBack(make([]byte, 1))
		f.mu.Lock()
		f.signalled, f.renew = false, false
	}
	f.signal()
	if endOfCommand {
		f.inCommand = false
	}
}

func (f *cmFile) Close() {
	f.channel.Close()
	f.updating.Lock()
	defer f.updating.Unlock()
	f.mu.Lock()
	defer f.mu.Unlock()
	f.closed = true
	f.Notifier.Close()
}
