package uverbs

import (
	"cmp"
	"encoding/binary"
	"errors"
	"maps"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/nldev"
	"github.com/roced/roced/controlplane/internal/sysfs"
	"github.com/roced/roced/internal/abi"
)

// The preload library relays RDMA netlink, by which libibverbs lists devices and asks
// whether fork is safe. The answers also serve the rdma tool's dev, link, resource, statistic and system.

const (
	nodeTypeCA = 1
	driverRxe  = 14
)

// attributes are the payload of a netlink message, or of a nest.
type attributes []byte

// with adds a string, a nest or a number.
func (a attributes) with(kind int, value any) attributes {
	var data []byte
	switch value := value.(type) {
	case string:
		data = nl.ZeroTerminated(value)
	case attributes:
		data = value
	default:
		data = abi.Marshal(value)
	}
	return append(a, nl.NewRtAttr(kind, data).Serialize()...)
}

// netlink answers abi.CmdNetlink.
func (f listing) netlink(body []byte) ([]byte, error) {
	var page abi.NetlinkPage
	var h unix.NlMsghdr
	if abi.Unmarshal(body, &page, &h) != nil || h.Len < unix.SizeofNlMsghdr || int(h.Len) > len(body)-binary.Size(page) {
		return nil, abi.Errorf(unix.EINVAL, "the %d bytes are not a netlink message", len(body))
	}
	var out []byte
	add := func(kind, flags uint16, payload []byte) {
		out = append(out, abi.Marshal(&unix.NlMsghdr{Len: uint32(unix.SizeofNlMsghdr + len(payload)), Type: kind, Flags: flags, Seq: h.Seq})...)
		out = append(out, payload...)
	}
	var answers []attributes
	var err error
	command, payload := int(h.Type)-nl.RDMA_NL_NLDEV<<nl.RDMA_NL_GET_CLIENT_SHIFT, nldev.Parse(body[binary.Size(page):][unix.SizeofNlMsghdr:h.Len])
	isDump, links := h.Flags&unix.NLM_F_DUMP != 0, f.server.linksNamedIn(payload)
	from, next := page.Position, uint64(0)
	switch {
	case command == nl.RDMA_NLDEV_CMD_NEWLINK || command == nl.RDMA_NLDEV_CMD_DELLINK:
		isDump, err = false, f.editLinks(command, payload)
	case dumps[command].dump != nil && isDump && len(links) == 1: // the rdma tool also asks for one object, and dumps if that is refused
		answers, next = links[0].dumpPage(command, from)
	default:
		answers, err = answerNetlink(command, payload, links)
	}
	for _, answer := range answers {
		add(h.Type, uint16(abi.Bit(isDump))*unix.NLM_F_MULTI, answer)
	}
	switch {
	case err != nil || !isDump && h.Flags&unix.NLM_F_ACK != 0:
		add(unix.NLMSG_ERROR, unix.NLM_F_CAPPED|unix.NLM_F_ACK_TLVS, acknowledgement(h, err))
	case isDump && next == 0:
		add(unix.NLMSG_DONE, unix.NLM_F_MULTI, make([]byte, 4))
	}
	return abi.Marshal(&abi.NetlinkPage{Position: next}, out), nil
}

// acknowledgement has the text of an error that says more than its errno.
func acknowledgement(request unix.NlMsghdr, err error) attributes {
	errno, _ := errors.AsType[unix.Errno](err)
	if err == nil || errno != 0 && err.Error() == errno.Error() {
		return abi.Marshal(&unix.NlMsgerr{Error: -int32(errno), Msg: request})
	}
	return attributes(abi.Marshal(&unix.NlMsgerr{Error: -int32(cmp.Or(errno, unix.EIO)), Msg: request})).with(unix.NLMSGERR_ATTR_MSG, err.Error())
}

// linksNamedIn returns the software link that a request names, or all if it names none.
func (s *Server) linksNamedIn(payload nldev.Attrs) []*Link {
	var index uint32
	named := abi.Unmarshal(payload[nl.RDMA_NLDEV_ATTR_DEV_INDEX], &index) == nil
	return slices.DeleteFunc(s.sortedLinks(), func(l *Link) bool { return l.config.Device == nil || named && l.index != index })
}

func (f listing) editLinks(command int, payload nldev.Attrs) error {
	config, links := f.server.config, f.server.linksNamedIn(payload)
	switch {
	case command == nl.RDMA_NLDEV_CMD_NEWLINK && payload.Text(nl.RDMA_NLDEV_ATTR_LINK_TYPE) != "rxe":
		return abi.Errorf(unix.EINVAL, "roced has only links of type rxe")
	case command == nl.RDMA_NLDEV_CMD_NEWLINK:
		return config.AddLink(f.conn.Conn(), payload.Text(nl.RDMA_NLDEV_ATTR_DEV_NAME), payload.Text(nl.RDMA_NLDEV_ATTR_NDEV_NAME))
	case len(links) != 1 || payload[nl.RDMA_NLDEV_ATTR_DEV_INDEX] == nil:
		return unix.EINVAL
	}
	return config.DeleteLink(f.conn.Conn(), links[0].config.Name)
}

