package doctor

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/linkmode"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// serving reports whether the daemon has the interface open.
func (d netdev) serving() bool { return d.served != nil && d.served.Backend != admin.BackendNone }

// choice is what roced would try on the interface.
func (d netdev) choice() (linkmode.Choice, error) {
	return linkmode.Choose(d.Facts, linkmode.Settings{Mode: linkmode.Mode(d.XDPMode), Trains: d.Trains, ZeroCopy: d.ZeroCopy})
}

// wantsXDP reports whether a roced that started now would try XDP first.
func (d netdev) wantsXDP() bool {
	choice, err := d.choice()
	return err == nil && choice.Plans[0].Mode != linkmode.Off && !d.serving()
}

// needsXDP reports whether it could not fall back to sockets.
func (d netdev) needsXDP() bool {
	return d.wantsXDP() && (d.XDPMode == "native" || d.XDPMode == "generic" || d.ZeroCopy == "on")
}

func (d netdev) checkServed(r *report) {
	l := d.served
	switch {
	case l.State == admin.StateFailed:
		r.add(Failure, "link", "remove the cause, then rocectl reload", "roced cannot serve it: %s", l.Reason)
	case l.Problem != "":
		r.add(Failure, "link", "remove the cause; roced finds out by itself once traffic flows", "it cannot carry all its traffic: %s", l.Problem)
	case l.Fallback != "":
		r.add(Warning, "link", "if the link is too slow, remove the cause and restart roced",
			"%s serves it with the %s back end, having fallen back: %s", l.Name, l.Backend, l.Fallback)
	case d.serving():
		r.ok("link", "%s serves it with the %s back end: %s", l.Name, l.Backend, l.Reason)
	}
	if len(l.Faults) > 0 {
		r.add(Warning, "faults", "rocectl fault clear", "faults are injected: %s", strings.Join(l.Faults, " "))
	}
}

func (d netdev) check(r *report, portTaken bool) {
	if d.served != nil {
		d.checkServed(r)
	}
	switch {
	case d.err != nil:
		r.add(Failure, "interface", "name one that ip link lists, and run rocectl doctor in roced's network namespace", "%v", d.err)
		return
	case !d.up:
		r.add(Failure, "interface", fmt.Sprintf("ip link set %s up, and check the cable or the other end", shellWord(d.Interface)), "it is down")
	case len(d.addresses) == 0:
		r.add(Warning, "interface", "ip address add ADDRESS/PREFIX dev "+shellWord(d.Interface), "it has no address of its own but link-local ones")
	default:
		r.ok("interface", "up, with %s", strings.Join(d.addresses, ", "))
	}
	d.checkMTU(r)
	if d.served != nil && d.served.Backend == admin.BackendHardware {
		return
	}
	if len(d.rdmaDevices) > 0 && !d.serving() {
		r.add(Warning, "rdma-device", "roced hands the link to an mlx5 or hns device; remove any other with rdma link delete NAME",
			"the kernel has an RDMA device on it: %s", strings.Join(d.rdmaDevices, ", "))
	}
	if d.Kind == "device" && !d.CutsInSoftware && (d.Trains == "on" || d.serving() && d.served.Trains) {
		r.add(Warning, "trains", fmt.Sprintf("if transfers fail, ethtool -K %s tx-udp-segmentation off", shellWord(d.Interface)),
			"the NIC cuts trains itself, and not every NIC makes valid RoCE packets of them")
	}
	if d.XDPMode != "off" {
		d.checkMode(r)
		d.checkXDP(r, portTaken)
	}
}

func (d netdev) checkMTU(r *report) {
	const smallest, usual = 256, 1024
	path := rdma.PathMTU(d.MTU).Bytes()
	if d.serving() && d.served.ActiveMTU > 0 {
		path = d.served.ActiveMTU
	}
	remedy := fmt.Sprintf("ip link set %s mtu 1500", shellWord(d.Interface))
	switch {
	case path < smallest:
		r.add(Failure, "mtu", remedy, "%d is too small for RoCE", d.MTU)
	case path < usual:
		r.add(Warning, "mtu", remedy, "%d gives RoCE MTU %d, and most peers use %d", d.MTU, path, usual)
	case path < wire.MaxPathMTU:
		r.ok("mtu", "%d gives RoCE MTU %d; 4200 along the whole path would give %d", d.MTU, path, wire.MaxPathMTU)
	default:
		r.ok("mtu", "%d gives RoCE MTU %d", d.MTU, path)
	}
}

func (d netdev) checkMode(r *report) {
	native := d.Has(linkmode.XDPBasic | linkmode.XDPRedirect)
	switch choice, err := d.choice(); {
	case d.serving():
		r.ok("xdp-mode", "driver %s, in %s mode", d.Driver, d.served.XDPMode)
	case err != nil:
		cause, remedy, _ := strings.Cut(err.Error(), "; ")
		r.add(Failure, "xdp-mode", cmp.Or(remedy, "set xdp-mode to auto"), "%s", cause)
	case choice.Reason != "":
		r.ok("xdp-mode", "auto picks sockets: %s", choice.Reason)
	case d.XDPMode == "generic" && d.Kind != "veth":
		r.add(Warning, "xdp-mode", "set xdp-mode to auto", "generic XDP slows the interface's other traffic, by turning off GRO or copying it")
	case !d.XDPKnown:
		r.ok("xdp-mode", "this kernel does not tell what driver %s supports; roced finds out when it attaches", d.Driver)
	case !native && d.XDPMode == "native":
		r.add(Failure, "xdp-mode", "set xdp-mode to auto", "xdp-mode is native, which driver %s lacks", d.Driver)
	case choice.Plans[0].ZeroCopy:
		r.ok("xdp-mode", "driver %s has native XDP; roced will try it with zero-copy", d.Driver)
	default:
		r.ok("xdp-mode", "driver %s has native XDP; roced will try %s mode, without zero-copy", d.Driver, choice.Plans[0].Mode)
	}
}

// checkXDP looks at what matters only while XDP serves the interface.
func (d netdev) checkXDP(r *report, portTaken bool) {
	if !d.wantsXDP() && (!d.serving() || d.served.Backend != admin.BackendXDP) {
		return
	}
	if d.xdpProgram != "" && !d.serving() {
		status, outcome := Warning, ", so roced will use sockets"
		if d.needsXDP() || portTaken {
			status, outcome = Failure, ""
		}
		r.add(status, "xdp-program", fmt.Sprintf("stop its owner (bpftool net and bpftool link show it), run ip link set %s xdp off, or %s", shellWord(d.Interface), withoutXDP),
			"another XDP program (%s) is attached%s", d.xdpProgram, outcome)
	}
	if d.IPsec {
		r.add(Warning, "ipsec", "set xdp-mode and zero-copy to auto", "%s", linkmode.ReasonIPsec)
	}
	if d.arpRival != "" {
		r.add(Warning, "subnet", "sysctl -w net.ipv4.conf.all.arp_ignore=1",
			"%s is in the same subnet and answers ARP for this interface, so peers may send there, past XDP", d.arpRival)
	}
	const many = 16
	if d.queues > many {
		r.add(Warning, "queues", fmt.Sprintf("if memory is short, ethtool -L %s combined %d", shellWord(d.Interface), many),
			"each of its %d RX queues gets an AF_XDP socket and locked memory", d.queues)
	} else {
		r.ok("queues", "RX queues: %d", d.queues)
	}
}

// shellWord quotes an interface's name for a remedy that will be pasted into a shell.
func shellWord(s string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-@"
	if strings.Trim(s, plain) == "" {
		return s
	}
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
}
