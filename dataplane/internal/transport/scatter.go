package transport

import (
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// scatter stores data at an offset of a list.
func (q *QP) scatter(t *Turn, pd uint32, sges []rdma.SGE, offset int, data []byte, tag storeTag) error {
	for _, sge := range sges {
		if len(data) == 0 {
			break
		}
		if offset >= int(sge.Length) {
			offset -= int(sge.Length)
			continue
		}
		n := min(int(sge.Length)-offset, len(data))
		span, err := q.cfg.Memory.Local(pd, sge.LKey, sge.Addr+uint64(offset), n, rdma.AccessLocalWrite)
		if err != nil {
			return q.keyError(sge, err)
		}
		q.stage.Store(t.Batch, span, data[:n], false, uint64(tag))
		data, offset = data[n:], 0
	}
	if len(data) > 0 {
		return errShortList
	}
	return nil
}

// storeTag says which packet a staged store came from, and how many receives had completed before it.
type storeTag uint64

const (
	tagResponse storeTag = 1 << 24
	tagRemote   storeTag = 1 << 25
)

func (q *QP) tag(psn wire.PSN, kind storeTag) storeTag {
	return storeTag(len(q.received))<<32 | kind | storeTag(psn)
}

func (tag storeTag) psn() wire.PSN { return wire.PSN(tag & wire.Mask24) }
func (tag storeTag) received() int { return int(tag >> 32) }

// storeFailed takes back all that rested on a store and those after it, and fails the QP.
func (q *QP) storeFailed(t *Turn, tag storeTag) {
	late := q.received[tag.received():]
	for i := range late {
		late[i].Status = rdma.WCFlushed
	}
	if !q.receiving() {
		return
	}
	// No later response can be trusted to be in memory either.
	q.distrustResponses()
	if tag&tagResponse != 0 {
		q.abort(t, q.req.indexOf(q.req.seqOf(tag.psn())), rdma.WCLocalProtection, &cause.Cause{Kind: cause.Unreachable})
		return
	}
	f := faultRemoteAccess
	if tag&tagRemote == 0 {
		f = faultReceiveMemory
		if len(late) > 0 {
			late[0].Status = faults[f].status
			q.failReceive(t, rdma.WCFlushed)
		}
	}
	q.resp.expected, q.resp.fault = tag.psn(), noFault
	q.resp.dropResponses()
	q.resp.cause = &cause.Cause{Kind: cause.Unreachable}
	q.stop(t, f)
}
