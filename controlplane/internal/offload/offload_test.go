package offload

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/nldev"
	"github.com/roced/roced/internal/settings"
	"github.com/roced/roced/tests/testnet"
)

// The driver IDs, from enum rdma_driver_id.
const (
	idMLX5   = 1
	idBnxtRE = 6
	idHNS    = 12
	idRxe    = 14
	idSIW    = 18
)

func TestPolicyOnRecordedReplies(t *testing.T) {
	const down, active = 1, 4
	for _, c := range []struct {
		name, mode, device string
		driver             uint32
		protocol           string
		state              uint8
		elsewhere          bool
		want, says         string
	}{
		{"mlx5", "auto", "mlx5_0", idMLX5, "roce", active, false, "hardware", "mlx5_0 (mlx5) has an active RoCE port"},
		{"hns", "auto", "hns_0", idHNS, "roce", active, false, "hardware", "hns_0 (hns)"},
		{"renamed by udev", "require", "rocep1s0f0", idMLX5, "roce", active, false, "hardware", "rocep1s0f0 (mlx5)"},
		{"port down", "auto", "hns_0", idHNS, "roce", down, false, "hardware", "port is down"},
		{"on another link", "auto", "mlx5_0", idMLX5, "roce", active, true, "software", "no kernel RDMA device"},
		{"required, on another link", "require", "mlx5_0", idMLX5, "roce", active, true, "refused", "offload is required"},
		// With enable_roce false, mlx5 keeps a device whose ports carry raw packets only.
		{"RoCE turned off", "auto", "mlx5_0", idMLX5, "", active, false, "software", "has RoCE turned off"},
		{"required, RoCE turned off", "require", "mlx5_0", idMLX5, "", active, false, "refused", "has RoCE turned off"},
		{"off, RoCE turned off", "off", "mlx5_0", idMLX5, "", active, false, "software", "offload is off"},
		{"off on mlx5", "off", "mlx5_0", idMLX5, "roce", active, false, "contested", "enable_roce value false"},
		{"off on hns", "off", "hns_0", idHNS, "roce", active, false, "contested", "hns_0 (hns) still takes UDP 4791"},
		{"InfiniBand port", "auto", "mlx5_0", idMLX5, "ib", active, false, "refused", "not RoCE"},
		{"rxe", "auto", "rxe0", idRxe, "roce", active, false, "refused", "rdma link delete rxe0"},
		{"named like mlx5", "auto", "mlx5_0", idBnxtRE, "roce", active, false, "refused", "add bnxt_re to offload-drivers"},
		{"iWARP", "auto", "siw0", idSIW, "iw", active, false, "software", "siw0 (siw) speaks iWARP"},
		{"required, iWARP", "require", "siw0", idSIW, "iw", active, false, "refused", "siw0 (siw) speaks iWARP"},
		{"ionic", "auto", "ionic_0", 21, "roce", active, false, "refused", "add ionic to offload-drivers"},
		{"off on iWARP", "off", "siw0", idSIW, "iw", active, false, "software", "offload is off"},
	} {
		r := recorded(t)
		r.set(nldev.CmdGetChardev, nldev.DriverID, nl.Uint32Attr(c.driver))
		r.set(nldev.CmdPortGet, nl.RDMA_NLDEV_ATTR_PORT_STATE, []byte{c.state})
		r.set(nldev.CmdPortGet, nldev.NetdevIndex, nl.Uint32Attr(7))
		r.set(nl.RDMA_NLDEV_CMD_GET, nl.RDMA_NLDEV_ATTR_DEV_NAME, nl.ZeroTerminated(c.device))
		r.set(nl.RDMA_NLDEV_CMD_GET, nldev.Protocol, nl.ZeroTerminated(c.protocol))
		if c.protocol == "" {
			r.set(nl.RDMA_NLDEV_CMD_GET, nldev.Protocol, nil)
		}
		ports, err := r.kernel().Ports()
		testnet.Check(t, err)
		carriers := []int{9, 7}
		if c.elsewhere {
			carriers = carriers[:1]
		}
		d, err := Policy{Mode: c.mode, Drivers: []string{"mlx5", "hns"}}.Decide(ports, carriers)
		got := "software"
		switch {
		case err != nil:
			got, d.Reason = "refused", err.Error()
		case d.Port != nil:
			got = "hardware"
		case d.Contested:
			got = "contested"
		}
		if got != c.want || !strings.Contains(d.Reason, c.says) {
			t.Errorf("%s: got %s, %q; want %s, %q", c.name, got, d.Reason, c.want, c.says)
		}
	}
}

func TestBondPrefersItsActivePort(t *testing.T) {
	ports := []Port{
		{Device: "mlx5_0", Driver: "mlx5", Protocol: "roce", Netdev: 1},
		{Device: "mlx5_1", Driver: "mlx5", Protocol: "roce", Netdev: 2, Active: true},
	}
	if d, err := (Policy{Mode: "auto", Drivers: []string{"mlx5"}}).Decide(ports, []int{3, 1, 2}); err != nil || d.Port.Device != "mlx5_1" {
		t.Errorf("got %+v, %v", d, err)
	}
}

func TestDriverNamesMatchTheKernelHeader(t *testing.T) {
	var source strings.Builder
	source.WriteString("#include <rdma/ib_user_ioctl_verbs.h>\n")
	for id, name := range settings.KernelDrivers[:idSIW+1] { // later ones need newer headers
		fmt.Fprintf(&source, "_Static_assert(RDMA_DRIVER_%s == %d, %q);\n", strings.ToUpper(name), id, name)
	}
	file := filepath.Join(t.TempDir(), "ids.c")
	testnet.Check(t, os.WriteFile(file, []byte(source.String()), 0o644))
	testnet.NewHost(t).Run("cc -fsyntax-only", file)
}

