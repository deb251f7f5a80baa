package transport

import (
	"cmp"
	"fmt"
	"syscall"

	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// MaxRdAtomic is the most READs and atomics that a QP has outstanding, either way.
const MaxRdAtomic = 128

// Which attributes each type of QP has.
const (
	datagramAttrs = rdma.AttrState | rdma.AttrCurState | rdma.AttrNotifyDrained | rdma.AttrPKeyIndex | rdma.AttrPort |
		rdma.AttrSQPSN | rdma.AttrQKey
	connectedAttrs = datagramAttrs&^rdma.AttrQKey | rdma.AttrAccess | rdma.AttrAV | rdma.AttrPathMTU | rdma.AttrDestQP |
		rdma.AttrRQPSN | rdma.AttrAltPath | rdma.AttrPathMigState
	retryAttrs    = rdma.AttrTimeout | rdma.AttrRetryCount | rdma.AttrRNRRetry | rdma.AttrMaxRdAtomic
	reliableAttrs = connectedAttrs | retryAttrs | rdma.AttrMinRNRTimer | rdma.AttrMaxDestRdAtomic

	initAttrs    = rdma.AttrPKeyIndex | rdma.AttrPort | rdma.AttrAccess | rdma.AttrQKey
	runningAttrs = rdma.AttrCurState | rdma.AttrAccess | rdma.AttrQKey | rdma.AttrMinRNRTimer | rdma.AttrAltPath | rdma.AttrPathMigState
)

// ignoredAttrs are those of the half that an XRC QP lacks. As in Linux, a program may give them.
var ignoredAttrs = map[rdma.QPType]rdma.AttrMask{
	rdma.QPTypeXRCSend: rdma.AttrMaxDestRdAtomic | rdma.AttrMinRNRTimer,
	rdma.QPTypeXRCRecv: retryAttrs &^ rdma.AttrTimeout,
}

// transitions lists the legal changes of state, but for those to RESET and, from any other
// state, to ERR. Of each mask, a QP has the attributes of its type.
var transitions = map[[2]rdma.QPState]struct{ required, optional rdma.AttrMask }{
	{rdma.QPReset, rdma.QPInit}: {initAttrs, 0},
	{rdma.QPInit, rdma.QPInit}:  {0, initAttrs},
	{rdma.QPInit, rdma.QPRTR}: {
		rdma.AttrAV | rdma.AttrPathMTU | rdma.AttrDestQP | rdma.AttrRQPSN | rdma.AttrMaxDestRdAtomic | rdma.AttrMinRNRTimer,
		initAttrs&^rdma.AttrPort | rdma.AttrAltPath,
	},
	{rdma.QPRTR, rdma.QPRTS}: {rdma.AttrSQPSN | retryAttrs, runningAttrs},
	{rdma.QPRTS, rdma.QPRTS}: {0, runningAttrs},
	{rdma.QPRTS, rdma.QPSQD}: {0, rdma.AttrNotifyDrained},
	{rdma.QPSQD, rdma.QPRTS}: {0, runningAttrs},
	{rdma.QPSQD, rdma.QPSQD}: {0, runningAttrs&^rdma.AttrCurState | initAttrs | retryAttrs | rdma.AttrAV | rdma.AttrMaxDestRdAtomic},
	{rdma.QPSQE, rdma.QPRTS}: {0, runningAttrs},
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), syscall.EINVAL)
}

// Check says whether Modify would accept the change.
func (q *QP) Check(a rdma.QPAttr, mask rdma.AttrMask) error {
	from, to := q.attr.State, q.attr.State
	if mask&rdma.AttrState != 0 {
		to = a.State
	}
	rule, legal := transitions[[2]rdma.QPState{from, to}]
	refuse := func(kind cause.Kind, names string) error {
		return &cause.Cause{Kind: kind, Errno: syscall.EINVAL, Op: q.cfg.Type.String(), From: from.String(), To: to.String(), Names: names}
	}
	if !legal && to != rdma.QPReset && (to != rdma.QPError || from == rdma.QPReset) {
		return refuse(cause.BadTransition, "")
	}
	mask &^= ignoredAttrs[q.cfg.Type]
	has := reliableAttrs &^ ignoredAttrs[q.cfg.Type]
	switch q.service {
	case wire.UC:
		has = connectedAttrs
	case wire.UD:
		has = datagramAttrs
	}
	if from == rdma.QPSQD && !q.reliable() {
		has &^= rdma.AttrPort
	}
	if missing := rule.required & has &^ mask; missing != 0 {
		return refuse(cause.AttributeMissing, missing.String())
	}
	if extra := mask &^ (rdma.AttrState | (rule.required|rule.optional)&has); extra != 0 {
		return refuse(cause.AttributeForbidden, extra.String())
	}
	if mask&rdma.AttrCurState != 0 && a.CurState != from {
		return invalid("the QP is in %v, not %v", from, a.CurState)
	}
	return cmp.Or(checkValues(a, mask), q.checkMigration(a, mask))
}