func answerNetlink(command int, payload nldev.Attrs, links []*Link) (answers []attributes, err error) {
	var describe func(*Link) attributes
	switch chardev := payload.Text(nldev.ChardevType); {
	case command == nl.RDMA_NLDEV_CMD_SYS_GET:
		// No page is pinned, so a fork takes none from the program.
		return []attributes{attributes{}.with(nl.RDMA_NLDEV_SYS_ATTR_NETNS_MODE, uint8(0)).with(nldev.CopyOnFork, uint8(1))}, nil
	case command == nldev.CmdGetChardev && chardev == "rdma_cm":
		return []attributes{describeNode(chardev, 4)}, nil
	case command == nldev.CmdGetChardev && chardev == "uverbs":
		describe = func(l *Link) attributes {
			return describeNode(l.files.Node(), 2).with(nldev.DriverID, uint32(driverRxe))
		}
	case command == nl.RDMA_NLDEV_CMD_GET:
		describe = (*Link).netlinkDevice
	case command == nldev.CmdPortGet:
		describe = (*Link).netlinkPort
	case command == nl.RDMA_NLDEV_CMD_STAT_GET:
		describe = (*Link).netlinkCounters
	case command == nl.RDMA_NLDEV_CMD_RES_GET:
		describe = (*Link).netlinkSummary
	default:
		return nil, unix.EOPNOTSUPP
	}
	for _, l := range links {
		answers = append(answers, describe(l))
	}
	if answers == nil && payload[nl.RDMA_NLDEV_ATTR_DEV_INDEX] != nil {
		return nil, unix.EINVAL
	}
	return answers, nil
}

func describeNode(name string, abiVersion uint64) attributes {
	return attributes{}.with(nldev.ChardevName, name).with(nldev.ChardevABI, abiVersion).with(nldev.Chardev, uint64(0))
}

// netlinkName begins every message about a link. In one about the device, the port's number stands for how many it has.
func (l *Link) netlinkName() attributes {
	return attributes{}.with(nl.RDMA_NLDEV_ATTR_DEV_INDEX, l.index).with(nl.RDMA_NLDEV_ATTR_DEV_NAME, l.config.Name).
		with(nl.RDMA_NLDEV_ATTR_PORT_INDEX, uint32(portNumber))
}

func (l *Link) netlinkDevice() attributes {
	return l.netlinkName().with(nl.RDMA_NLDEV_ATTR_CAP_FLAGS, l.capabilities()).with(nl.RDMA_NLDEV_ATTR_FW_VERSION, sysfs.Firmware).
		with(nl.RDMA_NLDEV_ATTR_NODE_GUID, l.config.GUID).with(nl.RDMA_NLDEV_ATTR_SYS_IMAGE_GUID, l.config.GUID).
		with(nl.RDMA_NLDEV_ATTR_DEV_NODE_TYPE, uint8(nodeTypeCA)).with(nldev.Protocol, "roce")
}

func (l *Link) netlinkPort() attributes {
	port := l.currentPort()
	state, physical := uint8(abi.PortStateDown), uint8(physicalDisabled)
	if port.Active {
		state, physical = abi.PortStateActive, physicalLinkUp
	}
	a := l.netlinkName().with(nl.RDMA_NLDEV_ATTR_PORT_STATE, state).with(nl.RDMA_NLDEV_ATTR_PORT_PHYS_STATE, physical).
		with(nl.RDMA_NLDEV_ATTR_NDEV_NAME, l.config.Netdev)
	if i := slices.IndexFunc(port.GIDs, func(g abi.GID) bool { return g.Netdev == l.config.Netdev }); i >= 0 {
		a = a.with(nldev.NetdevIndex, uint32(port.GIDs[i].Ifindex))
	}
	return a
}

func (l *Link) netlinkCounters() attributes {
	l.updating.Lock()
	values := l.counters()
	l.updating.Unlock()
	var table attributes
	for _, name := range slices.Sorted(maps.Keys(values)) {
		table = table.with(nl.RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY,
			attributes{}.with(nl.RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_NAME, name).with(nl.RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_VALUE, values[name]))
	}
	return l.netlinkName().with(nl.RDMA_NLDEV_ATTR_STAT_HWCOUNTERS, table)
}
