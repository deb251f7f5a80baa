// Package perf measures bandwidth and latency between two hosts.
//
// The client connects a control QP through the connection manager, and the two
// ends agree on a plan over it. The client then connects the QPs to be measured,
// drives the run, and tells the server the result. The server answers with what
// its own checks found, so both ends succeed or fail together.
package perf

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/roced/roced/verbs"
)

// Defaults and limits of a run.
const (
	DefaultPort          = 18515
	DefaultDuration      = 3 * time.Second
	DefaultBandwidthSize = 64 << 10
	DefaultLatencySize   = 64
	MaxSize              = 1 << 30
	MaxDuration          = 1000 * time.Hour
	MaxQPs               = 1 << 14
	MaxDepth             = 1<<13 - 1
)

// A kind is one of the tests.
type kind struct {
	name    string
	op      verbs.Op
	latency bool
}

var kinds = []kind{
	{"send_bw", verbs.OpSend, false},
	{"write_bw", verbs.OpWrite, false},
	{"read_bw", verbs.OpRead, false},
	{"send_lat", verbs.OpSend, true},
	{"write_lat", verbs.OpWrite, true},
	{"read_lat", verbs.OpRead, true},
	{"atomic_lat", verbs.OpFetchAdd, true},
}

// Tests returns the names of the tests.
func Tests() []string {
	var names []string
	for _, k := range kinds {
		names = append(names, k.name)
	}
	return names
}

// Options are one end's wishes. For a field that is zero at the client, the
// server's value holds, or else the default.
type Options struct {
	Test     string
	Size     int // bytes in a message
	Duration time.Duration
	QPs      int
	Depth    int  // bandwidth tests: requests in flight on each QP
	Verify   bool // check the contents of every message
	Poll     bool // latency tests: spin, and do not sleep
}

func (o Options) kind() kind {
	if i := slices.IndexFunc(kinds, func(k kind) bool { return k.name == o.Test }); i >= 0 {
		return kinds[i]
	}
	return kind{}
}

// Check says what is wrong with the options, in the words of the command line.
func (o Options) Check() error {
	switch k := o.kind(); {
	case k.name == "":
		return fmt.Errorf("there is no test %q; the tests are %v", o.Test, Tests())
	case o.Size < 0 || o.Size > MaxSize:
		return fmt.Errorf("--size must be from 1 to %d bytes", MaxSize)
	case k.op == verbs.OpFetchAdd && o.Size != 0 && o.Size != 8:
		return fmt.Errorf("--size must be 8 for %s", o.Test)
	case o.Duration < 0 || o.Duration > MaxDuration:
		return fmt.Errorf("--duration must be above 0 and up to %v", MaxDuration)
	case o.QPs < 0 || o.QPs > MaxQPs:
		return fmt.Errorf("--qps must be from 1 to %d", MaxQPs)
	case o.Depth < 0 || o.Depth > MaxDepth:
		return fmt.Errorf("--depth must be from 1 to %d", MaxDepth)
	}
	return nil
}

// agree gives the options of the run, with none left zero.
func agree(client, server Options) (Options, error) {
	if client.Test != server.Test {
		return Options{}, fmt.Errorf("the client runs %q and the server %q; give both the same test", client.Test, server.Test)
	}
	if err := client.Check(); err != nil {
		return Options{}, err
	}
	size := DefaultBandwidthSize
	if k := client.kind(); k.op == verbs.OpFetchAdd {
		size = 8
	} else if k.latency {
		size = DefaultLatencySize
	}
	o := Options{
		Test:     client.Test,
		Size:     cmp.Or(client.Size, server.Size, size),
		Duration: cmp.Or(client.Duration, server.Duration, DefaultDuration),
		QPs:      cmp.Or(client.QPs, server.QPs, 1),
		Verify:   client.Verify || server.Verify,
		Poll:     (client.Poll || server.Poll) && client.kind().latency,
	}
	o.Depth = cmp.Or(client.Depth, server.Depth, o.defaultDepth())
	return o, nil
}

// defaultDepth keeps enough queued that the workers stay busy while we sleep. A
// ring has a power of two of slots and one is spare, hence the odd numbers.
func (o Options) defaultDepth() int {
	total, leastEach := min(max(16<<20/o.Size-1, 3), 4095), 7
	if o.Verify { // every message in flight then has a buffer of its own
		total, leastEach = min(max(2<<20/o.Size-1, 1), 255), 2
	}
	return max(total/o.QPs, min(total, leastEach))
}

// A plan is the options of a run, and the sizes that follow from them.
type plan struct {
	Options
	kind
	chain    int // requests to a doorbell and to a completion
	sends    int // the size of each send queue
	receives int // receives that the server keeps posted on each QP; in a ping-pong the client does too
	slots    int // buffers of each QP for incoming data; 0 when all share one
	inline   bool
}

const (
	maxInline     = 256
	pingPongSends = 63
	pingPongChain = 16
)

func newPlan(o Options) plan {
	p := plan{Options: o, kind: o.kind(), sends: o.Depth, chain: max(o.Depth/4, min(o.Depth/2, 3), 1)}
	switch {
	case p.latency:
		p.sends, p.chain, p.slots = pingPongSends, pingPongChain, 1
		p.inline = p.pingPong() && p.Size <= maxInline
		if p.op == verbs.OpSend || p.op == verbs.OpWrite && !p.Poll {
			p.receives = 3
		}
	case p.Verify && p.op == verbs.OpRead:
		p.slots = p.Depth
	case p.Verify:
		// A WRITE is placed before it takes its receive, so it needs one buffer more.
		p.receives = 2 * p.Depth
		p.slots = p.receives + 1
	case p.op == verbs.OpSend:
		p.receives = 4*p.Depth + 3
	}
	return p
}

// pingPong says whether the server answers each message with one of its own.
func (p plan) pingPong() bool { return p.latency && (p.op == verbs.OpSend || p.op == verbs.OpWrite) }

// stride is the distance between buffers, which keeps them on cache lines of their own.
func (p plan) stride() int { return (p.Size + 63) &^ 63 }

// slot returns the offset of the buffer for a QP's nth incoming message.
func (p plan) slot(qp int, n uint64) int {
	if p.slots == 0 {
		return 0
	}
	return (qp*p.slots + int(n%uint64(p.slots))) * p.stride()
}

// patternShifts is a prime. With Verify, each message is a different window on
// one block of random bytes, so sending costs no more than without.
const patternShifts = 65521

// shift returns where in the pattern a QP's nth message starts.
func (p plan) shift(qp int, n uint64) int {
	if !p.Verify {
		return 0
	}
	return int((n*8191 + uint64(qp)*131) % patternShifts)
}
