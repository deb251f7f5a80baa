package demo

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/roced/roced/cmd/rocectl/internal/lab"
	"github.com/roced/roced/verbs"
)

const (
	messageSize = 64 << 10
	batch       = 16 // messages that are posted together
	batchBytes  = batch * messageSize
	// Each round takes its data from a different offset, up to this one, so
	// that what an earlier round left cannot pass for it.
	shifts = 4096

	atomicSize = 8
)

// Result is how an operation did. The time includes checking the contents.
type Result struct {
	Operation string  `json:"operation"`
	Size      int     `json:"size"`
	Messages  int     `json:"messages"`
	Seconds   float64 `json:"seconds"`
	Gbps      float64 `json:"gbps"`
	Done      bool    `json:"-"`
}

// end is one side of the connection.
type end struct {
	node         *verbs.Node
	qp           *verbs.QP
	source, sink *verbs.Region
}

func (e *end) open(h lab.Host) (err error) {
	e.node, err = verbs.OpenNode(h.RunDir)
	if err != nil {
		return err
	}
	device, err := e.node.Open("")
	if err != nil {
		return err
	}
	pd, err := device.AllocPD()
	if err != nil {
		return err
	}
	e.source, err = pd.Alloc(batchBytes+shifts, verbs.AccessRemoteRead)
	if err != nil {
		return err
	}
	rand.Read(e.source.Bytes())
	e.sink, err = pd.Alloc(batchBytes, verbs.AccessLocalWrite|verbs.AccessRemoteWrite|verbs.AccessRemoteAtomic)
	if err != nil {
		return err
	}
	e.qp, err = pd.CreateQP(verbs.QPConfig{})
	return err
}

func (e *end) connect(peer *end) error {
	endpoint, err := peer.qp.Endpoint()
	if err != nil {
		return err
	}
	return e.qp.Connect(endpoint)
}

// pair is a connection from a to b. This process is a client of both nodes, so
// it sees the memory at both ends; the data goes over the switch.
type pair struct {
	a, b end
}

func (p *pair) open(a, b lab.Host) error {
	if err := errors.Join(p.a.open(a), p.b.open(b)); err != nil {
		return err
	}
	return errors.Join(p.a.connect(&p.b), p.b.connect(&p.a))
}

func (p *pair) close() {
	for _, node := range []*verbs.Node{p.a.node, p.b.node} {
		if node != nil {
			node.Close()
		}
	}
}

// An operation's round moves some messages, and checks them.
type operation struct {
	name           string
	size, messages int
	round          func(ctx context.Context, n int) error
}

func (p *pair) operations() []operation {
	return []operation{
		{"SEND", messageSize, batch, p.send},
		{"WRITE", messageSize, batch, p.write},
		{"READ", messageSize, batch, p.read},
		{"FETCH_ADD", atomicSize, 1, p.fetchAdd},
	}
}

func (op operation) measure(ctx context.Context, o Options) (Result, error) {
	ctx, cancel := context.WithTimeout(ctx, o.Duration+time.Minute)
	defer cancel()
	r := Result{Operation: op.name, Size: op.size}
	start, shown := time.Now(), time.Duration(0)
	for n := 0; !r.Done; n++ {
		if err := errors.Join(op.round(ctx, n), ctx.Err()); err != nil {
			return r, err
		}
		elapsed := time.Since(start)
		r.Messages += op.messages
		r.Seconds, r.Done = elapsed.Seconds(), elapsed >= o.Duration
		r.Gbps = float64(r.Messages*r.Size) * 8 / r.Seconds / 1e9
		if r.Done || elapsed-shown > 100*time.Millisecond {
			o.Progress(r)
			shown = elapsed
		}
	}
	return r, nil
}

func (p *pair) send(ctx context.Context, n int) error {
	var receives [batch]verbs.RecvWR
	for i := range receives {
		receives[i].Local = p.b.sink.SGE(i*messageSize, messageSize)
	}
	if err := p.b.qp.PostRecv(receives[:]...); err != nil {
		return err
	}
	shift := n % shifts
	if err := p.post(ctx, verbs.OpSend, p.a.source, shift, verbs.Remote{}); err != nil {
		return err
	}
	for range receives {
		if _, err := p.b.qp.RecvCQ().Next(ctx); err != nil {
			return err
		}
	}
	return arrived(&p.a, &p.b, shift)
}

func (p *pair) write(ctx context.Context, n int) error {
	if n == 0 {
		clear(p.b.sink.Bytes())
	}
	shift := n % shifts
	if err := p.post(ctx, verbs.OpWrite, p.a.source, shift, p.b.sink.Remote(0)); err != nil {
		return err
	}
	return arrived(&p.a, &p.b, shift)
}

func (p *pair) read(ctx context.Context, n int) error {
	shift := n % shifts
	if err := p.post(ctx, verbs.OpRead, p.a.sink, 0, p.b.source.Remote(shift)); err != nil {
		return err
	}
	return arrived(&p.b, &p.a, shift)
}

// post posts a batch from a with one doorbell, and waits for its end.
func (p *pair) post(ctx context.Context, op verbs.Op, local *verbs.Region, offset int, remote verbs.Remote) error {
	var chain [batch]verbs.SendWR
	for i := range chain {
		at := i * messageSize
		chain[i] = verbs.SendWR{Op: op, Flags: verbs.Unsignaled, Local: local.SGE(offset+at, messageSize), Remote: remote.Add(at)}
	}
	chain[batch-1].Flags = 0
	return p.complete(ctx, chain[:]...)
}

func (p *pair) complete(ctx context.Context, chain ...verbs.SendWR) error {
	if err := p.a.qp.PostSend(chain...); err != nil {
		return err
	}
	_, err := p.a.qp.SendCQ().Next(ctx)
	return err
}

func arrived(from, to *end, shift int) error {
	if !bytes.Equal(from.source.Bytes()[shift:][:batchBytes], to.sink.Bytes()) {
		return errors.New("the data that arrived is not what was sent")
	}
	return nil
}

func (p *pair) fetchAdd(ctx context.Context, n int) error {
	if n == 0 {
		clear(p.b.sink.Bytes()[:atomicSize])
	}
	err := p.complete(ctx, verbs.SendWR{Op: verbs.OpFetchAdd, Local: p.a.sink.SGE(0, atomicSize), Remote: p.b.sink.Remote(0), Value: 1})
	if err != nil {
		return err
	}
	before, after := binary.NativeEndian.Uint64(p.a.sink.Bytes()), binary.NativeEndian.Uint64(p.b.sink.Bytes())
	if before != uint64(n) || after != before+1 {
		return fmt.Errorf("adding 1 to %d fetched %d and left %d", n, before, after)
	}
	return nil
}
