package cm

import (
	"bytes"
	"time"
)

// A probe tests the path to a host. It is a SIDRREQ for a port on which nothing can listen, so
// every CM answers it, and is left with no state. It is sent once, so that a loss shows.
//
// roced marks its answer, and tells its path MTU there. It also takes a probe that is longer than
// a MAD, and pads the answer to the same length. No other CM may be sent such a probe.

const (
	probeService = 0x0111 << 16 // port 0 of rdma_cm's UDP port space
	probeMark    = "roced"      // starts an answer's private data; the path MTU's code follows

	// probeExtra is by how much the longest headers of a data packet exceed those of a MAD.
	probeExtra   = 12
	maxProbeSize = 4096
)

// probeSize is the payload that makes a probe as long as any packet under a path MTU, if a payload can.
func probeSize(mtu uint8) int { return min(128<<mtu+probeExtra, maxProbeSize) }

// Probe sends a probe, as long as the packets of a path MTU unless that is 0. The Conn ends
// with one event, Echo or TimedOut.
func (m *Manager) Probe(now time.Time, e Endpoints, mtu uint8, wait time.Duration) *Conn {
	c := &Conn{m: m, Service: Service{Endpoints: e, ID: probeService, Datagram: true}, State: REQSent, probe: true}
	m.register(c)
	request := &SIDRREQ{RequestID: c.ids.Local, PKey: defaultPKey, ServiceID: probeService}
	m.sendPadded(e, MAD{TransactionID: m.config.Rand.Uint64(), Message: request}, probeSize(mtu))
	m.timers.set(c, now.Add(wait))
	return c
}

func (m *Manager) sendPadded(e Endpoints, mad MAD, size int) {
	data := make([]byte, max(size, MADSize))
	copy(data, mad.Bytes())
	m.packets = append(m.packets, Packet{e, data})
}

// unpad cuts a long probe, or the answer to one, to the length of a MAD.
func unpad(data []byte) []byte {
	if len(data) <= MADSize {
		return data
	}
	mad, _ := Parse(data[:MADSize]) // on an error there is no message
	request, isRequest := mad.Message.(*SIDRREQ)
	answer, isAnswer := mad.Message.(*SIDRREP)
	if isRequest && request.ServiceID == probeService || isAnswer && answer.ServiceID == probeService {
		return data[:MADSize]
	}
	return data
}

func (in inbound) answerProbe(request *SIDRREQ) {
	mtu := in.config.PathMTU(in.from.Local)
	answer := &SIDRREP{RequestID: request.RequestID, Status: SIDRUnsupported, ServiceID: probeService}
	copy(answer.PrivateData[:], append([]byte(probeMark), mtu))
	in.sendPadded(in.from, MAD{TransactionID: in.mad.TransactionID, Message: answer}, min(in.size, probeSize(mtu)))
}

func (c *Conn) echoed(answer *SIDRREP) {
	e := Event{Kind: Echo}
	if rest, marked := bytes.CutPrefix(answer.PrivateData[:], []byte(probeMark)); marked && rest[0] <= maxMTU {
		e.Status = uint16(rest[0])
	}
	c.report(e)
	c.Forget()
}
