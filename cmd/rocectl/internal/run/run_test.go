package run

import (
	"slices"
	"strings"
	"testing"

	"github.com/roced/roced/internal/admin"
)

var (
	soft     = admin.Link{Name: "rxe_eth0", Netdev: "eth0", Backend: admin.BackendXDP, State: admin.StateActive}
	hard     = admin.Link{Name: "mlx5_0", Netdev: "eth1", Backend: admin.BackendHardware, State: admin.StateActive}
	hardDown = admin.Link{Name: "mlx5_1", Netdev: "eth2", Backend: admin.BackendHardware, State: admin.StateDown}
	absent   = admin.Link{Netdev: "eth3", Backend: admin.BackendNone, State: admin.StateAbsent, Reason: "no such interface"}
)

func TestChooseLink(t *testing.T) {
	for _, c := range []struct {
		name         string
		links        []admin.Link
		wanted, args string
		netdev       string
		note, err    string
	}{
		{name: "software", links: []admin.Link{absent, soft}, netdev: "eth0"},
		{name: "hardware", links: []admin.Link{hard}, netdev: "eth1"},
		{name: "both", links: []admin.Link{soft, hard}, netdev: "eth1", note: "--link eth0"},
		{name: "hardware is down", links: []admin.Link{hardDown, soft}, netdev: "eth0"},
		{name: "by interface", links: []admin.Link{hard, soft}, wanted: "eth0", netdev: "eth0"},
		{name: "by device", links: []admin.Link{soft, hardDown}, wanted: "mlx5_1", netdev: "eth2"},
		{name: "by argument", links: []admin.Link{hard, soft}, args: "-d rxe_eth0 host", netdev: "eth0"},
		{name: "by variable", links: []admin.Link{hard, soft}, args: "-x UCX_NET_DEVICES=rxe_eth0:1", netdev: "eth0"},
		{name: "unknown", links: []admin.Link{soft}, wanted: "eth9", err: `no link "eth9"`},
		{name: "none served", links: []admin.Link{absent}, err: "eth3: no such interface"},
	} {
		t.Run(c.name, func(t *testing.T) {
			link, note, err := chooseLink(c.links, c.wanted, strings.Fields(c.args))
			if (err != nil) != (c.err != "") || err != nil && !strings.Contains(err.Error(), c.err) {
				t.Fatalf("error %v, want %q", err, c.err)
			}
			if link.Netdev != c.netdev || (note == "") != (c.note == "") || !strings.Contains(note, c.note) {
				t.Errorf("chose %q with note %q, want %q with %q", link.Netdev, note, c.netdev, c.note)
			}
		})
	}
}

func TestHardwareGetsNoPreload(t *testing.T) {
	env := []string{"A=1", "LD_PRELOAD=/lib/other.so /opt/" + LibraryName}
	launch, err := Prepare([]string{"true"}, env, []admin.Link{hard}, Options{RunDir: "/run/x"})
	if err != nil {
		t.Fatal(err)
	}
	if want := []string{"A=1", "ROCED_RUN_DIR=/run/x", "LD_PRELOAD=/lib/other.so"}; !slices.Equal(launch.Env, want) {
		t.Errorf("environment %q, want %q", launch.Env, want)
	}
}

func TestMissingLibrarySaysHowToGetIt(t *testing.T) {
	_, err := Prepare([]string{"true"}, nil, []admin.Link{soft}, Options{})
	if err == nil || !strings.Contains(err.Error(), "make -C preload OUT=") {
		t.Errorf("got %v", err)
	}
}
