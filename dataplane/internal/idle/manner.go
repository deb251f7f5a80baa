package idle

import "time"

// A manner is how a worker shares its core.
type manner uint8

const (
	// cooperate: at ordinary priority, the worker yields after each step. A program on its
	// core then runs at once, and hands the core back when it finds its CQ empty.
	cooperate manner = iota
	// stream: the worker has more to do than it can. It keeps the core until it has not,
	// so that a program finds many completions when it runs, and not one.
	stream
	// preempt: some other process takes a whole time slice at each yield. The worker sleeps
	// instead, and its priority gets it the core back.
	preempt
)

const (
	// spinTime is how long a worker that has nothing to do yields before it sleeps.
	spinTime = time.Millisecond
	// One that preempts does not sleep within bulkSpin of a step of bulkQuanta, because more is on its way.
	// Frames that come one by one count too, if there are twice as many within bulkTime.
	// A completion ends that wait, since the program now needs a core.
	bulkQuanta, bulkTime, bulkSpin = 0.25, 100 * time.Microsecond, 50 * time.Microsecond
	// A worker streams while its steps are saturated for 1/streamShare of the time.
	streamShare = 4
	// A thread that has given a worker its core waits for longestTurn at most.
	longestTurn = 500 * time.Microsecond
	// A yield that keeps work waiting for longer than longYield is a loss. Losses are forgiven
	// at 1/forgiveness of the time that passes, and the worker preempts when they reach lossLimit.
	longYield, forgiveness, lossLimit = time.Millisecond, 4, 8 * time.Millisecond
	// A program that gives command after command never yields either, so a worker preempts while there are setUpRequests in setUpTime.
	setUpRequests, setUpTime = 6, time.Millisecond
	// It does so for minPreempt, and eight times as long whenever another loss follows within trialTime.
	minPreempt, maxPreempt, trialTime = 20 * time.Millisecond, 2 * time.Second, 10 * time.Millisecond
)

// Report is what a step has come to.
type Report struct {
	Busy      bool    // there was work
	Quanta    float64 // its packets; from 1 on the step is saturated
	LinkFull  bool    // packets wait for room
	Clients   int
	Requests  uint64 // of the control plane, so far
	News      bool   // a program may have something new to look at
	Completed bool   // a completion
	Given     bool   // a thread that has nothing to do has given the worker its core
	Crowded   bool   // a thread's own yields lose the core
}

// An action is what a worker does before its next step.
type action uint8

const (
	carryOn action = iota
	yield
	sleep
)

// chooser picks a worker's manner and actions. It reads no clock, and makes no system call.
type chooser struct {
	manner         manner
	busyAt, bulkAt Time
	quanta         float64 // since countedAt
	countedAt      Time
	turnEnded      Time
	vigil          vigil

	saturated, reviewedAt Time // how long the steps since the last review were saturated

	lost, lostAt           Time
	preemptFor, preemptEnd Time
	requests               uint64 // at requestsAt
	requestsAt, setUpEnd   Time
}

// afterStep is given the start and end of a step, and how long the yield before it took.
func (c *chooser) afterStep(r Report, start, now, yielded Time) action {
	if r.Quanta >= 1 {
		c.saturated += now - start
	}
	if start-c.countedAt > bulkTime {
		c.quanta, c.countedAt = 0, start
	}
	c.quanta += r.Quanta
	if r.Quanta >= bulkQuanta || c.quanta >= 2*bulkQuanta {
		c.bulkAt, c.quanta, c.countedAt = now, 0, now
	}
	if r.Completed {
		c.bulkAt = 0
	}
	c.noteRequests(r.Requests, now)
	if r.Busy {
		c.busyAt = now
		c.noteYield(yielded, now)
	}
	if r.Crowded && c.manner != preempt {
		c.noteYield(lossLimit, now) // the thread's losses count as the worker's own
	}
	if c.manner == preempt && now > max(c.preemptEnd, c.setUpEnd) {
		c.manner = cooperate
	}
	switch {
	case c.vigil.goesOn(r, c.manner == cooperate, now):
		return carryOn
	case r.Busy && c.manner != cooperate, c.manner == preempt && now-c.bulkAt < bulkSpin && !r.LinkFull:
		return carryOn
	case !r.Busy && (c.manner == preempt || r.LinkFull || now-c.busyAt > spinTime):
		return sleep
	}
	return yield
}

// endsTurn reports whether threads that wait for the worker to give way are to go on. A sleep sees to that itself.
func (c *chooser) endsTurn(next action, now Time) bool {
	if next == carryOn && now-c.turnEnded < longestTurn {
		return false
	}
	c.turnEnded = now
	return next != sleep
}

func (c *chooser) noteRequests(total uint64, now Time) {
	periods := (now - c.requestsAt) / setUpTime
	if periods == 0 {
		return
	}
	if total-c.requests >= setUpRequests*uint64(periods) {
		c.manner, c.setUpEnd = preempt, now+2*setUpTime
	}
	c.requests, c.requestsAt = total, now
}

func (c *chooser) noteYield(took, now Time) {
	if took <= longYield {
		return
	}
	c.lost, c.lostAt = max(c.lost-(now-c.lostAt)/forgiveness, 0)+took, now
	if now-c.preemptEnd > trialTime {
		if c.lost < lossLimit {
			return
		}
		c.preemptFor = 0
	}
	c.preemptFor = min(max(8*c.preemptFor, minPreempt), maxPreempt)
	c.manner, c.preemptEnd, c.lost = preempt, now+c.preemptFor, 0
}

// review is called every few milliseconds of work.
func (c *chooser) review(now Time) {
	switch {
	case c.manner == preempt:
	case c.saturated > (now-c.reviewedAt)/streamShare:
		c.manner = stream
	default:
		c.manner = cooperate
	}
	c.saturated, c.reviewedAt = 0, now
}

// At sharedNice a program on the worker's core gets a quarter of it. At urgentNice it can wait 100 ms for each time slice.
const urgentNice, sharedNice, ordinaryNice = -20, -5, 0

// nice returns the worker's priority. One client's stream must not keep another's program from running.
func (c *chooser) nice(r Report) int32 {
	switch {
	case c.manner == cooperate:
		return ordinaryNice
	case c.manner == stream && r.Clients > 1:
		return sharedNice
	}
	return urgentNice
}
