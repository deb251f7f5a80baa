package reliability_test

import (
	"testing"
	"time"

	"github.com/roced/roced/tests/internal/longpath"
)

// Both peers are connected without the CM.
func TestLongDisorderlyPath(t *testing.T) {
	a, b := longpath.Path{Delay: time.Millisecond, Jitter: 20 * time.Microsecond, Loss: 0.02}.Pair(t, "")
	ours, theirs := a.Roced(), b.Roced()
	newFlow(t, a, b).run(t, 100)
	newFlow(t, b, a).run(t, 100)
	if ours.Counter("sent_selective_acks") == 0 {
		t.Error("no selective ACK was sent")
	}
	if bad := theirs.Counter("malformed_pkts") + theirs.Counter("icrc_errors"); bad > 0 || ours.Counter("retransmitted_pkts") == 0 {
		t.Errorf("the peer could not read %d packets, or none had to be sent again", bad)
	}
}
