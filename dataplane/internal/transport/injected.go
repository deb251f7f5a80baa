package transport

import (
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// Faults on demand. Nothing here is called unless the turn has some.

var errInjected = cause.Errorf(cause.Injected, 0, "a fault was injected; `rocectl fault list` shows it")

// injectSend reports whether a fault has failed an entry that is being fetched.
func (q *QP) injectSend(t *Turn, index uint32, opcode rdma.WROpcode) bool {
	status := t.Faults.SendStatus(q.cfg.Subject, opcode)
	if status != rdma.WCSuccess {
		q.failSend(t, index, status, errInjected)
	}
	return status != rdma.WCSuccess
}

// takeReceiveUnderFaults is takeReceive, with the faults' say before and after it.
func (q *QP) takeReceiveUnderFaults(t *Turn, m wire.Mask, least int) fault {
	if t.Faults.NotReady(q.cfg.Subject, m.Has(wire.Send)) {
		return faultNotReady
	}
	if f := q.takeReceive(least); f != noFault {
		return f
	}
	status := t.Faults.ReceiveStatus(q.cfg.Subject)
	if status == rdma.WCSuccess {
		return noFault
	}
	q.resp.injected, q.resp.cause = status, errInjected
	for f, row := range faults {
		if row.status == status && (row.ours || q.reliable()) {
			return fault(f)
		}
	}
	return faultReceiveMemory
}
