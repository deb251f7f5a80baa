//go:build soak

// Package nic_test runs roced on real Ethernet drivers, in a guest that emulates their NICs.
package nic_test

import (
	"regexp"
	"testing"

	"github.com/roced/roced/internal/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// With zero-copy, a frame stays in the TX ring until the NIC has sent it, so the ring fills.
func TestSoakIGBZeroCopy(t *testing.T) {
	sw := lab.NewSwitch(t, lab.Link{})
	host := sw.AddHost()
	host.Roced()
	guest := sw.AddGuest(lab.VM{CPUs: 2, NIC: "igb"})
	node := guest.Roced()
	// Attaching the program and binding the sockets each reset the NIC.
	guest.Run("until ping -c3 -i.5 -w2", host.Addr4, "; do sleep .2; done")
	if link := guest.Run("rocectl link show"); !regexp.MustCompile(`zero_copy +on`).MatchString(link) {
		t.Fatalf("no zero-copy:\n%s", link)
	}
	server := host.Start("rocectl perf write_bw")
	server.Expect("(?i)listening|waiting")
	t.Log(guest.Run("rocectl perf write_bw --verify --duration 3s", host.Addr4))
	server.Wait()
	if dropped := node.Counter("send_err"); dropped != 0 {
		t.Errorf("roced dropped %d of its own packets", dropped)
	}
}
