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

// History returns the latest faults that have come into force and cover a subject, oldest first. A nil subject stands for any.
func (s *Set) History(who *Subject) []Episode {
	episodes := []Episode{}
	if s == nil {
		return episodes
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, f := range slices.Concat(s.cleared, s.faults) {
		if f.state != Waiting && (who == nil || f.covers(who)) {
			episodes = append(episodes, Episode{f.text, f.effect(), f.hits.Load(), f.began, f.ended})
		}
	}
	slices.SortStableFunc(episodes, func(a, b Episode) int { return a.Began.Compare(b.Began) })
	return episodes
}
