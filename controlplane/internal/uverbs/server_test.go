package uverbs

import (
	"encoding/binary"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/controlplane/internal/session"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/ipc"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/settings"
	"github.com/roced/roced/internal/wire"
	"github.com/roced/roced/tests/testnet"
)

func TestHellosThatAreRefused(t *testing.T) {
	r := newRig(t, rigConfig{})
	good := abi.Hello{Identity: abi.Identity{Magic: abi.ProtocolMagic, Version: abi.ProtocolVersion, Release: abi.Pad("9.1")}, Kind: abi.FileVerbs, Device: abi.Pad(deviceName)}
	change := func(edit func(*abi.Hello)) []byte {
		hello := good
		edit(&hello)
		return abi.Marshal(hello)
	}
	for _, c := range []struct {
		hello []byte
		fds   []int
		errno unix.Errno
		text  string
	}{
		{[]byte("GET / HTTP/1.1\r\n"), nil, unix.EPROTO, "not the hello of a roced client"},
		{change(func(h *abi.Hello) { h.Version = 9 })[:binary.Size(good.Identity)], nil, unix.EPROTONOSUPPORT, "release 9.1 (protocol 9)"},
		{change(func(h *abi.Hello) { h.Kind = 9 }), nil, unix.EINVAL, "kind 9"},
		{change(func(h *abi.Hello) { h.Device[0] = 'x' }), nil, unix.ENODEV, `it has ["rxe_test"]`},
		{abi.Marshal(good), []int{0}, unix.EINVAL, "mem and maps"},
		{make([]byte, abi.MaxCommandBytes+1), nil, unix.EMSGSIZE, "longer than"},
	} {
		sock := r.dial(t)
		testnet.Check(t, ipc.WriteMessage(sock, c.hello, c.fds...))
		reply, _, err := ipc.ReadMessage(sock, make([]byte, abi.MaxReplyBytes))
		testnet.Check(t, err)
		_, err = ipc.ParseReply(reply)
		expectError(t, err, c.errno, c.text)
	}
	r.awaitEmpty(t)
}

func TestCommandsThatAreRefused(t *testing.T) {
	r := newRig(t, rigConfig{})
	c, other := r.open(t), r.open(t)
	qp := c.mustCreateQP(rdma.QPTypeRC)
	_, rawErr := c.createQP(8)
	ah := func(edit func(*abi.CreateAHCmd)) error {
		cmd := abi.CreateAHCmd{PDHandle: c.pd, DGID: ownAddress.As16(), SGIDIndex: 1, IsGlobal: 1, PortNum: 1}
		edit(&cmd)
		return c.Call(abi.CmdCreateAH, cmd, new(abi.HandleResp), new(abi.AHNumberResp))
	}
	testnet.Check(t, ah(func(*abi.CreateAHCmd) {}))
	const usable = "the GIDs of rxe_test are [0: fe80::1, 1: 192.0.2.1]"

	expectError(t, c.Call(99, nil), unix.EOPNOTSUPP, "command 0x63")
	expectError(t, c.Call(abi.CmdRegMR, abi.HandleCmd{}), unix.ENOSPC, "too short")
	expectError(t, c.Call(abi.CmdAllocPD, abi.ResponseCmd{}), unix.ENOSPC, "response needs 4 bytes")
	expectError(t, c.Call(abi.CmdDeallocPD, abi.HandleCmd{Handle: 999}), unix.ENOENT, "no PD has handle 999")
	expectError(t, c.Call(abi.CmdDeallocPD, abi.HandleCmd{Handle: c.pd}), unix.EBUSY, "PD is still in use")
	expectError(t, c.Call(abi.CmdDestroyCQ, abi.ObjectCmd{Handle: c.cq}, new(abi.DestroyCQResp)), unix.EBUSY, "CQ is still in use")
	expectError(t, c.Call(abi.CmdQueryPort, abi.QueryPortCmd{PortNum: 2}, new(abi.QueryPortResp)), unix.EINVAL, "no port 2")
	expectError(t, c.Call(abi.CmdRegSharedMR, abi.RegSharedMRCmd{}, new(abi.RegMRResp)), unix.EBADF, "one memfd")
	expectError(t, c.Call(abi.CmdExQueryDevice, [2]uint64{0, 1}, new(abi.ExQueryDeviceResp)), unix.EOPNOTSUPP, "does not know")
	expectError(t, other.Call(abi.CmdDestroyQP, abi.ObjectCmd{Handle: qp.QPHandle}, new(abi.DestroyResp)), unix.ENOENT, "no QP has handle")
	expectError(t, rawErr, unix.EOPNOTSUPP, "QP type 8")
	expectError(t, ah(func(a *abi.CreateAHCmd) { a.IsGlobal = 0 }), unix.EINVAL, "no GID")
	expectError(t, ah(func(a *abi.CreateAHCmd) { a.SGIDIndex = 5 }), unix.ENODATA, usable)
	expectError(t, ah(func(a *abi.CreateAHCmd) { a.SGIDIndex = 0 }), unix.EINVAL, "GID 0 (fe80::1) cannot reach 192.0.2.1")
	expectError(t, ah(func(a *abi.CreateAHCmd) { a.DGID[15] = 9 }), unix.ENETUNREACH, usable)

	if got, sum := r.Holders(), r.Usage(deviceName); len(got) != 2 || sum[quota.AddressHandles] != 1 || sum[quota.QueuePairs] != 1 || got[0].Owner.PID != os.Getpid() {
		t.Errorf("after the refusals: %+v", got)
	}
	_, _ = c.Close(), other.Close()
	r.awaitEmpty(t)
}

