package check

import (
	"bytes"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/cause"
)

const (
	// patience bounds each wait for a daemon, which may have been stopped.
	patience = 2 * time.Second
	// messagesPerTurn is more than a socket holds, so a turn takes all that was sent before it, and yet ends.
	messagesPerTurn = 4096
)

func (c *Checker) serve() {
	defer close(c.stopped)
	nextLook := time.Now()
	for stopping := false; !stopping; {
		processes, devices := slices.Clone(c.connected), slices.Clone(c.watched)
		fds := []unix.PollFd{{Fd: int32(c.stop), Events: unix.POLLIN}, {Fd: int32(c.listener), Events: unix.POLLIN}}
		timeout := max(int(time.Until(nextLook).Milliseconds())+1, 0)
		for _, p := range processes {
			fds = append(fds, unix.PollFd{Fd: int32(p.socket), Events: unix.POLLIN})
			if p.waiting != nil {
				timeout = 0
			}
		}
		for _, d := range devices {
			fds = append(fds, unix.PollFd{Fd: int32(d.watch.fd), Events: unix.POLLIN})
		}
		_, _ = unix.Poll(fds, timeout) // after a signal, nothing is ready
		stopping = fds[0].Revents != 0
		if fds[1].Revents != 0 {
			c.accept()
		}
		for i, p := range processes {
			if stopping || p.waiting != nil || fds[2+i].Revents != 0 {
				c.drain(p)
			}
		}
		for i, d := range devices {
			if stopping {
				c.settle(d)
			} else if fds[2+len(processes)+i].Revents != 0 {
				c.readWatch(d)
			}
		}
		c.explainIncidents()
		if !stopping && time.Now().After(nextLook) {
			c.lookAtWaits()
			nextLook = time.Now().Add(lookEvery)
		}
	}
	for _, d := range slices.Clone(c.watched) {
		c.endWatch(d)
	}
	for _, p := range slices.Clone(c.connected) {
		c.disconnect(p)
	}
}

func (c *Checker) accept() {
	fd, _, err := unix.Accept4(c.listener, unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
	if err != nil {
		time.Sleep(time.Millisecond) // out of descriptors, until a process ends
		return
	}
	p := &process{socket: fd, sites: map[uint32]*site{}, devices: map[uint64]*device{}}
	if who, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
		p.pid = int(who.Pid)
	}
	c.connected = append(c.connected, p)
}

// drain handles the messages that a process has sent.
func (c *Checker) drain(p *process) {
	for range messagesPerTurn {
		c.catchUpWith(p)
		m := p.waiting
		if m == nil {
			break
		}
		reply := c.handle(p, m)
		p.waiting = nil
		_ = unix.Sendto(p.socket, []byte{reply}, unix.MSG_NOSIGNAL, nil) // the next read shows if it has gone
	}
	if p.ended {
		c.settleAll(p)
		c.disconnect(p)
	}
}

// catchUpWith brings a process's records up to date. It stops at a message for whose reply the
// process waits: until drain answers that, its requests stay as they are for an explanation to read.
func (c *Checker) catchUpWith(p *process) {
	if p.catchingUp {
		return
	}
	p.catchingUp = true
	for i := 0; i < messagesPerTurn && p.waiting == nil && !p.ended; i++ {
		m, err := receive(p.socket)
		if errors.Is(err, unix.EAGAIN) {
			break
		}
		switch {
		case err != nil:
			p.ended = true
		case m.Waits:
			p.waiting = m
		default:
			c.handle(p, m)
		}
	}
	p.catchingUp = false
}

func (c *Checker) catchUp() {
	for _, p := range c.connected {
		c.catchUpWith(p)
	}
}

func (c *Checker) disconnect(p *process) {
	c.connected = slices.DeleteFunc(c.connected, func(other *process) bool { return other == p })
	if p.node != nil {
		maps.DeleteFunc(p.node.ids, func(_ uint32, id *cmID) bool { return id.user == p })
	}
	p.close()
}

// watch is the checker's end of a daemon's watch on one open device.
type watch struct {
	fd     int
	unread []byte // the start of a line
	owed   int    // answers
}

// readWatch queues the incidents that have come.
func (c *Checker) readWatch(d *device) {
	var buf [4096]byte
	for w := d.watch; w != nil; {
		n, _, err := unix.Recvfrom(w.fd, buf[:], unix.MSG_DONTWAIT)
		if errors.Is(err, unix.EAGAIN) {
			return
		}
		if err != nil || n == 0 {
			c.endWatch(d)
			return
		}
		lines := bytes.Split(append(w.unread, buf[:n]...), []byte("\n"))
		w.unread = lines[len(lines)-1]
		for _, line := range lines[:len(lines)-1] {
			var report cause.Report
			switch {
			case json.Unmarshal(line, &report) != nil:
				c.endWatch(d)
				return
			case report.Incident == nil:
				w.owed--
			default:
				c.incidents = append(c.incidents, incident{*report.Incident, report.Count, d})
			}
		}
	}
}

// ask returns once the daemon has taken a request, and all earlier incidents are queued.
func (c *Checker) ask(d *device, request cause.Request) {
	w := d.watch
	if w == nil {
		return
	}
	line, _ := json.Marshal(request) // it holds only numbers
	if unix.Sendto(w.fd, append(line, '\n'), unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT, nil) == nil {
		w.owed++
	}
	c.readWatch(d)
	// A daemon that still owes an earlier answer has had its time.
	for deadline := time.Now().Add(patience); d.watch != nil && w.owed == 1 && time.Now().Before(deadline); {
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(w.fd), Events: unix.POLLIN}}, int(time.Until(deadline).Milliseconds())+1)
		c.readWatch(d)
	}
}

// settle explains all that has happened on a device so far.
func (c *Checker) settle(d *device) {
	c.ask(d, cause.Request{})
	c.explainIncidents()
}

func (c *Checker) settleAll(p *process) {
	for _, d := range p.devices {
		c.settle(d)
	}
}

func (c *Checker) endWatch(d *device) {
	unix.Close(d.watch.fd)
	d.watch = nil
	c.watched = slices.DeleteFunc(c.watched, func(other *device) bool { return other == d })
	for _, q := range d.qps {
		c.qps.bury(q)
	}
}
