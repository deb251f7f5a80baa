package uverbs

import (
	"encoding/json"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/session"
	"github.com/roced/roced/internal/abi"
)

// listing is a connection that only asks about devices.
type listing struct {
	server *Server
	conn   *session.Session
}

func (listing) Close() {}

// Command also serves the commands that wait for a link's updates, which a context must not.
func (f listing) Command(call *session.Call) ([]byte, error) {
	req, err := abi.ParseCommand(call.Msg)
	if err != nil {
		return nil, err
	}
	switch req.Command {
	case abi.CmdNetlink:
		return f.netlink(req.Body)
	case abi.CmdUnacknowledged:
		return nil, f.server.noteUnacknowledged(&f.conn.Peer, req.Body)
	case abi.CmdRefreshCounters:
		return nil, f.server.refreshCounters()
	}
	return f.run(req)
}

func (f listing) run(req abi.Request) ([]byte, error) {
	switch req.Command {
	case abi.CmdListDevices:
		return json.Marshal(f.server.linkNames())
	case abi.CmdDescribeDevice:
		var cmd abi.DescribeDeviceCmd
		if err := abi.Unmarshal(req.Body, &cmd); err != nil {
			return nil, err
		}
		l, err := f.server.findLink(unix.ByteSliceToString(cmd.Device[:]))
		if err != nil {
			return nil, err
		}
		port := l.currentPort()
		return json.Marshal(abi.DeviceInfo{
			Name: l.config.Name, Netdev: l.config.Netdev, Hardware: l.config.Device == nil, GUID: l.config.GUID,
			Active: port.Active, MTU: port.MTU.Bytes(), GIDs: port.GIDs,
		})
	}
	return nil, abi.Errorf(unix.EOPNOTSUPP, "roced does not support command %#x", uint32(req.Command))
}
