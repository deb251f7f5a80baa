package ipc

import (
	"encoding/binary"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

// A round trip costs far more than the command that it carries. So the commands
// that goroutines give while one is under way go together, as a batch. One of
// those goroutines sends it, and hands out the replies.

// combiner is the queue of the commands that wait for the socket.
type combiner struct {
	mu         sync.Mutex
	waiting    []*pending
	room       []byte // for the batch that is being sent
	sending    bool   // someone is sending, or has been told to
	lastShared bool   // the last batch served several goroutines
}

// A Reply is the outcome of one command.
type Reply struct {
	Data []byte
	Err  error
}

// pending is one goroutine's commands, which stay together.
type pending struct {
	commands [][]byte
	replies  []Reply
	err      error
	done     chan bool // false tells its goroutine to send the next batch
}

// Do runs a command that neither takes nor returns descriptors, and whose reply is short.
func (c *Conn) Do(command []byte) ([]byte, error) {
	replies, err := c.DoAll(command)
	if err != nil {
		return nil, err
	}
	return replies[0].Data, replies[0].Err
}

// DoAll is Do for commands that fit one batch. Its error is that of the batch as a whole.
func (c *Conn) DoAll(commands ...[]byte) ([]Reply, error) {
	q, p := &c.queue, &pending{commands: commands, done: make(chan bool, 1)}
	q.mu.Lock()
	q.waiting = append(q.waiting, p)
	follows, lastShared := q.sending, q.lastShared
	q.sending = true
	q.mu.Unlock()
	if follows && <-p.done {
		return p.replies, p.err
	}
	if lastShared {
		runtime.Gosched() // those that the last batch served may have their next commands ready
	}
	batch, msg := q.take()
	c.sendBatch(batch, msg)
	for _, served := range batch[1:] {
		served.done <- true
	}
	q.handOver()
	return p.replies, p.err
}

// take removes as many as fit one message, and at least the first, which is the caller's.
func (q *combiner) take() (batch []*pending, msg []byte) {
	q.mu.Lock()
	defer q.mu.Unlock()
	msg = binary.NativeEndian.AppendUint32(q.room[:0], uint32(abi.CmdBatch))
	n, count := 0, 0
	for _, p := range q.waiting {
		longer := msg
		for _, command := range p.commands {
			longer = appendPart(longer, command)
		}
		count += len(p.commands)
		if n > 0 && (count > MaxBatch || len(longer) > abi.MaxCommandBytes) {
			break
		}
		msg, n = longer, n+1
	}
	batch, q.waiting, q.lastShared, q.room = q.waiting[:n:n], q.waiting[n:], n > 1, msg
	return batch, msg
}

func (q *combiner) handOver() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.sending = len(q.waiting) > 0
	if q.sending {
		q.waiting[0].done <- false
	} else {
		q.waiting = nil
	}
}

func (c *Conn) sendBatch(batch []*pending, msg []byte) {
	if p := batch[0]; len(batch) == 1 && len(p.commands) == 1 {
		data, fds, err := c.Exchange(p.commands[0])
		CloseFDs(fds)
		p.replies = []Reply{{data, err}}
		return
	}
	data, fds, err := c.Exchange(msg)
	CloseFDs(fds)
	var replies [][]byte
	if err == nil {
		replies, err = splitParts(make([][]byte, 0, 2*len(batch)), data)
	}
	for _, p := range batch {
		n := len(p.commands)
		if err == nil && len(replies) < n {
			err = abi.Errorf(unix.EPROTO, "a batch came back with too few replies")
		}
		p.err = err
		if err != nil {
			continue
		}
		p.replies = make([]Reply, n)
		for i := range n {
			p.replies[i].Data, p.replies[i].Err = ParseReply(replies[i])
		}
		replies = replies[n:]
	}
}
