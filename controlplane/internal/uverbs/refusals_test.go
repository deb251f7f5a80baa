package uverbs

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
)

func TestRefusalsNameTheirTrueCause(t *testing.T) {
	r := newRig(t, rigConfig{})
	c := r.open(t)
	qp := c.mustCreateQP(rdma.QPTypeUC)
	move := func(to rdma.QPState, mask rdma.AttrMask, dst netip.Addr) error {
		attr := rdma.QPAttr{State: to, PathMTU: rdma.MTU1024, Address: rdma.Address{Dst: dst, GIDIndex: 1}}
		return c.Call(abi.CmdModifyQP, abi.NewModifyQPCmd(qp.QPHandle, &attr, rdma.AttrState|mask))
	}
	expect := func(err error, verb string, kind cause.Kind) {
		t.Helper()
		if err == nil || cause.Of(err).Kind != kind || strings.Contains(err.Error(), "the GIDs of") != (kind == cause.BadAddress) {
			t.Fatalf("got %v, want %s", err, kind)
		}
		r.expectLog(t, fmt.Sprintf(`msg="refused %s" pid=%d comm=uverbs.test`, verb, os.Getpid()))
		r.expectLog(t, fmt.Sprintf("=%q", err))
	}
	const path = rdma.AttrAV | rdma.AttrPathMTU | rdma.AttrDestQP | rdma.AttrRQPSN
	expect(move(rdma.QPRTR, path, ownAddress), "ibv_modify_qp", cause.BadTransition)
	if err := move(rdma.QPInit, rdma.AttrPort|rdma.AttrPKeyIndex|rdma.AttrAccess, ownAddress); err != nil {
		t.Fatal(err)
	}
	expect(move(rdma.QPRTR, path&^rdma.AttrRQPSN, ownAddress), "ibv_modify_qp", cause.AttributeMissing)
	expect(move(rdma.QPRTR, path, ownAddress.Next()), "ibv_modify_qp", cause.BadAddress)
	expect(c.Call(abi.CmdDeallocPD, abi.HandleCmd{Handle: c.pd}), "ibv_dealloc_pd", cause.InUse)
	expect(c.Call(abi.CmdDeregMR, abi.HandleCmd{}), "ibv_dereg_mr", cause.UnknownHandle)
	expect(c.Call(abi.CmdQueryPort, abi.QueryPortCmd{}, new(abi.QueryPortResp)), "ibv_query_port", cause.BadArgument)
	_, err := c.createCQ(0)
	expect(err, "ibv_create_cq", cause.BadSize)
}

func TestMulticastGroupsLeaveTheDaemonItsDescriptors(t *testing.T) {
	room := quota.SystemRoom()
	room[quota.Descriptors] = 40
	r := newRig(t, rigConfig{Room: room})
	c := r.open(t)
	cmd := abi.McastCmd{GID: netip.MustParseAddr("239.1.2.0").As16(), QPHandle: c.mustCreateQP(rdma.QPTypeUD).QPHandle}
	var err error
	for ; err == nil && cmd.GID[15] < 20; cmd.GID[15]++ {
		err = c.Call(abi.CmdAttachMcast, cmd)
	}
	expectError(t, err, unix.EMFILE, "LimitNOFILE")
	_ = c.Close()
	r.awaitEmpty(t)
}
