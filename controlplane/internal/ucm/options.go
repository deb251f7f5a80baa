package ucm

import (
	"encoding/binary"
	"slices"

	"golang.org/x/sys/unix"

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
	p, found := primaryPath(records)
	if !found {
		return abi.Errorf(unix.EINVAL, "%d bytes are not a list of path records with a primary one for both directions", len(records))
	}
	if id.state != addrResolved {
		return id.wrongState("set a path")
	}
	const valueMask, flowLabelMask = 1<<selectorBit - 1, 1<<20 - 1
	s, mtu := &id.service, p.MTU&valueMask
	if p.SGID != s.Local.As16() || p.DGID != s.Remote.As16() {
		return abi.Errorf(unix.EINVAL, "the path's GIDs must be the resolved addresses, %v and %v", s.Local, s.Remote)
	}
	if mtu == 0 || mtu > s.MTU {
		return abi.Errorf(unix.EINVAL, "the path's MTU must be 256 to %d bytes", rdma.MTU(s.MTU).Bytes())
	}
	s.MTU, s.TrafficClass, s.ACKTimeout = mtu, p.TrafficClass, min(p.PacketLifeTime&valueMask+1, maxACKTimeout)
	s.FlowLabel = binary.BigEndian.Uint32(p.FlowLabelHopLimit[:]) >> 8 & flowLabelMask
	id.state = routeResolved
	id.postStatus(rdma.CMRouteResolved, 0)
	return nil
}

func primaryPath(records []byte) (p abi.UCMPathData, found bool) {
	size := binary.Size(p)
	if len(records)%size != 0 {
		return p, false
	}
	for record := range slices.Chunk(records, size) {
		if abi.Unmarshal(record, &p) == nil && p.Flags == abi.UCMPathPrimary {
			return p, true
		}
	}
	return p, false
}
