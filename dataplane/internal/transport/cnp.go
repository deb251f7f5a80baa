package transport

import (
	"time"

	"github.com/roced/roced/internal/wire"
)

// cnpInterval is the least time between two congestion notifications of a QP.
const cnpInterval = 50 * time.Microsecond

// Congested notes that a packet of this QP arrived with a CE mark. The QP's next turn tells the sender.
func (q *QP) Congested(t *Turn) {
	t.Counters[CEReceived]++
	if q.service != wire.UD && t.Now >= q.cnpAt {
		q.cnpDue, q.cnpAt = true, t.Now+cnpInterval
	}
}

var cnpPayload [wire.CNPPayloadLen]byte

func (q *QP) sendCNP(t *Turn) {
	q.cnpDue = false
	q.stats.CNPsSent++
	t.Counters[CNPsSent]++
	p := q.newPacket(t)
	p.Opcode, p.BECN, p.Payload = wire.OpCNP, true, cnpPayload[:]
	t.Out.Send(p)
}
