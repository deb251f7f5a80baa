package doctor

import (
	"fmt"
	"strings"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/wire"
)

// serving reports whether the daemon has the interface open.
func (d netdev) serving() bool { return d.served != nil && d.served.Backend != admin.BackendNone }

func (d netdev) needsXDP() bool { return d.XDPMode != "off" && !d.serving() }

func (d netdev) check(r *report) {
	if d.served != nil {
		if d.served.State == admin.StateFailed {
			r.add(Failure, "link", "remove the cause, then rocectl reload", "roced cannot serve it: %s", d.served.Reason)
		} else if d.serving() {
			r.ok("link", "%s serves it with the %s back end: %s", d.served.Name, d.served.Backend, d.served.Reason)
		}
		if len(d.served.Faults) > 0 {
			r.add(Warning, "faults", "rocectl fault clear", "faults are injected: %s", strings.Join(d.served.Faults, " "))
		}
	}
	switch {
	case d.err != nil:
		r.add(Failure, "interface", "name one that ip link lists, and run rocectl doctor in roced's network namespace", "%v", d.err)
		return
	case !d.ethernet && d.XDPMode != "off":
		r.add(Failure, "interface", "use an Ethernet interface, or "+withoutXDP, "it is not Ethernet")
		return
	case !d.up:
		r.add(Failure, "interface", fmt.Sprintf("ip link set %s up, and check the cable or the other end", shellWord(d.Netdev)), "it is down")
	case len(d.addresses) == 0:
		r.add(Warning, "interface", "ip address add ADDRESS/PREFIX dev "+shellWord(d.Netdev), "it has no address of its own but link-local ones")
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
	if d.XDPMode != "off" {
		d.checkXDP(r)
	}
}

// overhead is what a packet adds to its payload: IPv6, UDP, the headers of a WRITE with immediate and the ICRC.
var overhead = wire.IPv6Len + wire.UDPLen + wire.OpWriteOnlyImm.Info().HeaderLen + wire.ICRCLen

func (d netdev) checkMTU(r *report) {
	const smallest, usual = 256, 1024
	path := wire.MaxPathMTU
	for path >= smallest && path+overhead > d.mtu {
		path /= 2
	}
	if d.serving() && d.served.ActiveMTU > 0 {
		path = d.served.ActiveMTU
	}
	remedy := fmt.Sprintf("ip link set %s mtu 1500", shellWord(d.Netdev))
	switch {
	case path < smallest:
		r.add(Failure, "mtu", remedy, "%d is too small for RoCE", d.mtu)
	case path < usual:
		r.add(Warning, "mtu", remedy, "%d gives RoCE MTU %d, and most peers use %d", d.mtu, path, usual)
	case path < wire.MaxPathMTU:
		r.ok("mtu", "%d gives RoCE MTU %d; 4200 along the whole path would give %d", d.mtu, path, wire.MaxPathMTU)
	default:
		r.ok("mtu", "%d gives RoCE MTU %d", d.mtu, path)
	}
}

// Bits of enum netdev_xdp_act in linux/netdev.h.
const (
	xdpBasic    = 1 << 0
	xdpRedirect = 1 << 1
	xdpZeroCopy = 1 << 3
)

func (d netdev) checkXDP(r *report) {
	if d.xdpProgram != "" && !d.serving() {
		r.add(Failure, "xdp-program", fmt.Sprintf("stop its owner (bpftool net and bpftool link show it), run ip link set %s xdp off, or %s", shellWord(d.Netdev), withoutXDP),
			"another XDP program (%s) is attached", d.xdpProgram)
	}
	native := d.xdpFeatures&(xdpBasic|xdpRedirect) == xdpBasic|xdpRedirect
	switch {
	case d.serving():
		r.ok("xdp-mode", "driver %s, in %s mode", d.driver, d.served.XDPMode)
	case !d.xdpKnown:
		r.ok("xdp-mode", "this kernel does not tell what driver %s supports; roced finds out when it attaches", d.driver)
	case native && d.xdpFeatures&xdpZeroCopy != 0:
		r.ok("xdp-mode", "driver %s has native XDP with zero-copy", d.driver)
	case native:
		r.ok("xdp-mode", "driver %s has native XDP, in copy mode", d.driver)
	case d.XDPMode == "native":
		r.add(Failure, "xdp-mode", "set xdp-mode to auto", "xdp-mode is native, which driver %s lacks", d.driver)
	default:
		r.add(Warning, "xdp-mode", "use the physical interface below it, if there is one, or compare the speed of --xdp-mode off",
			"driver %s has no native XDP; generic XDP works, but turns off the interface's GRO", d.driver)
	}
	const many = 16
	if d.queues > many {
		r.add(Warning, "queues", fmt.Sprintf("if memory is short, ethtool -L %s combined %d", shellWord(d.Netdev), many),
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
