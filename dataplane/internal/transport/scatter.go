package transport

import (
	"errors"
	"fmt"

	"github.com/roced/roced/dataplane/internal/memory"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

var errShortList = errors.New("the SGEs hold less than the message")

func keyError(sge rdma.SGE, err error) error {
	return fmt.Errorf("%d bytes at %#x with L_Key %#x: %w", sge.Length, sge.Addr, sge.LKey, err)
}

// checkList checks that a list holds length bytes of registered memory.
func (q *QP) checkList(sges []rdma.SGE, length int, write bool) (rdma.WCStatus, error) {
	var need rdma.Access
	if write {
		need = rdma.AccessLocalWrite
	}
	for _, sge := range sges {
		if sge.Length == 0 {
			continue
		}
		if _, err := q.cfg.Memory.Local(q.cfg.PD, sge.LKey, sge.Addr, int(sge.Length), need); err != nil {
			return rdma.WCLocalProtection, keyError(sge, err)
		}
		length -= int(sge.Length)
	}
	if length > 0 {
		return rdma.WCLocalLength, errShortList
	}
	return rdma.WCSuccess, nil
}

// view is Stage.View, with a failed load as an error.
func view(t *Turn, span memory.Span, need int, keep bool) ([]byte, error) {
	b := t.Stage.View(span, need, keep)
	if _, failed := t.Stage.Failure(); b == nil && failed {
		t.Stage.Reset()
		return nil, memory.ErrUnreached
	}
	return b, nil
}

// gather returns at least need bytes from an offset of a list, and up to want
// if they lie together. It returns nil, without an error, if the stage must run first.
func (q *QP) gather(t *Turn, sges []rdma.SGE, offset, need, want int) ([]byte, error) {
	pieces := t.gathered[:0]
	for _, sge := range sges {
		if offset >= int(sge.Length) {
			offset -= int(sge.Length)
			continue
		}
		missing := need - len(pieces)
		span, err := q.cfg.Memory.Local(q.cfg.PD, sge.LKey, sge.Addr+uint64(offset), min(int(sge.Length)-offset, want-len(pieces)), 0)
		if err != nil {
			return nil, keyError(sge, err)
		}
		b, err := view(t, span, min(missing, span.Len), len(pieces) > 0)
		switch {
		case err != nil:
			return nil, keyError(sge, err)
		case b == nil || len(b) >= need && len(pieces) == 0:
			return b, nil
		}
		if pieces = append(pieces, b[:min(missing, len(b))]...); len(pieces) == need {
			return pieces, nil
		}
		offset = 0
	}
	return nil, errShortList
}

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
			return keyError(sge, err)
		}
		t.Stage.Store(span, data[:n], false, uint64(tag))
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

func (t *Turn) tag(psn wire.PSN, kind storeTag) storeTag {
	return storeTag(len(t.received))<<32 | kind | storeTag(psn)
}

func (tag storeTag) psn() wire.PSN { return wire.PSN(tag & wire.Mask24) }
func (tag storeTag) received() int { return int(tag >> 32) }

// storeFailed takes back all that rested on a store and those after it, and fails the QP.
func (q *QP) storeFailed(t *Turn, tag storeTag) {
	late := t.received[tag.received():]
	for i := range late {
		late[i].Status = rdma.WCFlushed
	}
	if !q.receiving() {
		return
	}
	// No later response can be trusted to be in memory either.
	q.req.distrustResponses()
	if tag&tagResponse != 0 {
		q.abort(t, q.req.indexOf(q.req.seqOf(tag.psn())), rdma.WCLocalProtection, memory.ErrUnreached)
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
	q.resp.dropAnswers()
	q.resp.cause = memory.ErrUnreached
	q.stop(t, f)
}
