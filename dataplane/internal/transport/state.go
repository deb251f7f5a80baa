package transport

import (
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/wire"
)

// MaxRdAtomic is the most READs and atomics that a QP has outstanding, either way.
const MaxRdAtomic = 128

// Address is the two ends of a path. The addresses are unmapped and have no zone.
type Address struct {
	Src, Dst               netip.Addr
	TrafficClass, HopLimit uint8
	FlowLabel              uint32
}

// Attr holds the attributes that Modify sets.
type Attr struct {
	State, CurState              abi.QPState
	Access                       abi.Access
	QKey                         uint32
	PKeyIndex                    uint16
	Port                         uint8
	Address                      Address
	PathMTU                      abi.MTU
	DestQP                       wire.QPN
	RQPSN, SQPSN                 wire.PSN
	Timeout                      uint8
	RetryCount, RNRRetry         uint8
	MinRNRTimer                  uint8
	MaxRdAtomic, MaxDestRdAtomic uint8
	NotifyDrained                bool
}

// Which attributes each type of QP has.
const (
	datagramAttrs = abi.AttrState | abi.AttrCurState | abi.AttrNotifyDrained | abi.AttrPKeyIndex | abi.AttrPort |
		abi.AttrSQPSN | abi.AttrQKey
	connectedAttrs = datagramAttrs&^abi.AttrQKey | abi.AttrAccess | abi.AttrAV | abi.AttrPathMTU | abi.AttrDestQP |
		abi.AttrRQPSN | abi.AttrAltPath | abi.AttrPathMigState
	retryAttrs    = abi.AttrTimeout | abi.AttrRetryCount | abi.AttrRNRRetry | abi.AttrMaxRdAtomic
	reliableAttrs = connectedAttrs | retryAttrs | abi.AttrMinRNRTimer | abi.AttrMaxDestRdAtomic

	initAttrs    = abi.AttrPKeyIndex | abi.AttrPort | abi.AttrAccess | abi.AttrQKey
	runningAttrs = abi.AttrCurState | abi.AttrAccess | abi.AttrQKey | abi.AttrMinRNRTimer | abi.AttrAltPath | abi.AttrPathMigState
)

// transitions lists the legal changes of state, but for those to RESET and ERR,
// which are always legal. Of each mask, a QP has the attributes of its type.
var transitions = map[[2]abi.QPState]struct{ required, optional abi.AttrMask }{
	{abi.QPReset, abi.QPInit}: {initAttrs, 0},
	{abi.QPInit, abi.QPInit}:  {0, initAttrs},
	{abi.QPInit, abi.QPRTR}: {
		abi.AttrAV | abi.AttrPathMTU | abi.AttrDestQP | abi.AttrRQPSN | abi.AttrMaxDestRdAtomic | abi.AttrMinRNRTimer,
		initAttrs&^abi.AttrPort | abi.AttrAltPath,
	},
	{abi.QPRTR, abi.QPRTS}: {abi.AttrSQPSN | retryAttrs, runningAttrs},
	{abi.QPRTS, abi.QPRTS}: {0, runningAttrs},
	{abi.QPRTS, abi.QPSQD}: {0, abi.AttrNotifyDrained},
	{abi.QPSQD, abi.QPRTS}: {0, runningAttrs},
	{abi.QPSQD, abi.QPSQD}: {0, runningAttrs | initAttrs | retryAttrs | abi.AttrAV | abi.AttrMaxDestRdAtomic},
	{abi.QPSQE, abi.QPRTS}: {0, runningAttrs},
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), syscall.EINVAL)
}

// Check says whether Modify would accept the change.
func (q *QP) Check(a Attr, mask abi.AttrMask) error {
	from, to := q.attr.State, q.attr.State
	if mask&abi.AttrState != 0 {
		to = a.State
	}
	rule, legal := transitions[[2]abi.QPState{from, to}]
	if !legal && to != abi.QPReset && to != abi.QPError {
		return invalid("a QP cannot go from %v to %v", from, to)
	}
	has := reliableAttrs
	switch q.service {
	case wire.UC:
		has = connectedAttrs
	case wire.UD:
		has = datagramAttrs
	}
	if missing := rule.required & has &^ mask; missing != 0 {
		return invalid("%v QP from %v to %v needs the attributes %v", q.cfg.Type, from, to, missing)
	}
	if extra := mask &^ (abi.AttrState | (rule.required|rule.optional)&has); extra != 0 {
		return invalid("%v QP from %v to %v does not take the attributes %v", q.cfg.Type, from, to, extra)
	}
	if mask&abi.AttrAltPath != 0 {
		return fmt.Errorf("roced has no alternate paths: %w", syscall.EOPNOTSUPP)
	}
	if mask&abi.AttrCurState != 0 && a.CurState != from {
		return invalid("the QP is in %v, not %v", from, a.CurState)
	}
	return checkValues(a, mask)
}

