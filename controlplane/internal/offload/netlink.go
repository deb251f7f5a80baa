// Package offload finds the kernel's RDMA devices over RDMA netlink, decides
// whether one of them owns a link, and reports what such a device holds.
package offload

import (
	"encoding/binary"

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

// attrs are the attributes of a message or a nest, by number. One that is
// missing or has an odd size reads as zero.
type attrs map[uint16][]byte

// each calls f for the attributes in b, as far as they are well formed.
func each(b []byte, f func(number uint16, value []byte)) {
	// nl wants the padding after the last attribute.
	list, _ := nl.ParseRouteAttr(append(b[:len(b):len(b)], make([]byte, -len(b)&3)...))
	for _, a := range list {
		f(a.Attr.Type&nl.NLA_TYPE_MASK, a.Value)
	}
}

func parse(b []byte) attrs {
	a := attrs{}
	each(b, func(number uint16, value []byte) { a[number] = value })
	return a
}

func (a attrs) text(number uint16) string { return unix.ByteSliceToString(a[number]) }

func (a attrs) uint(number uint16) uint64 {
	switch v := a[number]; len(v) {
	case 1:
		return uint64(v[0])
	case 4:
		return uint64(binary.NativeEndian.Uint32(v))
	case 8:
		return binary.NativeEndian.Uint64(v)
	}
	return 0
}

// entries returns the entries of a table that may span several messages.
func entries(messages [][]byte, table uint16) []attrs {
	var all []attrs
	for _, m := range messages {
		each(parse(m)[table], func(number uint16, entry []byte) {
			if number == table+1 {
				all = append(all, parse(entry))
			}
		})
	}
	return all
}