func TestLimits(t *testing.T) {
	r := newRig(t, rigConfig{})
	a, b := r.open(t), r.open(t) // one process, so they share its limits
	a.mustCreateQP(rdma.QPTypeRC)
	qp := func() error { _, err := b.createQP(rdma.QPTypeRC); return err }
	bigCQ := func() error { _, err := b.createCQ(16000); return err }
	window := func() error {
		return b.Call(abi.CmdAllocMW, abi.AllocMWCmd{PDHandle: b.pd, MWType: 1}, new(abi.AllocMWResp))
	}
	connect := func() error { _, _, err := r.openFile(t, abi.FileList); return err }
	testnet.Check(t, window())
	for _, c := range []struct {
		limits  settings.Limits
		attempt func() error
		setting string
	}{
		{settings.Limits{ClientQPs: 1}, qp, "max-client-qps"},
		{settings.Limits{QPs: 1}, qp, "max-qps"},
		{settings.Limits{ClientRegions: 1}, window, "max-client-regions"},
		{settings.Limits{Regions: 1}, window, "max-regions"},
		{settings.Limits{ClientObjects: 2}, bigCQ, "max-client-objects"},
		{settings.Limits{ClientRingBytes: 512 << 10}, bigCQ, "max-client-ring-memory"},
		{settings.Limits{RingBytes: 512 << 10}, func() error {
			return b.Call(abi.CmdResizeCQ, abi.ResizeCQCmd{CQHandle: b.cq, CQE: 16000}, new(abi.ResizeCQResp), new(abi.MMInfo))
		}, "max-ring-memory"},
		{settings.Limits{ClientConnections: 2}, connect, "max-client-connections"},
		{settings.Limits{Connections: 2}, connect, "max-connections"},
	} {
		before := r.ledger.Used()
		r.ledger.SetLimits(c.limits)
		expectError(t, c.attempt(), unix.ENOMEM, "raise roced's "+c.setting)
		// The ring file may have grown, and keeps that room for the next ring.
		if after := r.ledger.Used(); !slices.Equal(after[:quota.RegionBytes+1], before[:quota.RegionBytes+1]) {
			t.Errorf("%s: the refusal changed the usage from %v to %v", c.setting, before, after)
		}
		r.ledger.SetLimits(settings.Limits{})
		testnet.Check(t, c.attempt())
	}
}

