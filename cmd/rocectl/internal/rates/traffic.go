package rates

import (
	"cmp"
	"slices"
	"time"

	"github.com/roced/roced/internal/admin"
)

// Flow is the traffic of a link or a QP, per second.
type Flow struct {
	SentGbps    float64 `json:"tx_gbps"`
	RcvdGbps    float64 `json:"rx_gbps"`
	SentPackets float64 `json:"tx_pps"`
	RcvdPackets float64 `json:"rx_pps"`
}

// Link is the traffic of a link.
type Link struct {
	Link   string `json:"link"`
	Netdev string `json:"netdev"`
	QPs    int    `json:"qps"`
	Flow
}

// QP is the traffic of a QP.
type QP struct {
	Link    string `json:"link"`
	LQPN    uint32 `json:"lqpn"`
	Type    string `json:"type"`
	State   string `json:"state"`
	PID     int    `json:"pid"`
	Command string `json:"comm"`
	Flow
	Retransmits float64 `json:"retransmits_per_s"`
}

// Sample is a node's traffic over one interval. The busiest QPs come first.
type Sample struct {
	Time  time.Time `json:"time"`
	Links []Link    `json:"links"`
	QPs   []QP      `json:"qps"`
}

type key struct {
	link, netdev string // a device of several ports has one name for all
	qpn          uint32
	counter      string
}

// Traffic follows a node. Its zero value is ready.
type Traffic struct {
	meter Meter[key]
}

// Next takes a round of readings. There is no sample until the second.
func (t *Traffic) Next(now time.Time, links []admin.Stats, qps []admin.QP) (s Sample, ok bool) {
	first := t.meter.Begin(now)
	s = Sample{Time: now, Links: []Link{}, QPs: []QP{}}
	count := map[string]int{}
	for _, qp := range qps {
		count[qp.Netdev]++
		if qp.Detail == nil { // hardware does not count by QP
			continue
		}
		c, k := qp.Detail.Counters, key{qp.Link, qp.Netdev, qp.LQPN, "retransmits"}
		s.QPs = append(s.QPs, QP{
			qp.Link, qp.LQPN, qp.Type, qp.State, qp.PID, qp.Command,
			t.flow(k, c.SentBytes, c.RcvdBytes, c.SentPackets, c.RcvdPackets), t.meter.Rate(k, c.Retransmits),
		})
	}
	slices.SortStableFunc(s.QPs, func(a, b QP) int {
		return cmp.Or(cmp.Compare(b.SentGbps+b.RcvdGbps, a.SentGbps+a.RcvdGbps),
			cmp.Compare(b.SentPackets+b.RcvdPackets, a.SentPackets+a.RcvdPackets))
	})
	for _, l := range links {
		// Vendors' drivers keep InfiniBand's port counters, whose unit of data is four bytes.
		c := l.Counters
		s.Links = append(s.Links, Link{l.Link, l.Netdev, count[l.Netdev], t.flow(key{link: l.Link, netdev: l.Netdev},
			cmp.Or(c["sent_bytes"], 4*c["port_xmit_data"]), cmp.Or(c["rcvd_bytes"], 4*c["port_rcv_data"]),
			cmp.Or(c["sent_pkts"], c["port_xmit_packets"]), cmp.Or(c["rcvd_pkts"], c["port_rcv_packets"]))})
	}
	return s, !first
}

func (t *Traffic) flow(k key, sentBytes, rcvdBytes, sentPackets, rcvdPackets uint64) Flow {
	rate := func(counter string, value uint64) float64 {
		k.counter = counter
		return t.meter.Rate(k, value)
	}
	const gigabitsPerByte = 8e-9
	return Flow{
		SentGbps: rate("sent_bytes", sentBytes) * gigabitsPerByte, RcvdGbps: rate("rcvd_bytes", rcvdBytes) * gigabitsPerByte,
		SentPackets: rate("sent_pkts", sentPackets), RcvdPackets: rate("rcvd_pkts", rcvdPackets),
	}
}
