package worker

import "time"

// An embedded node's program runs the steps itself, in its posts and polls. The
// worker's goroutine stands by meanwhile, and takes over when the calls stop.

// Drive runs one step, unless somebody else has the engine.
func (w *Worker) Drive() {
	if !w.driven.Load() {
		w.driven.Store(true)
	}
	if !w.mu.TryLock() {
		return
	}
	if !w.stopping {
		w.engine.StepInProgram(w.beginStep(), backgroundCopier{w})
	}
	w.unlock()
	w.wake() // so that the goroutine stands by, and does what is left if no call follows
}

// Release says that the caller of Drive is about to block, so that the goroutine takes over now.
func (w *Worker) Release() {
	w.driven.Store(false)
	select {
	case w.released <- struct{}{}:
	default:
	}
}

// standByCheck is how soon the goroutine notices that the calls of Drive have stopped.
const standByCheck = time.Millisecond

func (w *Worker) standBy() {
	tick := time.NewTicker(standByCheck)
	defer tick.Stop()
	for w.driven.Swap(false) {
		select {
		case <-tick.C:
		case <-w.released:
			return
		}
	}
}
