package offload

import (
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/nldev"
	"github.com/roced/roced/internal/abi"
)

// The kernel's enums, spelt as iproute2's rdma spells them.
var (
	qpTypes    = []string{"SMI", "GSI", "RC", "UC", "UD", "RAW_IPV6", "RAW_ETHERTYPE", 8: "RAW_PACKET", "XRC_INI", "XRC_TGT", 0xff: "DRIVER"}
	qpStates   = []string{"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"}
	portSpaces = []string{0x002: "IPoIB", 0x106: "TCP", 0x111: "UDP", 0x13f: "IB"}
	cmStates   = []string{
		"IDLE", "ADDR_QUERY", "ADDR_RESOLVED", "ROUTE_QUERY", "ROUTE_RESOLVED", "CONNECT",
		"DISCONNECT", "ADDR_BOUND", "LISTEN", "DEVICE_REMOVAL", "DESTROYING",
	}
)

// Owner is a process, or a part of the kernel.
type Owner struct {
	PID    int
	Kernel string // such as "ib_core", if PID is 0
}

func ownerOf(a nldev.Attrs) Owner { return Owner{int(a.Uint(nldev.PID)), a.Text(nldev.KernelName)} }

// QP is a queue pair of a kernel device.
type QP struct {
	Owner
	LQPN, RQPN, SQPSN, RQPSN uint32
	Type, State              string
}

// CMID is an ID of the kernel's connection manager.
type CMID struct {
	Owner
	LQPN             uint32
	State, PortSpace string
	Src, Dst         netip.AddrPort
}

// Usage is what one owner holds on a device.
type Usage struct {
	Contexts, PDs, CQs, QPs, SRQs, MRs, CMIDs int
	RegionBytes                               uint64
}

func (k Kernel) list(p Port, port uint32, command int, table uint16) ([]nldev.Attrs, error) {
	messages, err := k.execute(request{command: command, dump: true, device: &p.Index, port: port})
	if err != nil {
		return nil, fmt.Errorf("listing the resources of %s: %w", p.Device, err)
	}
	return nldev.Entries(messages, table), nil
}

// QPs lists p's queue pairs.
func (k Kernel) QPs(p Port) ([]QP, error) {
	list, err := k.list(p, p.Number, nldev.CmdQPGet, nldev.QPs)
	qps := make([]QP, len(list))
	for i, a := range list {
		qps[i] = QP{
			Owner: ownerOf(a), Type: nameOf(qpTypes, a.Uint(nldev.Type)), State: nameOf(qpStates, a.Uint(nldev.State)),
			LQPN: uint32(a.Uint(nldev.LQPN)), RQPN: uint32(a.Uint(nldev.RQPN)),
			SQPSN: uint32(a.Uint(nldev.SQPSN)), RQPSN: uint32(a.Uint(nldev.RQPSN)),
		}
	}
	return qps, err
}

// CMIDs lists the listeners and connections on p's device. The kernel puts a
// wildcard listener on no port, so the request names none.
func (k Kernel) CMIDs(p Port) ([]CMID, error) {
	list, err := k.list(p, 0, nldev.CmdCMIDGet, nldev.CMIDs)
	ids := make([]CMID, len(list))
	for i, a := range list {
		ids[i] = CMID{
			Owner: ownerOf(a), LQPN: uint32(a.Uint(nldev.LQPN)),
			State: nameOf(cmStates, a.Uint(nldev.State)), PortSpace: nameOf(portSpaces, a.Uint(nldev.PortSpace)),
			Src: sockaddr(a[nldev.SrcAddr]), Dst: sockaddr(a[nldev.DstAddr]),
		}
	}
	return ids, err
}

// sockaddr reads a struct sockaddr_storage.
func sockaddr(b []byte) netip.AddrPort {
	var a abi.UCMSockaddr
	_ = abi.Unmarshal(b, &a) // one that is too short has no family
	a.Scope = 0
	return a.AddrPort()
}

// Usage counts the objects on p's device by owner.
func (k Kernel) Usage(p Port) (map[Owner]*Usage, error) {
	usage := map[Owner]*Usage{}
	for _, kind := range []struct {
		command int
		table   uint16
		count   func(*Usage)
	}{
		{nldev.CmdContextGet, nldev.Contexts, func(u *Usage) { u.Contexts++ }},
		{nldev.CmdPDGet, nldev.PDs, func(u *Usage) { u.PDs++ }},
		{nldev.CmdCQGet, nldev.CQs, func(u *Usage) { u.CQs++ }},
		{nldev.CmdQPGet, nldev.QPs, func(u *Usage) { u.QPs++ }},
		{nldev.CmdSRQGet, nldev.SRQs, func(u *Usage) { u.SRQs++ }},
		{nldev.CmdMRGet, nldev.MRs, func(u *Usage) { u.MRs++ }},
		{nldev.CmdCMIDGet, nldev.CMIDs, func(u *Usage) { u.CMIDs++ }},
	} {
		list, err := k.list(p, 0, kind.command, kind.table)
		if err != nil && !errors.Is(err, unix.EINVAL) { // a kind that this kernel does not list
			return nil, err
		}
		for _, a := range list {
			u := usage[ownerOf(a)]
			if u == nil {
				u = new(Usage)
				usage[ownerOf(a)] = u
			}
			kind.count(u)
			u.RegionBytes += a.Uint(nldev.MRLength)
		}
	}
	return usage, nil
}
