package ucm

import (
	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

// The commands that take a sockaddr_storage. For IP addresses each leads to its older twin.

const noSubnetAdministrator = "RoCE has no subnet administrator to ask for services; resolve a host name instead"

func checkSize(a *abi.UCMStorage, size uint16) error {
	if size == 0 || size != a.Size() {
		return abi.Errorf(unix.EINVAL, "an address of family %d cannot have %d bytes", a.Family(), size)
	}
	return nil
}

func (ch *Channel) bindAddr(cmd *abi.UCMBindAddrCmd) (any, error) {
	if cmd.Reserved != 0 {
		return nil, errReserved
	}
	if err := checkSize(&cmd.Addr, cmd.Size); err != nil {
		return nil, err
	}
	if cmd.Addr.Family() == unix.AF_IB && cmd.Addr.IB().GID == [16]byte{} {
		return nil, ch.bindToIB(cmd.ID)
	}
	return ch.bindIP(&abi.UCMBindCmd{ID: cmd.ID, Addr: cmd.Addr.IP()})
}

var errReserved = abi.Errorf(unix.EINVAL, "a reserved field of the command is not zero")

// bindToIB binds the AF_IB wildcard, by which librdmacm finds out at its start whether the commands of
// this file exist. Other threads use them while it waits for the answer. The ID can do nothing more.
func (ch *Channel) bindToIB(handle uint32) error {
	id, err := ch.findLive(handle)
	if err != nil {
		return err
	}
	if id.state != idle {
		return id.wrongState("bind")
	}
	id.state = boundToIB
	return nil
}

func (ch *Channel) resolveAddr(cmd *abi.UCMResolveAddrCmd) (any, error) {
	if cmd.Reserved != 0 {
		return nil, errReserved
	}
	err := checkSize(&cmd.Dst, cmd.DstSize)
	if err == nil && cmd.SrcSize != 0 {
		err = checkSize(&cmd.Src, cmd.SrcSize)
	}
	if err != nil {
		return nil, err
	}
	return ch.resolveIP(&abi.UCMResolveCmd{ID: cmd.ID, Src: cmd.Src.IP(), Dst: cmd.Dst.IP(), TimeoutMS: cmd.TimeoutMS})
}

// joinAddr treats both kinds of member alike: librdmacm attaches no QP for one that only sends.
func (ch *Channel) joinAddr(cmd *abi.UCMJoinAddrCmd) (any, error) {
	if err := checkSize(&cmd.Addr, cmd.Size); err != nil {
		return nil, err
	}
	if cmd.Flags > abi.UCMJoinSendOnly {
		return nil, abi.Errorf(unix.EINVAL, "there is no way %d to join a group", cmd.Flags)
	}
	return ch.join(&abi.UCMJoinCmd{UID: cmd.UID, ID: cmd.ID, Addr: cmd.Addr.IP()})
}

func (ch *Channel) resolveIBService(cmd *abi.HandleCmd) (any, error) {
	id, err := ch.findLive(cmd.Handle)
	if err != nil {
		return nil, err
	}
	if id.state != bound || id.link == nil {
		return nil, id.wrongState("look up a service")
	}
	return nil, abi.Errorf(unix.EOPNOTSUPP, noSubnetAdministrator)
}
