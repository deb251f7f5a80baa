package worker

import "time"

// An embedded node's program runs the steps itself, in its posts and polls. The
// pool's first thread stands by meanwhile, and takes over when the calls stop.

// Drive runs a step of this worker, and then of the pool's others that have something to do. It passes over any that somebody else has.
func (w *Worker) Drive() {
	p := w.pool
	if !p.driven.Load() {
		p.driven.Store(true)
	}
	w.stepInProgram(true)
	for _, other := range p.members() {
		if other != w && other.place.Load() == onFirst {
			other.stepInProgram(false)
		}
	}
	w.wake() // so that the thread stands by, and does what is left if no call follows
}

func (w *Worker) stepInProgram(own bool) {
	if !w.mu.TryLock() {
		return
	}
	if t := Now(); !w.stopping {
		if own {
			w.engine.WatchAll(t) // nobody looks at the eventfds meanwhile
		}
		w.engine.StepInProgram(t, backgroundCopier{w})
	}
	w.unlock()
}

// Release says that the caller of Drive is about to block, so that the thread takes over now.
func (w *Worker) Release() {
	w.pool.driven.Store(false)
	select {
	case w.pool.released <- struct{}{}:
	default:
	}
}

// standByTime is how soon the thread notices that the calls of Drive have stopped.
const standByTime = time.Millisecond

func (p *Pool) standBy() {
	p.driven.Store(false)
	select {
	case <-time.After(standByTime):
	case <-p.released:
	}
}
