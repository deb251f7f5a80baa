package session

import "sync"

// Channel is an open rdma_cm channel. Its calls come one at a time.
type Channel interface {
	// Command runs one write() of rdma_user_cm.h, or a batch of them, and returns
	// the data of the reply. It must not keep msg. Errors wrap a unix.Errno.
	Command(msg []byte) (response []byte, err error)
	Close()
}

// cmFile relays a connection's commands to a Channel, and keeps the client's
// descriptor readable while the channel has an event.
type cmFile struct {
	Notifier
	channel Channel

	clearing sync.Mutex // held across TakeBack, which mu must never be

	mu        sync.Mutex
	ready     bool
	stale     bool // the socket holds a message that no longer stands for an event
	inCommand bool
	closed    bool
}

// OpenChannel makes the File of an rdma_cm channel. The channel that open starts
// calls ready when its event queue fills or empties; ready never blocks.
func OpenChannel(call *Call, open func(ready func(bool)) Channel) (File, error) {
	n, err := NewNotifier()
	if err != nil {
		return nil, err
	}
	f := &cmFile{Notifier: n}
	f.channel = open(f.setReady)
	call.Sending = []int{n.Theirs}
	return f, nil
}

func (f *cmFile) Command(call *Call) ([]byte, error) {
	f.mu.Lock()
	f.inCommand = true
	f.mu.Unlock()
	// A client that has read the last event must find its descriptor idle, so this precedes the reply.
	defer f.clear(true)
	return f.channel.Command(call.Msg)
}

func (f *cmFile) setReady(ready bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.closed || ready == f.ready {
		return
	}
	f.ready = ready
	switch {
	case ready:
		f.signal()
	case !f.stale:
		f.stale = true
		if !f.inCommand {
			go f.clear(false)
		}
	}
}

// signal makes the descriptor readable. If it fails, the descriptor is so already, or shut down.
func (f *cmFile) signal() { _ = f.Send([]byte{1}) }

func (f *cmFile) clear(endOfCommand bool) {
	f.clearing.Lock()
	defer f.clearing.Unlock()
	f.mu.Lock()
	defer f.mu.Unlock()
	// The kernel wakes a waiter for each event, so those that remain are signalled afresh.
	f.stale = f.stale || endOfCommand && f.ready
	for f.stale && !f.closed {
		f.stale = false
		f.mu.Unlock()
		for buf, more := make([]byte, 1), true; more; {
			more = f.TakeBack(buf)
		}
		f.mu.Lock()
		if f.ready {
			f.signal()
		}
	}
	if endOfCommand {
		f.inCommand = false
	}
}

func (f *cmFile) Close() {
	f.channel.Close()
	f.clearing.Lock()
	defer f.clearing.Unlock()
	f.mu.Lock()
	defer f.mu.Unlock()
	f.closed = true
	f.Notifier.Close()
}