func checkValues(a Attr, mask abi.AttrMask) error {
	// With QP 1's Q_Key, a client could speak for the connection manager.
	if mask&abi.AttrQKey != 0 && a.QKey&ownQKey != 0 {
		return fmt.Errorf("Q_Key %#x is privileged; use one below %#x: %w", a.QKey, uint32(ownQKey), syscall.EPERM)
	}
	for _, c := range []struct {
		attr             abi.AttrMask
		value, low, high uint32
	}{
		{abi.AttrPKeyIndex, uint32(a.PKeyIndex), 0, 0},
		{abi.AttrPort, uint32(a.Port), 1, 1},
		{abi.AttrPathMTU, uint32(a.PathMTU), uint32(abi.MTU256), uint32(abi.MTU4096)},
		{abi.AttrDestQP, uint32(a.DestQP), 0, wire.Mask24},
		{abi.AttrTimeout, uint32(a.Timeout), 0, 31},
		{abi.AttrRetryCount, uint32(a.RetryCount), 0, 7},
		{abi.AttrRNRRetry, uint32(a.RNRRetry), 0, 7},
		{abi.AttrMinRNRTimer, uint32(a.MinRNRTimer), 0, 31},
		{abi.AttrMaxRdAtomic, uint32(a.MaxRdAtomic), 0, MaxRdAtomic},
		{abi.AttrMaxDestRdAtomic, uint32(a.MaxDestRdAtomic), 0, MaxRdAtomic},
	} {
		if mask&c.attr != 0 && (c.value < c.low || c.value > c.high) {
			return invalid("QP attribute %v is %d, outside %d to %d", c.attr, c.value, c.low, c.high)
		}
	}
	return nil
}

func setIf[T any](mask, attr abi.AttrMask, field *T, value T) {
	if mask&attr != 0 {
		*field = value
	}
}

// Modify changes the QP's attributes and state, or nothing. Give the QP a turn of sending afterwards.
func (q *QP) Modify(t *Turn, a Attr, mask abi.AttrMask) error {
	if err := q.Check(a, mask); err != nil {
		return err
	}
	c := &q.attr
	setIf(mask, abi.AttrAccess, &c.Access, a.Access)
	setIf(mask, abi.AttrQKey, &c.QKey, a.QKey)
	setIf(mask, abi.AttrPort, &c.Port, a.Port)
	setIf(mask, abi.AttrAV, &c.Address, a.Address)
	setIf(mask, abi.AttrPathMTU, &c.PathMTU, a.PathMTU)
	setIf(mask, abi.AttrDestQP, &c.DestQP, a.DestQP)
	setIf(mask, abi.AttrTimeout, &c.Timeout, a.Timeout)
	setIf(mask, abi.AttrRetryCount, &c.RetryCount, a.RetryCount)
	setIf(mask, abi.AttrRNRRetry, &c.RNRRetry, a.RNRRetry)
	setIf(mask, abi.AttrMinRNRTimer, &c.MinRNRTimer, a.MinRNRTimer)
	setIf(mask, abi.AttrMaxRdAtomic, &c.MaxRdAtomic, a.MaxRdAtomic)
	setIf(mask, abi.AttrMaxDestRdAtomic, &c.MaxDestRdAtomic, a.MaxDestRdAtomic)
	setIf(mask, abi.AttrRQPSN, &q.resp.expected, a.RQPSN&wire.Mask24)
	q.mtu = c.PathMTU.Bytes()
	if mask&abi.AttrSQPSN != 0 {
		q.startRequester(a.SQPSN & wire.Mask24)
	}
	if mask&abi.AttrState == 0 || a.State == c.State {
		return nil
	}
	switch a.State {
	case abi.QPReset:
		q.reset()
	case abi.QPError:
		q.enterError(t)
	default:
		c.State, c.NotifyDrained = a.State, mask&abi.AttrNotifyDrained != 0 && a.NotifyDrained
		q.draining = a.State == abi.QPSQD
		q.completeSends(t)
	}
	return nil
}

// reset discards all queued work without completions.
func (q *QP) reset() {
	*q = QP{cfg: q.cfg, service: q.service, stats: q.stats, lastError: q.lastError}
	q.discardSends()
	if !q.cfg.RQ.shared {
		q.cfg.RQ.discard()
	}
}

// Posting a receive rings no doorbell, so a QP in the error state looks for
// them: soon, for a program that is draining it, and then ever more rarely.
const (
	firstFlush = 250 * time.Microsecond
	lastFlush  = 128 * time.Millisecond
)

// enterError flushes both queues.
func (q *QP) enterError(t *Turn) {
	q.attr.State, q.draining = abi.QPError, false
	q.flushSends(t)
	q.flushEvery = firstFlush
	q.flushReceives(t)
	if q.cfg.RQ.shared {
		q.cfg.OnEvent(abi.EventLastWQEReached)
	}
}

func (q *QP) flushReceives(t *Turn) {
	q.failReceive(t, abi.WCFlushed)
	q.flushAt = Never
	if rq := q.cfg.RQ; !rq.shared {
		for range rq.Len() {
			if rq.take(&q.resp.recv) {
				q.failReceive(t, abi.WCFlushed)
				q.flushEvery = firstFlush
			}
		}
		q.flushAt = t.Now + q.flushEvery
		q.flushEvery = min(2*q.flushEvery, lastFlush)
	}
	q.completeReceives(t)
}
