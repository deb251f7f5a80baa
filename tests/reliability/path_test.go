package reliability_test

import (
	"testing"
	"time"

	"github.com/roced/roced/tests/internal/longpath"
	"github.com/roced/roced/tests/testnet"
)

// Both peers are connected without the CM. The released daemon has only go-back-N.
func TestLongDisorderlyPath(t *testing.T) {
	for _, peer := range []string{"current", "released"} {
		t.Run(peer, func(t *testing.T) {
			a, b := longpath.Path{Delay: time.Millisecond, Jitter: 20 * time.Microsecond, Loss: 0.02}.Pair(t, "")
			if peer == "released" {
				b = b.Using(testnet.Commit(t, testnet.FirstRelease))
			}
			ours, theirs := a.Roced(), b.Roced()
			newFlow(t, a, b).run(t, 100)
			newFlow(t, b, a).run(t, 100)
			if reports := ours.Counter("sent_selective_acks"); (reports > 0) != (peer == "current") {
				t.Errorf("%d selective ACKs were sent", reports)
			}
			if bad := theirs.Counter("malformed_pkts") + theirs.Counter("icrc_errors"); bad > 0 || ours.Counter("retransmitted_pkts") == 0 {
				t.Errorf("the peer could not read %d packets, or none had to be sent again", bad)
			}
		})
	}
}