// Closing a connection clears its account whatever is left there, so this test destroys each object by itself.
func TestObjectsGiveBackTheirChargesAndParts(t *testing.T) {
	r := newRig(t, rigConfig{})
	c := r.open(t)
	before := r.ledger.Used()
	var td, parent, channel, xrcd, dm, ah uint32
	var cq abi.CreateCQResp
	var srq abi.CreateSRQResp
	var mw abi.AllocMWResp
	var shared abi.CreateQPResp
	c.must(abi.CmdAllocTD, abi.ResponseCmd{}, &td)
	c.must(abi.CmdAllocParentDomain, abi.ParentDomainCmd{PDHandle: c.pd, TDHandle: td}, &parent)
	c.must(abi.CmdCreateCompChannel, abi.ResponseCmd{}, &channel)
	c.must(abi.CmdCreateCQ, abi.CreateCQCmd{CQParams: abi.CQParams{CQE: 1, CompChannel: int32(channel)}}, &cq, new(abi.MMInfo))
	c.must(abi.CmdOpenXRCD, abi.OpenXRCDCmd{FD: -1, OFlags: unix.O_CREAT}, &xrcd)
	c.must(abi.CmdCreateXSRQ, abi.CreateXSRQCmd{SRQType: abi.SRQTypeXRC, PDHandle: parent, XRCDHandle: xrcd, CQHandle: cq.CQHandle, MaxWR: 1, MaxSGE: 1},
		&srq, new(abi.RxeCreateSRQResp))
	c.must(abi.CmdCreateQP, abi.CreateQPCmd{QPParams: abi.QPParams{QPType: uint8(rdma.QPTypeXRCRecv), PDHandle: xrcd}}, &shared, new(abi.RxeCreateQPResp))
	c.must(abi.CmdAllocDM, abi.AllocDMCmd{Length: 64}, &dm)
	c.must(abi.CmdAllocMW, abi.AllocMWCmd{PDHandle: parent, MWType: 1}, &mw)
	c.must(abi.CmdCreateAH, abi.CreateAHCmd{PDHandle: parent, DGID: ownAddress.As16(), SGIDIndex: 1, IsGlobal: 1, PortNum: 1}, &ah, new(abi.AHNumberResp))
	group := abi.McastCmd{GID: netip.MustParseAddr("239.1.2.3").As16(), QPHandle: c.mustCreateQP(rdma.QPTypeUD).QPHandle}
	c.must(abi.CmdAttachMcast, group)

	free := func(cmd abi.Command, handle uint32) error {
		if cmd == abi.CmdDestroyQP || cmd == abi.CmdDestroySRQ {
			return c.Call(cmd, abi.ObjectCmd{Handle: handle}, new(abi.DestroyResp))
		}
		return c.Call(cmd, abi.HandleCmd{Handle: handle})
	}
	freeCQ := func() error {
		return c.Call(abi.CmdDestroyCQ, abi.ObjectCmd{Handle: cq.CQHandle}, new(abi.DestroyCQResp))
	}
	expectError(t, free(abi.CmdDeallocTD, td), unix.EBUSY, "parent domains")
	expectError(t, free(abi.CmdDeallocPD, parent), unix.EBUSY, "address handles")
	expectError(t, free(abi.CmdDestroyCompChannel, channel), unix.EBUSY, "CQs")
	expectError(t, free(abi.CmdCloseXRCD, xrcd), unix.EBUSY, "QPs or SRQs")
	expectError(t, freeCQ(), unix.EBUSY, "receive queues")

	c.must(abi.CmdDetachMcast, group)
	testnet.Check(t, errors.Join(
		free(abi.CmdDestroyQP, group.QPHandle), free(abi.CmdDestroyAH, ah), free(abi.CmdDeallocMW, mw.MWHandle), free(abi.CmdFreeDM, dm),
		free(abi.CmdDestroyQP, shared.QPHandle), free(abi.CmdDestroySRQ, srq.SRQHandle), free(abi.CmdCloseXRCD, xrcd), freeCQ(),
		free(abi.CmdDestroyCompChannel, channel), free(abi.CmdDeallocPD, parent), free(abi.CmdDeallocTD, td),
	))
	// The ring file may have grown, and keeps that room for the next ring.
	if after := r.ledger.Used(); !slices.Equal(after[:quota.Mappings], before[:quota.Mappings]) {
		t.Errorf("the usage has changed from %v to %v", before, after)
	}
	testnet.Check(t, free(abi.CmdDeallocPD, c.pd))
}

func TestDaemonKeepsRoomForItself(t *testing.T) {
	plenty := quota.SystemRoom()
	r := newRig(t, rigConfig{Room: quota.Usage{quota.Descriptors: 14, quota.Mappings: plenty[quota.Mappings], quota.MappedBytes: plenty[quota.MappedBytes]}})
	c := r.open(t)
	expectError(t, c.Call(abi.CmdCreateCompChannel, abi.ResponseCmd{}, new(abi.HandleResp)), unix.EMFILE, "LimitNOFILE")
	_, _, err := r.openFile(t, abi.FileList)
	expectError(t, err, unix.EMFILE, "LimitNOFILE")

	r = newRig(t, rigConfig{Room: quota.Usage{quota.Descriptors: plenty[quota.Descriptors], quota.Mappings: 2, quota.MappedBytes: plenty[quota.MappedBytes]}})
	r.open(t)
	_, _, err = r.openFile(t, abi.FileVerbs)
	expectError(t, err, unix.ENOMEM, "vm.max_map_count")

	r = newRig(t, rigConfig{})
	c = r.open(t)
	huge := abi.RegSharedMRCmd{RegMRCmd: abi.RegMRCmd{PDHandle: c.pd, Length: 1}, SharedPages: abi.SharedPages{SharedLength: 1 << 63}}
	_, err = c.CallFDs(abi.CmdRegSharedMR, []int{0}, huge, new(abi.RegMRResp))
	expectError(t, err, unix.ENOMEM, "address space")
	_ = c.Close()
	r.awaitEmpty(t)
}

