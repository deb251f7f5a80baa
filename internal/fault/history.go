package fault

import (
	"slices"
	"time"
)

// Effect is what a fault can be blamed for.
type Effect string

// The effects.
const (
	Cuts     Effect = "cuts"      // no packet passes
	Hinders  Effect = "hinders"   // some are lost or late
	Fails    Effect = "fails"     // a verb, a request or an object fails
	Starves  Effect = "starves"   // a message finds no receive
	Declines Effect = "declines"  // a request for a connection fails
	Harmless Effect = "no-effect" // on whether anything succeeds
)

// Episode is a fault that is or was in force. It is remembered after it has been cleared.
type Episode struct {
	Fault  string    `json:"fault"`
	Effect Effect    `json:"effect"`
	Hits   uint64    `json:"hits"`
	Began  time.Time `json:"began"`
	Ended  time.Time `json:"ended,omitzero"`
}

type episode struct {
	*fault
	began, ended time.Time
}

const maxEpisodes = 4 * maxFaults

func (f *fault) effect() Effect {
	switch f.kind {
	case Errno, Status, Event:
		return Fails
	case RNR:
		return Starves
	case CMReject, CMTimeout:
		return Declines
	case Duplicate:
		return Harmless
	case Delay, Jitter, Reorder, Rate:
		return Hinders
	case Loss, Corrupt:
		if f.chance < 1 || f.last != 0 {
			return Hinders
		}
	}
	return Cuts
}

// remember follows each change of the faults, with mu held.
func (s *Set) remember() {
	now := time.Now()
	for _, f := range s.faults {
		if f.state != Waiting && !slices.ContainsFunc(s.history, func(e episode) bool { return e.fault == f }) {
			s.history = append(s.history, episode{fault: f, began: now})
		}
	}
	for i, e := range s.history {
		if e.ended.IsZero() && (e.state == Ended || !slices.Contains(s.faults, e.fault)) {
			s.history[i].ended = now
		}
	}
	for len(s.history) > maxEpisodes {
		oldest := slices.IndexFunc(s.history, func(e episode) bool { return !slices.Contains(s.faults, e.fault) })
		s.history = slices.Delete(s.history, oldest, oldest+1)
	}
}

// History returns the latest faults that have come into force and cover a subject, oldest first. A nil subject stands for any.
func (s *Set) History(who *Subject) []Episode {
	episodes := []Episode{}
	if s == nil {
		return episodes
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range s.history {
		if who == nil || e.covers(who) {
			episodes = append(episodes, Episode{e.text, e.effect(), e.hits.Load(), e.began, e.ended})
		}
	}
	return episodes
}
