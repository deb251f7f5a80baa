package uverbs

import (
	"math/rand/v2"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/nldev"
	"github.com/roced/roced/controlplane/internal/session"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/tests/testnet"
)

func TestDamagedNetlinkRequestsGetWholeAnswers(t *testing.T) {
	r := newRig(t, rigConfig{})
	r.config.AddLink = func(syscall.Conn, string, string) error { return unix.EPERM }
	r.config.DeleteLink = func(syscall.Conn, string) error { return unix.EPERM }
	random := rand.New(rand.NewPCG(1, 1))
	payload := attributes{}.with(nldev.ChardevType, "uverbs").with(nl.RDMA_NLDEV_ATTR_DEV_INDEX, r.DeviceIndex(deviceName))
	kinds := map[bool]int{}
	for range 2000 {
		request := append(abi.Marshal(&unix.NlMsghdr{
			Len: uint32(unix.SizeofNlMsghdr + len(payload)), Type: nl.RDMA_NL_NLDEV<<nl.RDMA_NL_GET_CLIENT_SHIFT + uint16(random.IntN(20)),
		}), payload...)
		request[random.IntN(len(request))] = byte(random.IntN(64))
		answer, err := listing{r.Server, new(session.Session)}.netlink(append(abi.Marshal(new(abi.NetlinkPage)), request...))
		if err != nil {
			continue
		}
		messages, err := syscall.ParseNetlinkMessage(answer[8:])
		testnet.Check(t, err)
		kinds[messages[0].Header.Type == unix.NLMSG_ERROR]++
	}
	if len(kinds) != 2 {
		t.Error("the requests did not draw both answers and errors:", kinds)
	}
}
