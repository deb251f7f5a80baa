package ucm

import (
	"encoding/binary"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/cm"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
)

const maxACKTimeout = 31

// options are what SET_OPTION sets. A passive ID takes its listener's.
type options struct {
	tos, ackTimeout       uint8
	hasTOS, hasACKTimeout bool
	reuseAddr, afOnly     bool
}

func (ch *Channel) setOption(body []byte, _ int) (any, error) {
	var cmd abi.UCMOptionCmd
	if err := decode(body, &cmd); err != nil {
		return nil, err
	}
	id, err := ch.findFor("rdma_set_option", cmd.ID)
	if err != nil {
		return nil, err
	}
	value := body[binary.Size(cmd):]
	if uint64(len(value)) < uint64(cmd.Length) {
		return nil, abi.Errorf(unix.EINVAL, "an option announces %d bytes and has %d", cmd.Length, len(value))
	}
	value = value[:cmd.Length]
	switch {
	case cmd.Level == abi.UCMLevelID && cmd.Name <= abi.UCMOptionACKTimeout:
		return nil, id.setOption(cmd.Name, value)
	case cmd.Level == abi.UCMLevelIB && cmd.Name == abi.UCMOptionPath:
		return nil, id.setPath(value)
	}
	return nil, abi.Errorf(unix.ENOSYS, "rdma_cm has no option %d of level %d", cmd.Name, cmd.Level)
}

func (id *id) setOption(name uint32, value []byte) error {
	size := 1
	if name == abi.UCMOptionReuseAddr || name == abi.UCMOptionAFOnly {
		size = 4
	}
	if len(value) != size {
		return abi.Errorf(unix.EINVAL, "option %d takes %d bytes, not %d", name, size, len(value))
	}
	switch name {
	case abi.UCMOptionTOS:
		id.tos, id.hasTOS = value[0], true
	case abi.UCMOptionACKTimeout:
		if !id.qpType.Reliable() || value[0] > maxACKTimeout {
			return abi.Errorf(unix.EINVAL, "an ACK timeout is 0 to %d, and for RC and XRC only", maxACKTimeout)
		}
		id.ackTimeout, id.hasACKTimeout = value[0], true
	case abi.UCMOptionReuseAddr:
		reuse := binary.NativeEndian.Uint32(value) != 0
		if id.state == listening || !reuse && id.state != idle {
			return id.wrongState("change address reuse")
		}
		id.reuseAddr = reuse
	case abi.UCMOptionAFOnly:
		if id.state > bound {
			return id.wrongState("restrict the address family")
		}
		id.afOnly = binary.NativeEndian.Uint32(value) != 0
	}
	return nil
}

// setPath takes the program's own path records in place of RESOLVE_ROUTE.
func (id *id) setPath(records []byte) error {
	if p, found := findPath(records, abi.UCMPathAlternate); found && id.state == connecting {
		return id.setAlternate(p)
	}
	p, found := findPath(records, abi.UCMPathPrimary)
	if !found {
		return abi.Errorf(unix.EINVAL, "%d bytes are not a list of path records with a primary one for both directions", len(records))
	}
	if id.state != addrResolved {
		return id.wrongState("set a path")
	}
	s, mtu := &id.service, p.MTU&valueMask
	if p.SGID != s.Local.As16() || p.DGID != s.Remote.As16() {
		return abi.Errorf(unix.EINVAL, "the path's GIDs must be the resolved addresses, %v and %v", s.Local, s.Remote)
	}
	if mtu == 0 || mtu > s.MTU {
		return abi.Errorf(unix.EINVAL, "the path's MTU must be 256 to %d bytes", rdma.MTU(s.MTU).Bytes())
	}
	path := pathOf(p)
	s.MTU, s.TrafficClass, s.ACKTimeout, s.FlowLabel = mtu, path.TrafficClass, path.ACKTimeout, path.FlowLabel
	id.state = routeResolved
	id.postStatus(rdma.CMRouteResolved, 0)
	return nil
}

const valueMask, flowLabelMask = 1<<selectorBit - 1, 1<<20 - 1

func pathOf(p abi.UCMPathData) cm.Alternate {
	return cm.Alternate{
		Endpoints:    cm.Endpoints{Local: rdma.GID(p.SGID).Addr(), Remote: rdma.GID(p.DGID).Addr()},
		FlowLabel:    binary.BigEndian.Uint32(p.FlowLabelHopLimit[:]) >> 8 & flowLabelMask,
		TrafficClass: p.TrafficClass, ACKTimeout: min(p.PacketLifeTime&valueMask+1, maxACKTimeout),
	}
}

func (id *id) setAlternate(p abi.UCMPathData) error {
	path := pathOf(p)
	if _, ours := id.link.address(path.Local, 0); !ours || path.Local.Is4() != path.Remote.Is4() || path.Remote.IsMulticast() || path.Remote.IsUnspecified() {
		return abi.Errorf(unix.EINVAL, "an alternate path must lead from an address of %s to one host's, of the same IP version", id.link.config.Name)
	}
	return id.explain(id.conn.SetAlternate(time.Now(), path), "set an alternate path", 0, 0)
}

func findPath(records []byte, flags uint32) (p abi.UCMPathData, found bool) {
	size := binary.Size(p)
	if len(records)%size != 0 {
		return p, false
	}
	for record := range slices.Chunk(records, size) {
		if abi.Unmarshal(record, &p) == nil && p.Flags == flags {
			return p, true
		}
	}
	return p, false
}
