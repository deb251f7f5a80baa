package rates

import (
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/roced/roced/internal/admin"
)

func TestTraffic(t *testing.T) {
	var traffic Traffic
	start := time.Unix(1000, 0)
	round := func(second int, bytes uint64) (Sample, bool) {
		return traffic.Next(start.Add(time.Duration(second)*time.Second), []admin.Stats{
			{Link: "soft", Counters: map[string]uint64{"sent_bytes": bytes, "rcvd_pkts": bytes / 1000}},
			{Link: "hard", Counters: map[string]uint64{"port_xmit_data": bytes / 4, "port_rcv_packets": bytes / 1000}},
		}, []admin.QP{
			{Link: "soft", LQPN: 2, Detail: &admin.QPDetail{}},
			{Link: "soft", LQPN: 3, Detail: &admin.QPDetail{Counters: admin.QPCounters{SentBytes: bytes, RcvdPackets: bytes / 1000}}},
			{Link: "hard", LQPN: 3},
		})
	}
	if _, ok := round(0, 5e9); ok {
		t.Error("the first round gave a sample")
	}
	want := Flow{SentGbps: 4, RcvdPackets: 5e5}
	// The second reading is of a daemon that has restarted.
	for i, bytes := range []uint64{6e9, 1e9} {
		s, _ := round(2*i+2, bytes)
		got := []Flow{s.Links[0].Flow, s.Links[1].Flow, s.QPs[0].Flow, s.QPs[1].Flow}
		if diff := cmp.Diff([]Flow{want, want, want, {}}, got, cmpopts.EquateApprox(1e-9, 0)); diff != "" || len(s.QPs) != 2 {
			t.Errorf("at %d bytes, with %d QPs (-want +got):\n%s", bytes, len(s.QPs), diff)
		}
	}
}
