package uverbs

import (
	"cmp"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/controlplane/internal/session"
	"github.com/roced/roced/controlplane/internal/sysfs"
	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/ipc"
	"github.com/roced/roced/internal/linkmode"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/settings"
	"github.com/roced/roced/internal/wire"
	"github.com/roced/roced/tests/testnet"
)

func TestMain(m *testing.M) { testnet.Main(m) }

const deviceName = "rxe_test"

var (
	ownAddress = netip.MustParseAddr("192.0.2.1")
	linkLocal  = netip.MustParseAddr("fe80::1")
	testPort   = Port{Active: true, MTU: rdma.MTU1024, GIDs: []abi.GID{
		{Index: 0, Addr: linkLocal, Netdev: "eth0"}, {Index: 1, Addr: ownAddress, Netdev: "eth0"},
	}}
)

// rig is a server with one link, on a real engine that reaches only its own address.
type rig struct {
	*Server
	sessions *session.Server
	ledger   *quota.Ledger
	link     *Link
	faults   *fault.Set
	runDir   string
	logPath  string
	joined   chan string // "+group" and "-group"
}

// rigConfig is what a test may choose. The zero value gives the defaults.
type rigConfig struct {
	Limits   settings.Limits
	Room     quota.Usage
	OpenCM   session.Opener
	Reserved func(wire.QPN) bool
}

func newRig(t testing.TB, config rigConfig) *rig {
	r := &rig{runDir: testnet.Dir(t), joined: make(chan string, 16), faults: fault.NewSet(fault.Config{})}
	r.logPath = filepath.Join(r.runDir, "log")
	logFile, err := os.Create(r.logPath)
	testnet.Check(t, err)
	t.Cleanup(func() { _ = logFile.Close() })
	log := slog.New(slog.NewTextHandler(logFile, nil))

	host, _ := testnet.Pair(t, testnet.Link{})
	var device *dataplane.Device
	host.Do(func() {
		netdev, err := net.InterfaceByName("eth0")
		testnet.Check(t, err)
		// With XDP, all sockets are made here. Without, each multicast join would bind one outside the namespace.
		device, err = dataplane.Open(dataplane.Config{
			Interface: netdev.Name, Index: netdev.Index, MTU: netdev.MTU, MAC: [6]byte(netdev.HardwareAddr),
			Mode: linkmode.Generic, Workers: 2, Log: log,
			Resolve: func(_, _ netip.Addr) (wire.NextHop, error) { return wire.NextHop{}, unix.ENETUNREACH },
		})
		testnet.Check(t, err)
		t.Cleanup(func() { testnet.Check(t, device.Close()) })
		testnet.Check(t, device.SetAddresses([]netip.Addr{ownAddress}))
	})

	tree, err := sysfs.New(r.runDir)
	testnet.Check(t, err)
	r.ledger = quota.NewLedger(config.Limits, cmp.Or(config.Room, quota.SystemRoom()))
	r.Server = New(Config{Ledger: r.ledger, Tree: tree, Faults: r.faults, Log: log, CMIDs: func() []CMID { return nil }})
	r.sessions = session.New(session.Config{Ledger: r.ledger, Log: log, Openers: map[abi.FileKind]session.Opener{
		abi.FileVerbs: r.OpenContext, abi.FileList: r.OpenListing, abi.FileCM: config.OpenCM,
	}})
	t.Cleanup(r.sessions.Close)
	t.Cleanup(r.Close)
	note := func(change string) {
		select {
		case r.joined <- change:
		default:
		}
	}
	join := func(group netip.Addr) (func(), error) {
		note("+" + group.String())
		return func() { note("-" + group.String()) }, nil
	}
	if config.Reserved == nil {
		config.Reserved = func(wire.QPN) bool { return false }
	}
	r.link, err = r.AddLink(LinkConfig{
		Name: deviceName, Netdev: "eth0", GUID: 0x0200_00ff_fe00_0001, Device: device, Port: testPort, Join: join,
		Reserved: config.Reserved,
	})
	testnet.Check(t, err)
	t.Cleanup(func() { r.link.Remove("the test is over") })

	listener, err := net.ListenUnix("unixpacket", r.address())
	testnet.Check(t, err)
	var serving sync.WaitGroup
	serving.Go(func() { r.sessions.Serve(listener) })
	t.Cleanup(serving.Wait)
	t.Cleanup(func() { testnet.Check(t, listener.Close()) })
	return r
}

func (r *rig) address() *net.UnixAddr {
	return &net.UnixAddr{Net: "unixpacket", Name: filepath.Join(r.runDir, abi.SocketName)}
}

