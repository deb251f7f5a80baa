package cm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/backend/soft"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// otherUser takes a server's address and a QP number. As another user it either gives that
// number as its own in a request ("request"), or connects a QP of its own to it ("aim").
var otherUser = testnet.Program("other-user", func(args []string) error {
	server := netip.MustParseAddrPort(args[1])
	qpn, err := strconv.ParseUint(args[2], 10, 24)
	if err := errors.Join(err, syscall.Setuid(5002)); err != nil {
		return err
	}
	act := map[string]func(netip.AddrPort, uint32) error{"request": requestAs, "aim": aimAt}[args[0]]
	fmt.Println("result:", act(server, uint32(qpn)))
	return nil
})

func requestAs(server netip.AddrPort, qpn uint32) error {
	channel, err := (&soft.Provider{RunDir: os.Getenv(abi.RunDirEnv)}).OpenCM()
	if err != nil {
		return err
	}
	id, err := channel.CreateID(false)
	if err == nil {
		err = id.ResolveAddr(netip.AddrPort{}, server, testnet.Patience)
	}
	if err == nil {
		_, err = channel.Event()
	}
	if err == nil {
		err = id.ResolveRoute(testnet.Patience)
	}
	if err == nil {
		_, err = channel.Event()
	}
	if err == nil {
		err = id.Connect(backend.CMParams{QPN: qpn})
	}
	if err != nil {
		return err
	}
	e, err := channel.Event()
	if err == nil && e.Type != rdma.CMConnectResponse {
		err = fmt.Errorf("event %d with status %d", e.Type, e.Status)
	}
	return err
}

func aimAt(server netip.AddrPort, qpn uint32) error {
	dev, err := verbs.Open("")
	if err != nil {
		return err
	}
	pd, err := dev.AllocPD()
	if err != nil {
		return err
	}
	qp, err := pd.CreateQP(verbs.QPConfig{})
	if err != nil {
		return err
	}
	return qp.Connect(verbs.Endpoint{Addr: server.Addr(), QP: qpn})
}

func TestAnotherUserCannotReachAConnection(t *testing.T) {
	a, b := pair(t)
	const address = "192.0.2.2:7471"
	listener := b.listen(t, address)
	client, server := a.connect(t, listener, address)
	try := func(action string, qpn uint32, want string) {
		t.Helper()
		if out := a.Run(otherUser, action, address, qpn); !strings.Contains(out, want) {
			t.Errorf("%s with QP %d: got %q, want %q", action, qpn, out, want)
		}
	}
	try("request", client.QP().Number(), "belongs to another user")
	try("aim", server.QP().Number(), "connected to another user's QP")
	try("aim", server.QP().Number()^1, "result: <nil>")
	transfer(t, client.QP(), server.QP())

	// Once the QP is gone, its number is as good as any, and still leaves the connection alone.
	testnet.Check(t, client.QP().Close())
	ctx, cancel := context.WithCancel(patient(t))
	accepted := background(func() (*verbs.Conn, error) { return listener.Accept(ctx, verbs.ConnConfig{}) })
	try("request", client.QP().Number(), "result: <nil>")
	cancel()
	_, _ = accepted() // the other user leaves without an RTU
	if stale := b.daemon.Counter("cm_stale"); stale != 0 || server.Err() != nil {
		t.Errorf("%d stale connections; the server's has the error %v", stale, server.Err())
	}
}
