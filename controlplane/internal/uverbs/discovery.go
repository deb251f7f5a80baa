package uverbs

import (
	"math"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

// newIndex returns a device index that no earlier roced has given out either. librdmacm
// tells by the index that a device is a new one, and opens it in place of the one that has gone.
// Server.mu must be held.
func (s *Server) newIndex() uint32 {
	var uptime unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &uptime) // every kernel has the clock
	s.lastIndex = max(s.lastIndex+1, time.Duration(uptime.Nano()).Milliseconds())
	return uint32(s.lastIndex & math.MaxInt32)
}

// DeviceIndex returns the index by which RDMA netlink and rdma_cm name a device, or all ones if there is no such device.
func (s *Server) DeviceIndex(name string) uint32 {
	s.mu.Lock()
	defer s.mu.Unlock()
	if l := s.links[name]; l != nil {
		return l.index
	}
	return math.MaxUint32
}

func (c *context) queryGIDs(r abi.Request) ([]byte, error) {
	const roceV2 = 2
	var cmd abi.QueryGIDsCmd
	if err := abi.Unmarshal(r.Body, &cmd); err != nil {
		return nil, err
	}
	if cmd.Port != portNumber || cmd.First >= GIDTableLen {
		return nil, abi.Errorf(unix.EINVAL, "there is no GID %d of port %d; port %d has %d", cmd.First, cmd.Port, portNumber, GIDTableLen)
	}
	var entries []any
	for _, gid := range c.link.currentPort().GIDs {
		if index := uint32(gid.Index); index >= cmd.First && index-cmd.First < cmd.Count {
			entries = append(entries, &abi.GIDEntry{GID: gid.Addr.As16(), GIDIndex: index, PortNum: portNumber, GIDType: roceV2, Netdev: uint32(gid.Ifindex)})
		}
	}
	return abi.Marshal(entries...), nil
}