func (r *rig) dial(t testing.TB) *net.UnixConn {
	sock, err := net.DialUnix("unixpacket", nil, r.address())
	testnet.Check(t, err)
	t.Cleanup(func() { _ = sock.Close() })
	return sock
}

func (r *rig) openFile(t testing.TB, kind abi.FileKind) (*ipc.Conn, []int, error) {
	conn, fds, err := ipc.Open(r.dial(t), ipc.Options{Kind: kind, Device: deviceName})
	t.Cleanup(func() { ipc.CloseFDs(fds) })
	return conn, fds, err
}

func (r *rig) expectLog(t testing.TB, text string) {
	testnet.Eventually(t, "the log to say "+text, func() bool {
		log, err := os.ReadFile(r.logPath)
		return err == nil && strings.Contains(string(log), text)
	})
}

// awaitEmpty waits until nothing is held or charged.
func (r *rig) awaitEmpty(t testing.TB) {
	testnet.Eventually(t, "all connections to end", func() bool { return r.sessions.Connections() == 0 })
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ledger.Used() != (quota.Usage{}) || len(r.link.targets)+len(r.link.contexts)+len(r.link.qps)+len(r.link.groups) > 0 {
		t.Fatalf("left over: usage %v, targets %v, contexts %v, QPs %v, groups %v", r.ledger.Used(), r.link.targets, r.link.contexts, r.link.qps, r.link.groups)
	}
}

// client is a context that has a PD and a CQ.
type client struct {
	*ipc.Conn
	t      testing.TB
	async  int
	pd, cq uint32
}

func (r *rig) open(t testing.TB) *client {
	conn, _, err := r.openFile(t, abi.FileVerbs)
	testnet.Check(t, err)
	fds, err := conn.CallFDs(abi.CmdGetContext, nil, abi.ResponseCmd{}, new(abi.GetContextResp))
	testnet.Check(t, err)
	t.Cleanup(func() { ipc.CloseFDs(fds) })
	c := &client{Conn: conn, t: t, async: fds[0]}
	c.must(abi.CmdAllocPD, abi.ResponseCmd{}, &c.pd)
	c.cq, err = c.createCQ(16)
	testnet.Check(t, err)
	return c
}

func (c *client) must(cmd abi.Command, req any, resp ...any) {
	c.t.Helper()
	testnet.Check(c.t, c.Call(cmd, req, resp...))
}

func (c *client) createCQ(depth uint32) (uint32, error) {
	var resp abi.CreateCQResp
	err := c.Call(abi.CmdCreateCQ, abi.CreateCQCmd{CQParams: abi.CQParams{CQE: depth, CompChannel: abi.NoCompChannel}}, &resp, new(abi.MMInfo))
	return resp.CQHandle, err
}

func (c *client) qpParams(kind rdma.QPType) abi.QPParams {
	return abi.QPParams{
		UserHandle: 77, PDHandle: c.pd, SendCQHandle: c.cq, RecvCQHandle: c.cq, QPType: uint8(kind),
		QPSizes: abi.QPSizes{MaxSendWR: 4, MaxRecvWR: 4, MaxSendSGE: 1, MaxRecvSGE: 1},
	}
}

func (c *client) createQP(kind rdma.QPType) (resp abi.CreateQPResp, err error) {
	err = c.Call(abi.CmdCreateQP, abi.CreateQPCmd{QPParams: c.qpParams(kind)}, &resp, new(abi.RxeCreateQPResp))
	return resp, err
}

func (c *client) mustCreateQP(kind rdma.QPType) abi.CreateQPResp {
	c.t.Helper()
	qp, err := c.createQP(kind)
	testnet.Check(c.t, err)
	return qp
}

func (c *client) expectEvent(kind rdma.EventType, element uint64) {
	c.t.Helper()
	var got abi.AsyncEventDesc
	testnet.Check(c.t, abi.Unmarshal(receive(c.t, c.async), &got))
	if rdma.EventType(got.EventType) != kind || got.Element != element {
		c.t.Fatalf("event %+v, want %d for %d", got, kind, element)
	}
}

// receive waits for one message, which is empty at the end of the file.
func receive(t testing.TB, fd int) []byte {
	testnet.Eventually(t, "a message", func() bool { return readable(fd) })
	buf := make([]byte, 64)
	n, err := unix.Read(fd, buf)
	testnet.Check(t, err)
	return buf[:n]
}

func readable(fd int) bool {
	_, _, err := unix.Recvfrom(fd, make([]byte, 1), unix.MSG_PEEK|unix.MSG_DONTWAIT)
	return err == nil
}

func expectError(t testing.TB, err error, errno unix.Errno, text string) {
	t.Helper()
	if !errors.Is(err, errno) || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want %s with %q", err, unix.ErrnoName(errno), text)
	}
}
