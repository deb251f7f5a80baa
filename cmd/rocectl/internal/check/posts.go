package check

import (
	"cmp"
	"fmt"
	"math"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
)

// What the library notices of work requests.

var operationNames = map[rdma.WROpcode]string{
	rdma.WRWrite: "WRITE", rdma.WRWriteImm: "WRITE", rdma.WRSend: "SEND", rdma.WRSendImm: "SEND", rdma.WRSendInv: "SEND", rdma.WRRead: "READ",
	rdma.WRCompareSwap: "compare-swap", rdma.WRFetchAdd: "fetch-add", rdma.WRLocalInv: "invalidation", rdma.WRBindMW: "bind",
	rdma.WRFlush: "FLUSH", rdma.WRAtomicWrite: "ATOMIC_WRITE",
}

func (c *Checker) postRefused(d *device, at *site, r refusedPost) {
	errno := syscall.Errno(r.Errno)
	name, id := "ibv_post_send", objectID{nounQP, r.Handle}
	switch {
	case r.Verb == abi.VerbPostRecv:
		name = "ibv_post_recv"
	case r.Verb == abi.VerbPostSRQRecv:
		name, id.noun = "ibv_post_srq_recv", nounSRQ
	case r.Built:
		name = "ibv_wr_complete"
	}
	f := warning(failed, "%s failed with %s: ", name, unix.ErrnoName(errno)).at(at, "posted")
	switch o := d.objects[id]; {
	case r.Injected:
		f.Kind, f.Message = cause.Injected, f.Message+"an injected fault fails this call"
		c.nameFault(f, d.user, d.name, cmp.Or(o, new(object)).qp)
	case o == nil:
		f.Kind, f.Severity, f.Message = cause.UnknownHandle, severityError, f.Message+"the "+id.noun+" was destroyed"
	case errno == unix.ENOMEM:
		f.Kind, f.Message = queueFull, f.Message+fmt.Sprintf("the queue of %v is full, with %d requests", o, r.depth(o))
		f.at(o.made, "its size was chosen")
	case errno == unix.EINVAL:
		f.Kind, f.Severity, f.Message = postRefused, severityError, f.Message+r.reason(o)
		f.at(o.made, "the "+o.noun+" was made")
	default:
		f.Message += errno.Error()
	}
	c.report.add(d.user, f)
}

func (r refusedPost) depth(o *object) int {
	switch r.Verb {
	case abi.VerbPostSRQRecv:
		return int(o.depth)
	case abi.VerbPostRecv:
		return o.qp.caps.MaxRecvWR
	}
	return o.qp.caps.MaxSendWR
}

func (r refusedPost) reason(o *object) string {
	tooMany := func(name string, most int) string {
		return fmt.Sprintf("wr_id %d has %d SGEs, and the %s of %v is %d", r.ID, r.SGEs, name, o, most)
	}
	q, op := o.qp, r.Opcode
	switch {
	case o.noun == nounQP && (q == nil || q.kind == rdma.QPTypeXRCRecv), r.Verb == abi.VerbPostRecv && q.kind == rdma.QPTypeXRCSend:
		return "an XRC send QP takes only sends, and an XRC receive QP nothing; receives go to an SRQ"
	case q == nil:
		return tooMany("max_sge", int(o.maxSGE))
	case r.Verb == abi.VerbPostRecv && q.attr.State == rdma.QPReset:
		return fmt.Sprintf("%v is in RESET, and takes receives from INIT on", q)
	case r.Verb == abi.VerbPostRecv && q.uses[len(q.uses)-1].noun == nounSRQ:
		return fmt.Sprintf("%v takes its receives from an SRQ", q)
	case r.Verb == abi.VerbPostRecv:
		return tooMany("max_recv_sge", q.caps.MaxRecvSGE)
	case q.attr.State < rdma.QPRTS:
		return fmt.Sprintf("%v is in %v, and sends only in RTS", q, q.attr.State)
	case r.Built:
		return fmt.Sprintf("a request lacks an argument, or is past the %d SGEs or the %d inline bytes of %v", q.caps.MaxSendSGE, q.caps.MaxInline, q)
	case r.SGEs < 0 || int(r.SGEs) > q.caps.MaxSendSGE:
		return tooMany("max_send_sge", q.caps.MaxSendSGE)
	case r.InlineBytes > uint64(q.caps.MaxInline):
		return fmt.Sprintf("wr_id %d has %d inline bytes, and the max_inline_data of %v is %d", r.ID, r.InlineBytes, q, q.caps.MaxInline)
	case op == rdma.WRCompareSwap || op == rdma.WRFetchAdd:
		return fmt.Sprintf("wr_id %d is an atomic, which needs an SGE of 8 bytes", r.ID)
	case q.kind == rdma.QPTypeUD && operationNames[op] == "SEND":
		return fmt.Sprintf("wr_id %d has no address handle", r.ID)
	}
	return fmt.Sprintf("wr_id %d, with opcode %d, cannot be posted in this form on a %v QP", r.ID, r.Opcode, q.kind)
}

// completionFailed makes sure that a completion is explained before the program sees it.
func (c *Checker) completionFailed(q *qp, at *site, id uint64, status uint32) {
	c.settle(q.device)
	if q.failure == nil {
		c.report.add(q.device.user, fault(failed, "wr_id %d on %v failed with %s", id, q, statusName(status)).at(at, "posted"))
	}
}

