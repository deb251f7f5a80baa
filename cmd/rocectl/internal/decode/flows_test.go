package decode

import (
	"fmt"
	"os"
	"testing"

	"github.com/roced/roced/internal/wire"
)

func readRxe(t *testing.T, name string, each func(*Packet) error) {
	file, err := os.Open("../../../../tests/captures/" + name + ".pcap")
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	if _, err := Read(file, each); err != nil {
		t.Fatal(err)
	}
}

func TestFlowsOfRxe(t *testing.T) {
	for name, want := range map[string]string{
		"nak-access-rkey":  "1 packets, 64 bytes, 0 again, 0 NAKs, 0 RNRs, map[WRITE:1]; 1 packets, 0 bytes, 0 again, 1 NAKs, 0 RNRs, map[]; ",
		"nak-rnr-exceeded": "3 packets, 192 bytes, 2 again, 0 NAKs, 0 RNRs, map[SEND:1]; 3 packets, 0 bytes, 0 again, 0 NAKs, 3 RNRs, map[]; ",
		"rc-write-multi":   "3 packets, 3002 bytes, 0 again, 0 NAKs, 0 RNRs, map[WRITE:1]; 1 packets, 0 bytes, 0 again, 0 NAKs, 0 RNRs, map[]; ",
	} {
		flows := Flows{}
		readRxe(t, name, flows.Add)
		var got string
		for _, f := range flows.List() {
			got += fmt.Sprintf("%d packets, %d bytes, %d again, %d NAKs, %d RNRs, %v; ", f.Packets, f.Bytes, f.Repeats, f.NAKs, f.RNRs, f.Messages)
		}
		if got != want {
			t.Errorf("%s has %q, want %q", name, got, want)
		}
	}
}

// The WRITE goes to QP 46, and its NAK to QP 48.
func TestFilterKeepsBothDirections(t *testing.T) {
	for qp, want := range map[wire.QPN]int{46: 2, 48: 2, 47: 0} {
		filter, got := Filter{QPs: []wire.QPN{qp}}, 0
		readRxe(t, "nak-access-rkey", filter.Learn)
		readRxe(t, "nak-access-rkey", func(p *Packet) error {
			if filter.Selects(p) {
				got++
			}
			return nil
		})
		if got != want {
			t.Errorf("QP %d has %d packets, want %d", qp, got, want)
		}
	}
}
