package decode

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/roced/roced/cmd/rocectl/internal/text"
	"github.com/roced/roced/internal/wire"
)

// way is one direction of a connection.
type way struct {
	src, dst netip.Addr
	qp       wire.QPN
}

func (p *Packet) way() way { return way{p.Src, p.Dst, p.DestQP} }

// Filter selects the packets to and from some QPs. A packet of a connection does not name
// its source QP, so the filter pairs the two ends by the PSN of a request and its answer.
type Filter struct {
	QPs []wire.QPN

	asked  map[question]wire.QPN // 0 if several QPs were sent that PSN
	source map[way]wire.QPN
}

type question struct {
	src, dst netip.Addr
	psn      wire.PSN
}

// Learn pairs the ends. Selects does so too, but then misses what a QP sends before the first answer.
func (f *Filter) Learn(p *Packet) error {
	const mostAsked = 1 << 18
	if f.source == nil {
		f.source = map[way]wire.QPN{}
	}
	if f.asked == nil || len(f.asked) == mostAsked {
		f.asked = map[question]wire.QPN{}
	}
	switch m := p.Mask(); {
	case !p.hasBTH || m.Has(wire.HasDETH) || f.source[p.way()] != 0:
	case m.Has(wire.Request):
		q := question{p.Src, p.Dst, p.PSN}
		if earlier, again := f.asked[q]; again && earlier != p.DestQP {
			f.asked[q] = 0
		} else {
			f.asked[q] = p.DestQP
		}
	case m.Has(wire.Response):
		q := question{p.Dst, p.Src, p.PSN}
		if asked := f.asked[q]; asked != 0 {
			f.source[p.way()], f.source[way{p.Dst, p.Src, asked}] = asked, p.DestQP
			delete(f.asked, q)
		}
	}
	return nil
}

// Selects reports whether a packet is to or from one of the QPs.
func (f *Filter) Selects(p *Packet) bool {
	_ = f.Learn(p) // it never fails
	from := f.source[p.way()]
	if p.hasExtensions && p.Mask().Has(wire.HasDETH) {
		from = p.SrcQP
	}
	return p.hasBTH && (slices.Contains(f.QPs, p.DestQP) || slices.Contains(f.QPs, from))
}

// Flow sums up the packets from one address to one QP. Its JSON is promised to users.
type Flow struct {
	Src        netip.Addr     `json:"src"`
	Dst        netip.Addr     `json:"dst"`
	DestQP     wire.QPN       `json:"dest_qp"`
	Packets    int            `json:"packets"`
	Bytes      int            `json:"bytes"` // of payload
	Seconds    float64        `json:"seconds"`
	LongestGap float64        `json:"longest_gap_seconds"`
	Repeats    int            `json:"repeats"` // requests whose PSN is not new
	NAKs       int            `json:"naks"`
	RNRs       int            `json:"rnr_naks"`
	Messages   map[string]int `json:"messages"` // by operation, without the repeats

	first, last time.Time
	highest     *wire.PSN
}

// Flows sums up a capture.
type Flows map[way]*Flow

var messageNames = []struct {
	mask wire.Mask
	name string
}{
	{wire.Send, "SEND"}, {wire.Write, "WRITE"}, {wire.Read, "READ"}, {wire.Atomic, "ATOMIC"}, {wire.AtomicWrite, "ATOMIC_WRITE"}, {wire.Flush, "FLUSH"},
}

// Add counts a packet.
func (fs Flows) Add(p *Packet) error {
	if !p.hasBTH {
		return nil
	}
	f := fs[p.way()]
	if f == nil {
		f = &Flow{Src: p.Src, Dst: p.Dst, DestQP: p.DestQP, Messages: map[string]int{}, first: p.Time, last: p.Time}
		fs[p.way()] = f
	}
	f.Packets, f.Bytes = f.Packets+1, f.Bytes+p.PayloadLen
	f.LongestGap, f.Seconds, f.last = max(f.LongestGap, p.Time.Sub(f.last).Seconds()), max(f.Seconds, p.Time.Sub(f.first).Seconds()), p.Time
	switch m := p.Mask(); {
	case p.hasExtensions && m.Has(wire.HasAETH) && p.Syndrome.IsRNR():
		f.RNRs++
	case p.hasExtensions && m.Has(wire.HasAETH) && !p.Syndrome.IsAck():
		f.NAKs++
	case m.Has(wire.CNP):
		f.Messages["CNP"]++
	case !m.Has(wire.Request):
	case !m.Has(wire.HasDETH) && f.highest != nil && p.PSN.Sub(*f.highest) <= 0:
		f.Repeats++
	default:
		f.highest = new(p.PSN)
		if m.Has(wire.Last) {
			f.Messages[p.messageName()]++
		}
	}
	return nil
}

func (p *Packet) messageName() string {
	if p.isCM() {
		return cmp.Or(cmMessages[madAttribute.Get(p.Payload)], "MAD")
	}
	for _, kind := range messageNames {
		if p.Mask().Has(kind.mask) {
			return kind.name
		}
	}
	return p.Opcode.String()
}

// List returns the flows, those with the most payload first.
func (fs Flows) List() []*Flow {
	return slices.SortedFunc(maps.Values(fs), func(a, b *Flow) int {
		return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), a.first.Compare(b.first), cmp.Compare(a.DestQP, b.DestQP), a.Src.Compare(b.Src), a.Dst.Compare(b.Dst))
	})
}

// FlowTable adds a row for each.
func FlowTable(t *text.Table, flows []*Flow) {
	t.Row("SRC", "DST", "DEST-QP", "PACKETS", "BYTES", "SECONDS", "LONGEST-GAP", "REPEATS", "NAKS", "RNR-NAKS", "MESSAGES")
	for _, f := range flows {
		var messages []string
		for _, name := range slices.Sorted(maps.Keys(f.Messages)) {
			messages = append(messages, fmt.Sprintf("%s=%d", name, f.Messages[name]))
		}
		t.Row(f.Src, f.Dst, f.DestQP, f.Packets, f.Bytes, fmt.Sprintf("%.6f", f.Seconds), fmt.Sprintf("%.6f", f.LongestGap), f.Repeats, f.NAKs, f.RNRs, strings.Join(messages, ","))
	}
}
