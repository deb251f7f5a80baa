// Package linkmode chooses how a link's packets reach roced. Probe asks what an interface
// reports, and Choose is a pure function of the answer and the link's settings.
package linkmode

import (
	"errors"
	"fmt"
	"slices"
)

// Mode says how packets reach roced.
type Mode string

// The modes.
const (
	Auto    Mode = "auto"
	Native  Mode = "native"
	Generic Mode = "generic"
	Off     Mode = "off" // UDP sockets
)

// Settings are what the operator asked for. An empty one is "auto".
type Settings struct {
	Mode             Mode
	Trains, ZeroCopy string // "auto", "on" or "off"
}

// Plan is one way to serve an interface.
type Plan struct {
	Mode                          Mode
	ZeroCopy, MultiBuffer, Trains bool
}

// Choice is the plans to try, best first. Only trying tells whether the driver, the kernel and roced's privileges allow one.
type Choice struct {
	Plans []Plan
	// Reason says why auto puts sockets first, or is empty if it does not.
	Reason string
}

const (
	// SingleBufferMTU is the largest link MTU that every driver fits in one buffer under XDP.
	SingleBufferMTU = 3000
	// maxZeroCopyBuffers bounds the locked memory that auto spends on filling the NIC's own rings, at 256 MiB.
	maxZeroCopyBuffers = 1 << 16
)

// Choose lists the ways to serve an interface. An error says that the settings cannot work on it.
//
// Auto takes native XDP where that costs the host's other traffic nothing, and sockets elsewhere. Generic
// XDP turns GRO off or copies every packet, so but for a veth it is left for when the sockets' port is taken.
func Choose(f Facts, s Settings) (Choice, error) {
	if s.Mode == "" {
		s.Mode = Auto
	}
	if err := check(f, s); err != nil {
		return Choice{}, err
	}
	native, generic := nativePlans(f, s), genericPlans(f, s)
	// Whether a NIC's own segmentation numbers the IP IDs as the ICRCs assume is not known.
	sockets := []Plan{{Mode: Off, Trains: s.Trains == "on" || s.Trains != "off" && (f.Kind == "veth" || f.CutsInSoftware)}}
	switch reason := againstNative(f); {
	case s.ZeroCopy == "on":
		return Choice{Plans: native[:1]}, nil
	case s.Mode == Native:
		return Choice{Plans: native}, nil
	case s.Mode == Generic:
		return Choice{Plans: generic}, nil
	case s.Mode == Off:
		return Choice{Plans: sockets}, nil
	case !f.Ethernet:
		return Choice{sockets, "the interface is not Ethernet"}, nil
	case f.IPsec:
		return Choice{sockets, ReasonIPsec}, nil
	case f.Kind == "veth" && s.Trains != "off":
		// On a veth the cost is per frame, and only generic XDP sees a train uncut.
		return Choice{Plans: slices.Concat(generic[:1], native, generic[1:], sockets)}, nil
	case f.Kind == "veth":
		return Choice{Plans: slices.Concat(native, generic, sockets)}, nil
	case reason != "":
		return Choice{slices.Concat(sockets, generic), reason}, nil
	}
	return Choice{Plans: slices.Concat(native, sockets, generic)}, nil
}

// ReasonIPsec is why XDP must not serve a link that has Facts.IPsec.
const ReasonIPsec = "an IPsec policy covers the link's RoCE traffic, and XDP would send it in the clear"

func check(f Facts, s Settings) error {
	wantsNative := s.Mode == Native || s.ZeroCopy == "on"
	switch {
	case !slices.Contains([]Mode{Auto, Native, Generic, Off}, s.Mode):
		return fmt.Errorf("XDP mode %q is none of auto, native, generic and off", s.Mode)
	case s.ZeroCopy == "on" && s.Mode != Auto && s.Mode != Native:
		return fmt.Errorf("zero-copy needs native XDP, and xdp-mode is %s; set one of them to auto", s.Mode)
	case s.ZeroCopy == "on" && (!f.Ethernet || !f.mayHave(XDPZeroCopy)):
		return fmt.Errorf("driver %s has no AF_XDP zero-copy; set zero-copy to auto", f.Driver)
	case !f.Ethernet && (s.Mode == Native || s.Mode == Generic):
		return fmt.Errorf("xdp-mode %s needs an Ethernet interface; use auto or off", s.Mode)
	case wantsNative && f.Kind == "bond":
		return errors.New(reasonBond + "; set xdp-mode and zero-copy to auto")
	}
	return nil
}

const reasonBond = "native XDP runs on a bond's ports, from which AF_XDP takes no frames"

// againstNative says why native XDP would not work, or would harm the host's other traffic.
func againstNative(f Facts) string {
	switch {
	case f.Kind == "bond":
		return reasonBond
	case f.Driver == "hv_netvsc": // its virtual function may come at any time
		return "native XDP runs on hv_netvsc's virtual function, from which AF_XDP takes no frames"
	case !f.mayHave(XDPBasic | XDPRedirect):
		return fmt.Sprintf("driver %s offers no native XDP here", f.Driver)
	case f.Driver == "virtio_net" && !f.mayHave(XDPFragments):
		return "virtio_net has no mergeable buffers, without which it may never run an XDP program"
	case len(f.Merging) > 0:
		return fmt.Sprintf("XDP would take %s from the host's TCP traffic", f.Merging[0])
	case f.MTU > SingleBufferMTU && !f.mayHave(XDPFragments):
		return fmt.Sprintf("driver %s has no native XDP for jumbo frames", f.Driver)
	}
	return ""
}

func nativePlans(f Facts, s Settings) (plans []Plan) {
	// Asking for multi-buffer forfeits zero-copy on a driver that cannot do both.
	zeroCopy := Plan{Mode: Native, ZeroCopy: true, MultiBuffer: f.ZeroCopyFragments || f.MTU > SingleBufferMTU, Trains: s.Trains == "on"}
	if s.ZeroCopy == "on" || s.ZeroCopy != "off" && suitsZeroCopy(f) {
		plans = append(plans, zeroCopy)
	}
	return append(plans, copyPlans(f, Native, s.Trains == "on")...)
}

func suitsZeroCopy(f Facts) bool {
	return f.Kind != "veth" && f.mayHave(XDPZeroCopy) &&
		(f.MTU <= SingleBufferMTU || f.ZeroCopyFragments) &&
		f.TXQueues >= f.RXQueues && // drivers bind pairs of queues
		f.RXQueues*f.RXRing <= maxZeroCopyBuffers
}

func genericPlans(f Facts, s Settings) []Plan {
	plans := copyPlans(f, Generic, s.Trains == "on")
	// A kernel with multi-buffer AF_XDP also has UDP segmentation on packet sockets.
	plans[0].Trains = plans[0].Trains || f.Kind == "veth" && s.Trains != "off"
	return plans
}

// copyPlans has a second plan for kernels without multi-buffer AF_XDP.
func copyPlans(f Facts, mode Mode, trains bool) []Plan {
	plans := []Plan{{Mode: mode, MultiBuffer: true, Trains: trains}}
	if f.MTU <= SingleBufferMTU {
		plans = append(plans, Plan{Mode: mode, Trains: trains})
	}
	return plans
}
