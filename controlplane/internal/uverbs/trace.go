package uverbs

import (
	"fmt"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/trace"
)

// startTrace joins a recorder, if one wants the client.
func (c *context) startTrace() {
	c.track = c.server.config.Traces.Join(c.Hello.Trace, c.Peer.PID, c.Peer.Comm)
	if c.track != nil {
		c.client.Trace(c.track)
	}
}

// traceVerb returns what ends the verb's event. That is held back until the next verb, by when the client has said
// how long the call took for it: the daemon sees neither the library's share nor the way there and back.
func (c *context) traceVerb(v verb, req abi.Request) (end func()) {
	c.traceLastVerb()
	e := trace.Event{Name: string(v.name), Begin: trace.Now()}
	switch req.Command {
	case abi.CmdRegMR, abi.CmdRegSharedMR:
		var cmd abi.RegMRCmd
		_ = abi.Unmarshal(req.Body, &cmd) // the command itself is refused for that
		e.Amount = cmd.Length
	case abi.CmdModifyQP, abi.CmdExModifyQP:
		var cmd abi.ModifyQPCmd
		_ = abi.Unmarshal(req.Body, &cmd) // likewise
		if qp, mask := c.qps.objects[cmd.QPHandle], rdma.AttrMask(cmd.AttrMask); qp != nil && mask&rdma.AttrState != 0 {
			e.QP, e.Detail = uint32(qp.Number()), "to "+cmd.Attr().State.String()
			if mask&rdma.AttrDestQP != 0 {
				e.Detail += fmt.Sprintf(", connected to QP %d at %v", cmd.DestQPNum, cmd.Dest.Address().Dst)
			}
		}
	}
	return func() {
		c.traceLastVerb() // another thread's may have run meanwhile
		e.End = trace.Now()
		c.lastVerb = e
	}
}

func (c *context) traceLastVerb() {
	e := c.lastVerb
	if e.Name == "" {
		return
	}
	if begin, end := c.client.LastCall(); c.endOfVerbs <= begin && begin <= e.Begin && e.End <= end && end <= trace.Now() {
		e.Begin, e.End = begin, end
	}
	c.track.Note(e)
	c.lastVerb, c.endOfVerbs = trace.Event{}, e.End
}
