package ucm

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/cm"
	"github.com/roced/roced/internal/abi"
)

// What an ID tells of its addresses and its path: all at once for QUERY_ROUTE, and in parts for QUERY.

const (
	noDeviceIndex = 0xffffffff

	// In a path record.
	exactly     = 2 // the selector of a value that is no bound
	selectorBit = 6
	rate10G     = 3
	reversible  = 0x80
)

var defaultPKey = [2]byte{0xff, 0xff}

func bigEndian(n uint64) (b [8]byte) {
	binary.BigEndian.PutUint64(b[:], n)
	return b
}

func (id *id) hasPath() bool { return id.state == routeResolved || id.state == connecting }

// lifeTime is a packet's, as a path record has it: half of the ACK timeout.
func lifeTime(path cm.Service) uint8 { return max(path.ACKTimeout, 1) - 1 }

func (ch *Channel) queryRoute(cmd *abi.UCMIDCmd) (any, error) {
	id, err := ch.findLive(cmd.ID)
	if err != nil {
		return nil, err
	}
	resp := &abi.UCMRouteResp{Src: sockaddr(id.local, id.index), Dst: sockaddr(id.remote, id.index), DeviceIndex: noDeviceIndex}
	if id.link == nil {
		return resp, nil
	}
	resp.NodeGUID, resp.Port, resp.DeviceIndex = bigEndian(id.link.config.GUID), 1, id.link.config.DeviceIndex()
	service, p := id.path(), &resp.Paths[0]
	p.SGID, p.DGID, p.PKey = service.Local.As16(), service.Remote.As16(), defaultPKey
	if id.hasPath() {
		resp.NumPaths = 1
		binary.BigEndian.PutUint32(p.FlowLabel[:], service.FlowLabel)
		p.Reversible, p.NumbPath, p.HopLimit, p.TrafficClass = 1, 1, cm.HopLimit, service.TrafficClass
		p.MTUSelector, p.MTU = exactly, uint32(service.MTU)
		p.RateSelector, p.Rate = exactly, rate10G
		p.PacketLifeTimeSelector, p.PacketLifeTime = exactly, lifeTime(service)
	}
	return resp, nil
}

func (ch *Channel) query(body []byte, room int) (any, error) {
	var cmd abi.UCMIDCmd
	if err := decode(body, &cmd); err != nil {
		return nil, err
	}
	id, err := ch.findLive(cmd.ID)
	if err != nil {
		return nil, err
	}
	oldestAddrResp := binary.Size(abi.UCMAddrResp{}) - 8 // without the device's index
	switch cmd.Arg {
	case abi.UCMQueryAddr:
		return id.addresses(), checkRoom(abi.UCMQuery, room, oldestAddrResp)
	case abi.UCMQueryGID:
		return id.gids(), checkRoom(abi.UCMQuery, room, oldestAddrResp)
	case abi.UCMQueryPath:
		return id.paths(room), nil
	case abi.UCMQueryIBService:
		return nil, abi.Errorf(unix.ENODATA, noSubnetAdministrator)
	}
	return nil, abi.Errorf(unix.ENOSYS, "rdma_cm has no query %d", cmd.Arg)
}

// addrResp describes the ID's device, and two sockaddrs.
func (id *id) addrResp(src, dst any) *abi.UCMAddrResp {
	resp := &abi.UCMAddrResp{Src: abi.NewUCMStorage(src), Dst: abi.NewUCMStorage(dst), DeviceIndex: noDeviceIndex}
	resp.SrcSize, resp.DstSize = resp.Src.Size(), resp.Dst.Size()
	if id.link != nil {
		resp.NodeGUID, resp.Port, resp.PKey = bigEndian(id.link.config.GUID), 1, defaultPKey
		resp.DeviceIndex = id.link.config.DeviceIndex()
	}
	return resp
}

func (id *id) addresses() *abi.UCMAddrResp {
	if id.state == boundToIB {
		return id.gids()
	}
	src, dst := sockaddr(id.local, id.index), sockaddr(id.remote, id.index)
	dst.Family = src.Family // from the moment of binding
	return id.addrResp(&src, &dst)
}

func (id *id) gids() *abi.UCMAddrResp {
	end := func(gid netip.Addr, port uint16) *abi.UCMSockaddrIB {
		a := &abi.UCMSockaddrIB{Family: unix.AF_IB, GID: gid.As16(), ServiceID: bigEndian(cm.ServiceID(id.space, port))}
		if id.link != nil {
			a.PKey = defaultPKey
		}
		return a
	}
	return id.addrResp(end(id.service.Local, id.local.Port()), end(id.service.Remote, id.remote.Port()))
}

func (id *id) paths(room int) any {
	if !id.hasPath() {
		return &abi.UCMPathResp{}
	}
	path, count := id.path(), &abi.UCMPathResp{NumPaths: 1}
	p := &abi.UCMPathData{
		Flags: abi.UCMPathPrimary, ServiceID: bigEndian(path.ID), DGID: path.Remote.As16(), SGID: path.Local.As16(),
		TrafficClass: path.TrafficClass, PathCount: reversible, PKey: defaultPKey,
		MTU: exactly<<selectorBit | path.MTU, Rate: exactly<<selectorBit | rate10G, PacketLifeTime: exactly<<selectorBit | lifeTime(path),
	}
	binary.BigEndian.PutUint32(p.FlowLabelHopLimit[:], path.FlowLabel<<8|cm.HopLimit)
	if room < binary.Size(count)+binary.Size(p) {
		return count
	}
	return []any{count, p}
}
