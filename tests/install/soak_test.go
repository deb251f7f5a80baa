//go:build soak

package install

import (
	"slices"
	"testing"
	"time"
)

// TestSoakLabStart times whole labs whose command does nothing, the removal included.
func TestSoakLabStart(t *testing.T) {
	h, _ := machine(t)
	for _, c := range []struct {
		name, user string
		hosts      int
		limit      time.Duration
	}{{"user", asUser, 4, time.Second / 2}, {"root", "", 4, time.Second / 2}, {"user", asUser, 32, 8 * time.Second}, {"root", "", 32, 8 * time.Second}} {
		var took []time.Duration
		for range 5 {
			start := time.Now()
			h.Run(c.user, "rocectl lab --hosts", c.hosts, "true")
			took = append(took, time.Since(start))
		}
		slices.Sort(took)
		median := took[len(took)/2]
		t.Logf("%d hosts as %s: %v", c.hosts, c.name, median.Round(10*time.Millisecond))
		if median > c.limit {
			t.Errorf("that is over %v", c.limit)
		}
	}
}
