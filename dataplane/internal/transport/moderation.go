package transport

import (
	"cmp"
	"slices"
)

// moderation delays a CQ's event, and not its completions.
type moderation struct {
	count  int
	period Time

	held      int // completions whose event is still to come
	solicited bool
	number    uint64 // of that event
}

// heldEvent is due when its period ends, unless its count was reached first.
type heldEvent struct {
	cq     *CQ
	number uint64
	due    Time
}

// Moderate delays each event until count completions have come, or until the period has passed since the first. With a 0 it does not.
func (cq *CQ) Moderate(count int, period Time) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.moderation.count, cq.moderation.period = count, period
}

// holdsEvent counts new completions, and reports whether their event has to wait. It needs the lock.
func (cq *CQ) holdsEvent(t *Turn, completions int, solicited bool) bool {
	m := &cq.moderation
	if m.period == 0 || !cq.arm.Wants(solicited) {
		return false
	}
	first := m.held == 0
	m.held, m.solicited = m.held+completions, solicited
	if m.held >= m.count {
		m.end()
		return false
	}
	if held := &t.notifications.held; first {
		due := t.Now + m.period
		i, _ := slices.BinarySearchFunc(*held, due, func(e heldEvent, due Time) int { return cmp.Compare(e.due, due) })
		*held = slices.Insert(*held, i, heldEvent{cq, m.number, due})
	}
	return true
}

func (m *moderation) end() {
	m.held = 0
	m.number++
}

// raiseHeld raises the events whose period has ended.
func (t *Turn) raiseHeld(now Time) {
	for held := &t.notifications.held; len(*held) > 0 && (*held)[0].due <= now; *held = (*held)[1:] {
		cq, loud := (*held)[0].cq, false
		cq.mu.Lock()
		if m := &cq.moderation; m.number == (*held)[0].number {
			m.end()
			loud = cq.fire(t, m.solicited)
		}
		cq.mu.Unlock()
		if loud {
			cq.onCompletion()
		}
	}
}