func statusName(status uint32) string {
	return fmt.Sprintf("status %d (%v)", status, rdma.WCStatus(status))
}

func (c *Checker) overrun(q *qp, at *site, o sendOverflow) {
	f := fault(sendOverrun, "the send queue of %v holds %d unsignalled requests, which is all that it has room for; "+
		"a NIC frees their slots only when a later completion is polled, so there this post and all after it fail with ENOMEM", q, o.Depth)
	if o.Signalled > 0 {
		f = warning(queueFull, "%v has room for %d sends, and the completions of %d are not yet polled, so on a NIC this post fails with ENOMEM", q, o.Depth, o.Queued)
	}
	c.report.add(q.device.user, f.at(at, "posted").at(q.made, "the QP was made"))
}

// readsUnderWay is told each time that a QP has more READs and atomics outstanding than ever before.
func (c *Checker) readsUnderWay(q *qp, at *site, reads uint64) {
	if !q.kind.Reliable() || q.attr.State != rdma.QPRTS {
		return
	}
	if q.attr.MaxRdAtomic == 0 {
		f := fault(cause.ReadDepth, "a READ or atomic is posted on %v, whose max_rd_atomic is 0", q)
		c.report.add(q.device.user, f.at(at, "posted").at(q.started, "max_rd_atomic was set"))
		return
	}
	// A depth of 1 is past only a limit of 0, and then the request fails.
	if reads < 2 || reads > uint64(q.attr.MaxRdAtomic) || q.peerDepth >= reads {
		return
	}
	p := c.peerOf(q)
	q.peerDepth = math.MaxUint8
	if p.qp != nil && p.qp.Detail.MaxDestRdAtomic > 0 {
		q.peerDepth = uint64(p.qp.Detail.MaxDestRdAtomic)
	} else if p.model != nil && p.model.attr.MaxDestRdAtomic > 0 {
		q.peerDepth = uint64(p.model.attr.MaxDestRdAtomic)
	}
	if reads <= q.peerDepth {
		return
	}
	f := fault(cause.ReadDepth, "%v has %d READs and atomics under way, with a max_rd_atomic of %d, and the max_dest_rd_atomic of %v is %d; "+
		"a NIC there answers with a remote invalid request error", q, reads, q.attr.MaxRdAtomic, p, q.peerDepth).at(at, "posted")
	if p.model != nil {
		f.at(p.model.connected, "max_dest_rd_atomic was set")
	}
	c.report.add(q.device.user, f.at(q.started, "max_rd_atomic was set"))
	q.peerDepth = math.MaxUint8
}

// bufferChanged reports whether the change is held against the program.
func (c *Checker) bufferChanged(q *qp, at *site, b changedBuffer) bool {
	buffer := cause.Range{Start: b.Addr, Length: b.Length}
	if !q.changesSends && c.excused(q, buffer, b.Received) {
		return false
	}
	q.changesSends = true
	f := fault(bufferChanged, "the send buffer of wr_id %d on %v, %v, was changed before its completion was polled; "+
		"a NIC may read it at any time until then", b.ID, q, buffer).at(at, "posted")
	if b.Repeated {
		f.Severity, f.Message = severityWarning, f.Message+", which matters only if the peer reads it between two WRITEs to one address"
	}
	if b.GivenBack {
		f = fault(cause.StaleMemory, "the send buffer of wr_id %d on %v, %v, was given back before its completion was polled", b.ID, q, buffer).at(at, "posted")
		for _, r := range q.device.regions {
			if r.lost.Overlaps(buffer) {
				f.at(r.lostAt, r.lostHow)
			}
		}
		f.Fix = remedies[bufferChanged]
	}
	c.report.add(q.device.user, f)
	return true
}

// excused reports whether the peer may have changed a send buffer, or have told the program that the send has arrived.
func (c *Checker) excused(q *qp, buffer cause.Range, received uint64) bool {
	if live := q.device.owner.node.qp(q.number); live == nil || live.Detail.Counters.RcvdBytes > received {
		return true
	}
	read := map[uint64]bool{}
	for _, other := range q.device.qps {
		track := other.tracks[cause.ReceiveQueue]
		if track == 0 || read[track] {
			continue
		}
		read[track] = true
		for _, r := range q.device.user.requests(track) {
			if !r.done && r.overlaps(buffer) {
				return true
			}
		}
	}
	return false
}

// staleSGE is told of an SGE in memory that the program has given back. q is nil for an SRQ.
func (c *Checker) staleSGE(d *device, q *qp, at *site, s staleSGE) {
	queue := "an SRQ"
	if q != nil {
		queue, q.usedStale = q.String(), true
	}
	f := fault(cause.StaleMemory, "wr_id %d on %s uses %v with L_Key %#x", s.ID, queue, cause.Range{Start: s.SGE.Addr, Length: uint64(s.SGE.Length)}, s.SGE.LKey).at(at, "posted")
	switch r := d.regions[s.SGE.LKey]; {
	case s.Poisoned:
		f.Message += ", which AddressSanitizer holds as freed"
	case r != nil:
		f.Message += ", " + r.loss()
		f.at(r.lostAt, r.lostHow).at(r.made, "registered")
	}
	c.report.add(d.user, f)
}

func (r *region) loss() string {
	return fmt.Sprintf("but since the region was registered, the memory (%v) was %s", r.lost, r.lostHow)
}
