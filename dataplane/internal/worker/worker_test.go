package worker

import (
	"testing"
	"time"

	"github.com/roced/roced/dataplane/internal/engine"
	"github.com/roced/roced/dataplane/internal/idle"
	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/internal/abi"
)

// quietSender is a link on which nothing is sent.
type quietSender struct{ port.Sender }

func (quietSender) Room() (data, all int) { return 1, 1 }
func (quietSender) Flush() bool           { return true }

func newWorker(t *testing.T, pool *Pool) *Worker {
	t.Helper()
	w, err := New(Config{
		Engine: engine.Config{Link: new(engine.Link), Sender: quietSender{}, Quantum: 1, Window: 1},
		Pool:   pool,
		Idle:   idle.Config{CPU: -1},
	})
	if err != nil {
		t.Fatal(err)
	}
	return w
}

// A thread that sleeps, stands by or is between the two must notice that its worker stops.
func TestADrivenWorkerStops(t *testing.T) {
	for round := range 200 {
		w := newWorker(t, nil)
		w.Do(engine.Request{Run: func(c engine.Control) { c.AddClient(w.engine.NewClient(new(abi.Bell), new(abi.Waiters), nil)) }})
		w.Start()
		time.Sleep(2 * time.Millisecond)
		w.wake()
		w.Drive()
		stopped := make(chan struct{})
		go func() { w.Stop(); close(stopped) }()
		select {
		case <-stopped:
			w.Close()
		case <-time.After(10 * time.Second):
			t.Fatalf("round %d: the goroutine sleeps on", round)
		}
	}
}