func TestKilledQPAndItsEvents(t *testing.T) {
	r := newRig(t, rigConfig{})
	c := r.open(t)
	for _, read := range []uint32{0, 1} {
		qp := c.mustCreateQP(rdma.QPTypeRC)
		testnet.Check(t, r.KillQP(deviceName, wire.QPN(qp.QPN), "test"))
		if all := r.QPs(); len(all) != 1 || all[0].Status.Attr.State != rdma.QPError || all[0].Number != wire.QPN(qp.QPN) {
			t.Errorf("listed %+v", all)
		}
		if read > 0 {
			c.expectEvent(rdma.EventQPFatal, 77)
		}
		var resp abi.DestroyResp
		c.must(abi.CmdDestroyQP, abi.ObjectCmd{Handle: qp.QPHandle}, &resp)
		if resp.EventsReported != read || readable(c.async) {
			t.Errorf("%d events read: %d reported, and one left: %v", read, resp.EventsReported, readable(c.async))
		}
		expectError(t, r.KillQP(deviceName, wire.QPN(qp.QPN), "test"), unix.ENOENT, "has no QP")
	}
}

func TestMulticastMembershipFollowsAttachments(t *testing.T) {
	r := newRig(t, rigConfig{})
	c := r.open(t)
	first := abi.McastCmd{GID: netip.MustParseAddr("239.1.2.3").As16(), QPHandle: c.mustCreateQP(rdma.QPTypeUD).QPHandle}
	second := abi.McastCmd{GID: first.GID, QPHandle: c.mustCreateQP(rdma.QPTypeUD).QPHandle}
	for _, cmd := range []abi.McastCmd{first, first, second} {
		c.must(abi.CmdAttachMcast, cmd)
	}
	expectError(t, c.Call(abi.CmdDestroyQP, abi.ObjectCmd{Handle: first.QPHandle}, new(abi.DestroyResp)), unix.EBUSY, "detach it first")
	c.must(abi.CmdDetachMcast, first)
	expectError(t, c.Call(abi.CmdDetachMcast, first), unix.EINVAL, "not attached")
	if len(r.joined) != 1 || <-r.joined != "+239.1.2.3" {
		t.Error("want one join, and no leave while a QP is attached")
	}
	_ = c.Close()
	r.awaitEmpty(t)
	if len(r.joined) != 1 || <-r.joined != "-239.1.2.3" {
		t.Error("want one leave when the client goes")
	}
}

func TestLinkChanges(t *testing.T) {
	defer unix.Umask(unix.Umask(0o077))
	r := newRig(t, rigConfig{})
	c := r.open(t)
	tree := filepath.Join(r.runDir, abi.SysfsName)
	expectFile := func(name, want string) {
		t.Helper()
		if got, _ := os.ReadFile(filepath.Join(tree, "class/infiniband", deviceName, name)); string(got) != want {
			t.Errorf("%s holds %q, want %q", name, got, want)
		}
	}
	expectFile("node_guid", "0200:00ff:fe00:0001\n")
	expectFile("ports/1/gids/1", "0000:0000:0000:0000:0000:ffff:c000:0201\n")
	expectFile("ports/1/gid_attrs/ndevs/1", "eth0\n")
	testnet.Check(t, filepath.Walk(tree, func(path string, info fs.FileInfo, err error) error {
		if err == nil && (info.Mode()&0o004 == 0 || info.IsDir() && info.Mode()&0o001 == 0) {
			t.Errorf("%s has mode %v", path, info.Mode())
		}
		return err
	}))

	down := Port{MTU: rdma.MTU1024, GIDs: testPort.GIDs[:1]}
	testnet.Check(t, r.link.Update(down))
	testnet.Check(t, r.link.Update(down))
	c.expectEvent(rdma.EventGIDChange, 1)
	c.expectEvent(rdma.EventPortError, 1)
	expectFile("ports/1/gids/1", "0000:0000:0000:0000:0000:0000:0000:0000\n")
	expectFile("ports/1/gid_attrs/ndevs/1", "")
	expectFile("ports/1/state", "1: DOWN\n")
	if devices, err := c.Devices(); err != nil || len(devices) != 1 || devices[0].Active || !slices.Equal(devices[0].GIDs, down.GIDs) {
		t.Errorf("devices %+v, %v", devices, err)
	}
	down.Active = true
	testnet.Check(t, r.link.Update(down))
	c.expectEvent(rdma.EventPortActive, 1)

	r.link.Remove("test")
	c.expectEvent(rdma.EventDeviceFatal, 0)
	if rest := receive(t, c.async); len(rest) > 0 {
		t.Errorf("%x follows the fatal event", rest)
	}
	expectFile("node_guid", "")
	expectError(t, c.Call(abi.CmdAllocPD, abi.ResponseCmd{}, new(abi.HandleResp)), unix.EIO, "connection to roced is lost")
	r.awaitEmpty(t)
}