func checkValues(a rdma.QPAttr, mask rdma.AttrMask) error {
	// With QP 1's Q_Key, a client could speak for the connection manager.
	if mask&rdma.AttrQKey != 0 && a.QKey == wire.GSIQKey {
		return fmt.Errorf("Q_Key %#x is the connection manager's: %w", a.QKey, syscall.EPERM)
	}
	for _, c := range []struct {
		attr             rdma.AttrMask
		value, low, high uint32
	}{
		{rdma.AttrPKeyIndex, uint32(a.PKeyIndex), 0, 0},
		{rdma.AttrPort, uint32(a.Port), 1, 1},
		{rdma.AttrPathMTU, uint32(a.PathMTU), uint32(rdma.MTU256), uint32(rdma.MTU4096)},
		{rdma.AttrDestQP, uint32(a.DestQP), 0, wire.Mask24},
		{rdma.AttrTimeout, uint32(a.Timeout), 0, 31},
		{rdma.AttrAltPath, uint32(a.AltTimeout), 0, 31},
		{rdma.AttrPathMigState, uint32(a.MigState), 0, uint32(rdma.Armed)},
		{rdma.AttrRetryCount, uint32(a.RetryCount), 0, 7},
		{rdma.AttrRNRRetry, uint32(a.RNRRetry), 0, 7},
		{rdma.AttrMinRNRTimer, uint32(a.MinRNRTimer), 0, 31},
		{rdma.AttrMaxRdAtomic, uint32(a.MaxRdAtomic), 0, MaxRdAtomic},
		{rdma.AttrMaxDestRdAtomic, uint32(a.MaxDestRdAtomic), 0, MaxRdAtomic},
	} {
		if mask&c.attr != 0 && (c.value < c.low || c.value > c.high) {
			return &cause.Cause{
				Kind: cause.AttributeValue, Errno: syscall.EINVAL, Names: c.attr.String(), Got: uint64(c.value),
				Allowed: cause.Range{Start: uint64(c.low), Length: uint64(c.high-c.low) + 1},
			}
		}
	}
	return nil
}

func setIf[T any](mask, attr rdma.AttrMask, field *T, value T) {
	if mask&attr != 0 {
		*field = value
	}
}

// Modify changes the QP's attributes and state, or nothing. Give the QP a turn of sending afterwards.
func (q *QP) Modify(t *Turn, a rdma.QPAttr, mask rdma.AttrMask) error {
	if err := q.Check(a, mask); err != nil {
		return err
	}
	mask &^= ignoredAttrs[q.cfg.Type]
	c := &q.attr
	setIf(mask, rdma.AttrAccess, &c.Access, a.Access)
	setIf(mask, rdma.AttrQKey, &c.QKey, a.QKey)
	setIf(mask, rdma.AttrPort, &c.Port, a.Port)
	setIf(mask, rdma.AttrAV, &c.Address, a.Address)
	setIf(mask, rdma.AttrPathMTU, &c.PathMTU, a.PathMTU)
	setIf(mask, rdma.AttrDestQP, &c.DestQP, a.DestQP)
	setIf(mask, rdma.AttrTimeout, &c.Timeout, a.Timeout)
	setIf(mask, rdma.AttrRetryCount, &c.RetryCount, a.RetryCount)
	setIf(mask, rdma.AttrRNRRetry, &c.RNRRetry, a.RNRRetry)
	setIf(mask, rdma.AttrMinRNRTimer, &c.MinRNRTimer, a.MinRNRTimer)
	setIf(mask, rdma.AttrMaxRdAtomic, &c.MaxRdAtomic, a.MaxRdAtomic)
	setIf(mask, rdma.AttrMaxDestRdAtomic, &c.MaxDestRdAtomic, a.MaxDestRdAtomic)
	setIf(mask, rdma.AttrRQPSN, &q.resp.expected, a.RQPSN&wire.Mask24)
	setIf(mask, rdma.AttrSQPSN, &c.SQPSN, a.SQPSN&wire.Mask24)
	if mask&rdma.AttrPathMTU != 0 {
		q.mtu = c.PathMTU.Bytes()
	}
	if first := seq(a.SQPSN & wire.Mask24); mask&rdma.AttrSQPSN != 0 {
		q.req.flight = flight{first, first, first}
	}
	q.modifyPaths(t, a, mask)
	if mask&rdma.AttrState == 0 || a.State == c.State {
		return nil
	}
	if c.State < rdma.QPRTS {
		q.discardSends() // one that another thread posted as the QP was reset
	}
	switch a.State {
	case rdma.QPReset:
		q.Close(t)
		q.reset()
	case rdma.QPError:
		q.enterError(t)
	default:
		if a.State == rdma.QPRTR {
			q.choosePolicies()
		}
		c.State, c.NotifyDrained = a.State, mask&rdma.AttrNotifyDrained != 0 && a.NotifyDrained
		q.draining = a.State == rdma.QPSQD
		q.completeSends(t)
	}
	return nil
}

// Close is called before a QP is destroyed, also while it is Staged. The receive that it was filling is left to the other QPs of its SRQ.
func (q *QP) Close(t *Turn) {
	q.flushTrace(t)
	q.acknowledgeCompleted(t)
	if q.resp.recv.taken && !q.Staged() && !q.srqClosed() {
		q.cfg.RQ.putBack(&q.resp.recv)
	}
}

// reset discards all queued work without completions.
func (q *QP) reset() {
	q.releaseHeld()
	*q = QP{cfg: q.cfg, service: q.service, xrc: q.xrc, mtu: wire.MaxPathMTU, stats: q.stats, lastError: q.lastError, failure: q.failure}
	q.discardSends()
	if !q.cfg.RQ.shared {
		q.cfg.RQ.discard()
	}
}

// enterError flushes both queues.
func (q *QP) enterError(t *Turn) {
	q.acknowledgeCompleted(t)
	q.attr.State, q.draining = rdma.QPError, false
	q.releaseHeld()
	q.flushSends(t)
	q.flushReceives(t)
	if q.cfg.RQ.shared {
		q.cfg.OnEvent(rdma.EventLastWQEReached)
	}
}

func (q *QP) flushReceives(t *Turn) {
	q.failReceive(t, rdma.WCFlushed)
	if rq := q.cfg.RQ; !rq.shared {
		rq.ring.SetFlushing(true)
		for range rq.Len() {
			if rq.take(&q.resp.recv, 0) {
				q.failReceive(t, rdma.WCFlushed)
			}
		}
	}
	q.completeReceives(t)
}
