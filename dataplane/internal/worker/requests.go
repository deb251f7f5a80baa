package worker

import (
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/engine"
	"github.com/roced/roced/dataplane/internal/ids"
	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/internal/abi"
)

// Submit has a request run, and does not wait for that.
func (w *Worker) Submit(r engine.Request) { w.engine.Submit(&r).Serve() }

// Do runs a request that cannot have to wait for a copy.
func (w *Worker) Do(r engine.Request) { w.DoWithin(0, r) }

// DoWithin runs a request. If a copy holds that up for longer than patience, it
// reports false, and the request never runs. A patience of 0 has no end.
func (w *Worker) DoWithin(patience time.Duration, r engine.Request) bool {
	var decided atomic.Bool
	run, done := r.Run, make(chan struct{})
	r.Run = func(c engine.Control) {
		if !decided.Swap(true) {
			run(c)
			close(done)
		}
	}
	w.Submit(r)
	if patience > 0 && !decided.Load() {
		select {
		case <-done:
		case <-time.After(patience):
			if !decided.Swap(true) {
				return false
			}
		}
	}
	<-done
	return true
}

// Reroute makes the worker send through another sender from now on, and also receive from more queues.
func (w *Worker) Reroute(sender port.Sender, queues ...port.Queue) {
	w.Do(engine.Request{Run: func(c engine.Control) {
		var receivers []port.Receiver
		for _, q := range queues {
			receivers = append(receivers, q)
		}
		c.Reroute(sender, receivers...)
	}})
	w.pool.addQueues(queues)
	w.wake()
}

// Client is a client's place on a worker.
type Client struct {
	*engine.Client
	Worker *Worker
	WakeFD int // the eventfd that the client writes
}

// AddClient starts to serve a client's bell.
func (w *Worker) AddClient(bell *abi.Bell, waiters *abi.Waiters, ahs *ids.Table[*engine.AH]) (Client, error) {
	fd, err := newEventFD()
	if err != nil {
		return Client{}, fmt.Errorf("make a client's eventfd: %w", err)
	}
	if err := w.pool.waiter.add(fd); err != nil {
		_ = unix.Close(fd)
		return Client{}, err
	}
	client := Client{w.engine.NewClient(bell, waiters, ahs), w, fd}
	w.Do(engine.Request{Run: func(c engine.Control) { c.AddClient(client.Client) }})
	w.pool.mu.Lock()
	defer w.pool.mu.Unlock()
	w.pool.clients[int32(fd)] = client
	return client, nil
}

// Remove destroys the client's QPs on its worker. A copy may still be under way.
func (c Client) Remove() {
	w, p := c.Worker, c.Worker.pool
	w.Do(engine.Request{Run: func(control engine.Control) {
		control.RemoveClient(c.Client)
		if !w.stopping {
			p.waiter.remove(c.WakeFD)
		}
	}})
	p.mu.Lock()
	delete(p.clients, int32(c.WakeFD))
	p.mu.Unlock()
	_ = unix.Close(c.WakeFD)
}