func TestClientThatNeverReadsHoldsUpNobody(t *testing.T) {
	r := newRig(t, rigConfig{})
	sock := r.dial(t)
	conn, fds, err := ipc.Open(sock, ipc.Options{Kind: abi.FileVerbs, Device: deviceName})
	testnet.Check(t, err)
	defer ipc.CloseFDs(fds)
	testnet.Check(t, conn.Call(abi.CmdGetContext, abi.ResponseCmd{}, new(abi.GetContextResp)))
	// Commands until the replies fill the socket, and then until the commands do.
	command := abi.MarshalCommand(abi.CmdQueryDevice, abi.ResponseCmd{}, new(abi.QueryDeviceResp))
	for err == nil {
		testnet.Check(t, sock.SetWriteDeadline(time.Now().Add(200*time.Millisecond)))
		err = ipc.WriteMessage(sock, command)
	}
	r.open(t).mustCreateQP(rdma.QPTypeRC)
	r.link.Remove("test")
	r.awaitEmpty(t)
}

// echoChannel's command is its own answer, and says whether events then wait.
type echoChannel struct {
	ready  func(bool)
	closed chan struct{}
}

func (c *echoChannel) Command(msg []byte) ([]byte, error) {
	c.ready(msg[0] == 1)
	return slices.Clone(msg), nil
}

func (c *echoChannel) Close() { close(c.closed) }

func TestCMDescriptorShowsWaitingEvents(t *testing.T) {
	opened := make(chan *echoChannel, 1)
	r := newRig(t, rigConfig{OpenCM: func(_ *session.Session, hello *session.Call) (session.File, error) {
		return session.OpenChannel(hello, func(ready func(bool), _ func()) session.Channel {
			channel := &echoChannel{ready, make(chan struct{})}
			opened <- channel
			return channel
		})
	}})
	conn, fds, err := r.openFile(t, abi.FileCM)
	testnet.Check(t, err)
	channel := <-opened
	for _, waiting := range []byte{0, 1, 1, 0, 0, 1} {
		reply, _, err := conn.Exchange([]byte{waiting})
		if err != nil || reply[0] != waiting || readable(fds[0]) != (waiting == 1) {
			t.Fatalf("waiting %d: reply %v, %v, readable %v", waiting, reply, err, readable(fds[0]))
		}
	}
	channel.ready(false) // as when another channel takes an ID away
	testnet.Eventually(t, "the descriptor to be idle", func() bool { return !readable(fds[0]) })
	_ = conn.Close()
	<-channel.closed
	r.awaitEmpty(t)
	channel.ready(true)
	if rest := receive(t, fds[0]); len(rest) > 0 {
		t.Error("a closed channel signalled")
	}
}

func TestNewQPsPassOverReservedNumbers(t *testing.T) {
	asked := make(chan wire.QPN, 3)
	r := newRig(t, rigConfig{Reserved: func(qpn wire.QPN) bool {
		asked <- qpn
		return len(asked) < cap(asked)
	}})
	c := r.open(t)
	qpn := wire.QPN(c.mustCreateQP(rdma.QPTypeRC).QPN)
	if first, second, third := <-asked, <-asked, <-asked; qpn == first || qpn == second || qpn != third || len(r.QPs()) != 1 {
		t.Errorf("got QP %d of %d, %d and %d, and %d QPs are listed", qpn, first, second, third, len(r.QPs()))
	}
	_ = c.Close()
	r.awaitEmpty(t)
}
