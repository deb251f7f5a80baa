package dataplane

import (
	"testing"
	"time"

	"github.com/roced/roced/internal/abi"
)

func TestOnlyStreamsOfSinglePostsAreModerated(t *testing.T) {
	const depth, limit = 255, 50 * time.Microsecond
	m := &member{worker: &worker{spin: spinPolicy{limit: limit}}}
	q := &QP{sq: abi.NewRing(make([]byte, abi.RingBytes(depth, abi.SendWQEBytes)), depth, abi.SendWQEBytes)}
	now := time.Second
	for _, step := range []struct {
		what   string
		after  time.Duration
		posted uint32
		want   bool
	}{
		{"one at a time", limit, 1, false},
		{"one at a time", limit, 1, false},
		{"a chain", limit, deepQueue, false},
		{"another chain", limit, deepQueue, false},
		{"one in a stream", limit, 1, true},
		{"the batch that gathered", limit, 100, true},
		{"one after a pause", streamSpins * limit, 1, false},
	} {
		now += step.after
		q.sq.SetProducer(q.sq.Producer() + step.posted)
		if m.noteRing(q, now); m.moderated(now) != step.want {
			t.Errorf("%s: moderated is %v", step.what, !step.want)
		}
		q.sq.SetConsumer(q.sq.Producer())
	}
}
