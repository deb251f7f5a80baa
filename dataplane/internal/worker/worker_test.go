package worker

import (
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/engine"
	"github.com/roced/roced/dataplane/internal/idle"
	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/internal/abi"
)

// quietSender is a link on which nothing is sent.
type quietSender struct{ port.Sender }

func (quietSender) Room() (data, all int) { return 1, 1 }
func (quietSender) Flush() bool           { return true }

type noErrands struct{}

func (noErrands) Pending() bool { return false }
func (noErrands) RunSome()      {}
func (noErrands) Delegate()     {}

func newWorker(t *testing.T) *Worker {
	t.Helper()
	w, err := New(Config{
		Engine:  engine.Config{Link: new(engine.Link), Sender: quietSender{}, Quantum: 1, Window: 1},
		Idle:    idle.Config{CPU: -1, Embedded: true},
		Errands: noErrands{},
	})
	if err != nil {
		t.Fatal(err)
	}
	return w
}

// A step looks for clients' eventfds in the set on which the goroutine sleeps.
func TestDriveLeavesTheGoroutineItsWakeUp(t *testing.T) {
	for round := range 200 {
		w := newWorker(t)
		w.Do(engine.Request{Run: func(c engine.Control) { c.AddClient(w.engine.NewClient(new(abi.Bell), nil)) }})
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

// A thread that has given the worker its core gets it back, also from a worker that then falls asleep.
func TestAWorkerEndsItsTurns(t *testing.T) {
	const coreWord, turnWord, awaited, futexWait = 2, 3, 3, 0
	area := make([]byte, abi.DoorbellBytes)
	words := (*[4]atomic.Uint32)(unsafe.Pointer(&area[0]))
	w := newWorker(t)
	client, err := w.AddClient(abi.OpenDoorbells(area).Bell(0), nil)
	if err != nil {
		t.Fatal(err)
	}
	w.Start()
	defer w.Close()
	defer w.Stop()
	defer client.Remove()
	for round := range 50 {
		words[turnWord].Store(awaited)
		rang := make(chan struct{})
		time.AfterFunc(time.Duration(round)*50*time.Microsecond, func() { _, _ = unix.Write(client.WakeFD, one); close(rang) })
		for words[turnWord].Load() != 0 {
			limit := unix.Timespec{Sec: 10}
			_, _, errno := unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&words[turnWord])), futexWait, awaited, uintptr(unsafe.Pointer(&limit)), 0, 0)
			if errno == unix.ETIMEDOUT {
				t.Fatalf("round %d: nobody has woken the thread", round)
			}
		}
		<-rang
		if words[coreWord].Load() == 0 {
			t.Fatal("the worker has not told its core")
		}
	}
}
