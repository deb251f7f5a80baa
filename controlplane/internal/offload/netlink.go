// Package offload finds the kernel's RDMA devices over RDMA netlink, decides
// whether one of them owns a link, and reports what such a device holds.
package offload

import (
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/nldev"
)

// request is one RDMA netlink request.
type request struct {
	command int
	dump    bool
	device  *uint32
	port    uint32 // 0: none
}

func execute(r request) ([][]byte, error) {
	flags := 0
	if r.dump {
		flags = unix.NLM_F_DUMP
	}
	req := nl.NewNetlinkRequest(nl.RDMA_NL_NLDEV<<nl.RDMA_NL_GET_CLIENT_SHIFT|r.command, flags)
	if r.device != nil {
		req.AddData(nl.NewRtAttr(nl.RDMA_NLDEV_ATTR_DEV_INDEX, nl.Uint32Attr(*r.device)))
	}
	if r.port != 0 {
		req.AddData(nl.NewRtAttr(nl.RDMA_NLDEV_ATTR_PORT_INDEX, nl.Uint32Attr(r.port)))
	}
	if r.command == nldev.CmdGetChardev {
		req.AddData(nl.NewRtAttr(nldev.ChardevType, nl.ZeroTerminated("uverbs")))
	}
	return req.Execute(unix.NETLINK_RDMA, 0)
}
