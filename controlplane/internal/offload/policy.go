package offload

import (
	"fmt"
	"slices"
	"strings"
)

// Policy says when a kernel RDMA device may own a link.
type Policy struct {
	Mode    string // "auto", "require" or "off"
	Drivers []string
	// Synthetic says that the link is an hv_netvsc, as on Azure, whose virtual function comes and goes.
	Synthetic bool
}

// Decision is who serves a link, and why.
type Decision struct {
	Port   *Port // nil: roced's own engine
	Reason string
	// Contested is set when roced serves a link whose RoCE packets a kernel
	// device may take first. Reason then says what to change.
	Contested bool
}

// Decide applies the policy to a link. carriers are the interfaces on which a
// device would see the link's traffic. An error means that nobody may serve it.
func (p Policy) Decide(ports []Port, carriers []int) (Decision, error) {
	var listed, foreign, rawOnly, iWARP *Port
	for _, port := range ports {
		switch {
		case !slices.Contains(carriers, port.Netdev):
		case port.Protocol == "": // what mlx5 leaves when RoCE is turned off
			rawOnly = &port
		case port.Protocol == "iw": // runs over TCP, and leaves UDP 4791 alone
			iWARP = &port
		case port.Protocol != "roce" || !slices.Contains(p.Drivers, port.Driver):
			foreign = &port
		case listed == nil || port.Active && !listed.Active:
			listed = &port
		}
	}
	drivers := strings.Join(p.Drivers, ",")

	if p.Mode == "off" {
		for _, port := range []*Port{listed, foreign} {
			if port != nil && port.Protocol == "roce" {
				return Decision{Reason: fmt.Sprintf("offload is off, but %s still takes UDP 4791; %s", port, port.remedy()), Contested: true}, nil
			}
		}
		return Decision{Reason: "offload is off"}, nil
	}

	switch {
	case foreign != nil && foreign.Protocol == "roce":
		return Decision{}, fmt.Errorf("kernel RDMA device %s is on this link, and offload-drivers is %q; add %s to offload-drivers, or set offload to off, or %s",
			foreign, drivers, foreign.Driver, foreign.remedy())
	case foreign != nil:
		return Decision{}, fmt.Errorf("kernel RDMA device %s is on this link, and its protocol is %q, not RoCE; remove it, or set offload to off", foreign, foreign.Protocol)
	case listed != nil && p.Synthetic && p.Mode == "auto":
		return Decision{Reason: fmt.Sprintf("%s is only the link's virtual function; if the network carries its RoCE, set offload to require", listed)}, nil
	case listed != nil && listed.Active:
		return Decision{Port: listed, Reason: fmt.Sprintf("%s has an active RoCE port", listed)}, nil
	case listed != nil:
		// The NIC would take the packets as soon as the port came up, so the link stays its own.
		return Decision{Port: listed, Reason: fmt.Sprintf("%s owns the link, and its port is down", listed)}, nil
	}

	reason := "no kernel RDMA device is on this link"
	if rawOnly != nil {
		reason = fmt.Sprintf("%s has RoCE turned off", rawOnly)
	} else if iWARP != nil {
		reason = fmt.Sprintf("%s speaks iWARP, not RoCE", iWARP)
	}
	if p.Mode == "require" {
		return Decision{}, fmt.Errorf("offload is required, but %s; load the NIC's RDMA driver (%s) with RoCE on, or set offload to auto", reason, drivers)
	}
	return Decision{Reason: reason}, nil
}

// String names the port's device and driver.
func (p *Port) String() string { return fmt.Sprintf("%s (%s)", p.Device, p.Driver) }

// remedy says how to stop the device from taking RoCE packets.
func (p *Port) remedy() string {
	switch p.Driver {
	case "mlx5":
		return "run 'devlink dev param set pci/ADDR name enable_roce value false cmode driverinit' and 'devlink dev reload pci/ADDR'"
	case "rxe":
		return fmt.Sprintf("run 'rdma link delete %s'", p.Device)
	case "hns":
		return "unload its driver with 'modprobe -r hns_roce_hw_v2'"
	}
	return "unload its driver, or turn RoCE off on the NIC"
}