func TestKernelWithoutRDMA(t *testing.T) {
	asked := false
	k := Kernel{sysfs: os.DirFS(t.TempDir() + "/none"), execute: func(request) ([][]byte, error) {
		asked = true
		return nil, unix.EPROTONOSUPPORT
	}}
	if ports, err := k.Ports(); ports != nil || err != nil || asked {
		t.Errorf("without ib_core: got %v, %v; netlink asked: %v", ports, err, asked)
	}
	k.sysfs = fstest.MapFS{}
	if ports, err := k.Ports(); ports != nil || err != nil {
		t.Errorf("without RDMA netlink: got %v, %v", ports, err)
	}
}

func TestResourcesAgreeWithIproute2(t *testing.T) {
	data, err := os.ReadFile(listingFile)
	testnet.Check(t, err)
	listing := string(data)
	expect := func(format string, args ...any) {
		if pattern := fmt.Sprintf(format, args...); !regexp.MustCompile(pattern).MatchString(listing) {
			t.Errorf("rdma did not print %q", pattern)
		}
	}
	k := recorded(t).kernel()
	ports, err := k.Ports()
	testnet.Check(t, err)

	qps, err := k.QPs(ports[0])
	testnet.Check(t, err)
	for _, qp := range qps {
		if qp.PID == 0 {
			expect(`lqpn %d type %s state %s sq-psn %d comm \[%s\]`, qp.LQPN, qp.Type, qp.State, qp.SQPSN, qp.Kernel)
		} else {
			expect("lqpn %d rqpn %d type %s state %s rq-psn %d sq-psn %d .* pid %d ", qp.LQPN, qp.RQPN, qp.Type, qp.State, qp.RQPSN, qp.SQPSN, qp.PID)
		}
	}
	ids, err := k.CMIDs(ports[0])
	testnet.Check(t, err)
	for _, id := range ids {
		expect("state %s ps %s pid %d .* src-addr %s dst-addr %s", id.State, id.PortSpace, id.PID, id.Src, id.Dst)
	}
	counters, err := k.Counters(ports[0])
	testnet.Check(t, err)
	for name, value := range counters {
		expect(" %s %d ", name, value)
	}
	usage, err := k.Usage(ports[0])
	testnet.Check(t, err)
	regions := 0
	for _, u := range usage {
		regions += u.MRs
	}
	if len(qps) != 3 || len(ids) != 3 || counters["sent_pkts"] == 0 || regions != strings.Count(listing, " mrlen ") {
		t.Errorf("got %d QPs, %d IDs, %d regions and counters %v", len(qps), len(ids), regions, counters)
	}
}

// mlx5 and hns list each address twice, for RoCE v1 and v2.
func TestGIDsAreRoCEv2Only(t *testing.T) {
	sysfs := fstest.MapFS{}
	const linkLocal, mapped = "fe80:0000:0000:0000:0200:00ff:fe00:0001", "0000:0000:0000:0000:0000:ffff:c000:0201"
	for index, e := range map[int][2]string{0: {linkLocal, "IB/RoCE v1"}, 1: {linkLocal, "RoCE v2"}, 6: {mapped, "IB/RoCE v1"}, 7: {mapped, "RoCE v2"}} {
		for dir, text := range map[string]string{"gids": e[0], "gid_attrs/types": e[1], "gid_attrs/ndevs": "eth0"} {
			sysfs[fmt.Sprintf("mlx5_0/ports/1/%s/%d", dir, index)] = &fstest.MapFile{Data: []byte(text + "\n")}
		}
	}
	want := []GID{{1, netip.MustParseAddr("fe80::200:ff:fe00:1"), "eth0"}, {7, netip.MustParseAddr("192.0.2.1"), "eth0"}}
	if got := (Kernel{sysfs: sysfs}).GIDs(Port{Device: "mlx5_0", Number: 1}); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func FuzzReplies(f *testing.F) {
	for _, messages := range recorded(f) {
		for _, m := range messages {
			f.Add(m)
		}
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		k := Kernel{sysfs: fstest.MapFS{}, execute: func(request) ([][]byte, error) { return [][]byte{message}, nil }}
		_, err1 := k.Ports()
		_, err2 := k.QPs(Port{})
		_, err3 := k.CMIDs(Port{})
		_, err4 := k.Usage(Port{})
		_, err5 := k.Counters(Port{})
		if err1 != nil || err2 != nil || err3 != nil || err4 != nil || err5 != nil {
			t.Error("what cannot be read must be skipped:", err1, err2, err3, err4, err5)
		}
	})
}

func TestAzuresVirtualFunctionIsUsedOnlyOnRequest(t *testing.T) {
	ports := []Port{{Device: "mlx5_an0", Driver: "mlx5", Protocol: "roce", Netdev: 3, Active: true}}
	for mode, hardware := range map[string]bool{"auto": false, "require": true} {
		d, err := Policy{Mode: mode, Drivers: []string{"mlx5"}, Synthetic: true}.Decide(ports, []int{2, 3})
		if err != nil || (d.Port != nil) != hardware || !strings.Contains(d.Reason, "mlx5_an0") {
			t.Errorf("%s: %+v, %v", mode, d, err)
		}
	}
}
