package perf

import (
	"math/rand/v2"
	"slices"
	"time"
)

// Result is what a run measured.
type Result struct {
	Test     string  `json:"test"`
	Size     int     `json:"size"`
	QPs      int     `json:"qps"`
	Seconds  float64 `json:"seconds"`
	Messages uint64  `json:"messages"` // those of the client
	Gbps     float64 `json:"gbps"`     // their payload
	Mpps     float64 `json:"mpps"`
	// A ping-pong gives half the round trip, and a READ or an atomic the whole. A
	// bandwidth test gives the time from post to completion, with the queues full.
	P50      float64 `json:"p50_us"`
	P99      float64 `json:"p99_us"`
	Verified bool    `json:"verified"`
}

const maxSamples = 1 << 18

// A meter counts messages, and keeps an even sample of their times.
type meter struct {
	start    time.Time
	messages uint64
	seen     uint64
	samples  []time.Duration
}

func newMeter() *meter {
	m := &meter{samples: make([]time.Duration, maxSamples)}
	clear(m.samples) // takes the page faults now
	m.samples, m.start = m.samples[:0], time.Now()
	return m
}

func (m *meter) now() time.Duration { return time.Since(m.start) }

func (m *meter) sample(d time.Duration) {
	m.seen++
	if len(m.samples) < maxSamples {
		m.samples = append(m.samples, d)
	} else if i := rand.Uint64N(m.seen); i < maxSamples {
		m.samples[i] = d
	}
}

// result ends the run, which has had at least one sample.
func (m *meter) result(p plan) Result {
	seconds := m.now().Seconds()
	slices.Sort(m.samples)
	percentile := func(n int) float64 { return float64(m.samples[len(m.samples)*n/100]) / float64(time.Microsecond) }
	rate := float64(m.messages) / seconds
	return Result{
		Test: p.Test, Size: p.Size, QPs: p.QPs, Seconds: seconds, Messages: m.messages,
		Gbps: rate * float64(p.Size) * 8 / 1e9, Mpps: rate / 1e6, P50: percentile(50), P99: percentile(99), Verified: p.Verify,
	}
}
