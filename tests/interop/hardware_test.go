package interop_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// testHardwareToSoftware runs one Go program, rocectl perf, on both back ends at once.
func testHardwareToSoftware(n network) {
	for _, run := range []struct {
		test           string
		client, server *testnet.Host
		addr           netip.Addr
	}{
		{"read_bw", n.guest, n.host, n.host.Addr4},
		{"write_bw", n.guest, n.host, n.host.Addr6},
		{"send_bw", n.host, n.guest, n.guest.Addr6},
	} {
		server := run.server.Start("rocectl perf", run.test)
		server.Expect("listening")
		out := run.client.Run("rocectl --json perf --verify --qps 2 --depth 4 --size 9001 --duration 100ms", run.test, run.addr)
		n.expect(out, `"verified":true`)
		server.Wait()
	}
}

func buildWithoutCgo(t *testing.T) string {
	program := filepath.Join(testnet.Dir(t), "rocectl")
	build := exec.Command("go", "build", "-buildvcs=false", "-o", program, testnet.Path(t, "cmd/rocectl"))
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return program
}

// testSwitchOver takes the kernel's device from under a connection, and gives it back.
func testSwitchOver(n network) {
	n.guest.Roced("--offload-drivers rxe")
	for _, step := range []struct{ device, change string }{
		{"rxe0", "rdma link delete rxe0"},
		{"rxe_roced0", "rdma link add rxe0 type rxe netdev eth0"},
	} {
		n.guest.Run("until rocectl link | grep -q '^" + step.device + " .*ACTIVE'; do sleep .1; done")
		program := n.guest.Start("exec", holdConnection, n.guest.Addr4)
		n.expect(program.Expect("connected on .*\n")[0], "connected on "+step.device+", routed to "+step.device)
		n.guest.Start(step.change) // rxe stays until the program has let go of it
		n.expect(program.Wait(), "lost")
	}
}

// holdConnection connects to itself at an address, and waits until the device is lost.
var holdConnection = testnet.Program("hold-connection", func(args []string) error {
	ctx := context.Background()
	node, err := verbs.OpenNode("")
	if err != nil {
		return err
	}
	routed, err := node.OpenRoute(netip.MustParseAddr(args[0]))
	if err != nil {
		return err
	}
	listener, err := node.Listen(ctx, args[0]+":0")
	if err != nil {
		return err
	}
	go listener.Accept(ctx, verbs.ConnConfig{}) //nolint:errcheck // Dial fails if this does
	conn, err := node.Dial(ctx, listener.Addr().String(), verbs.ConnConfig{})
	if err != nil {
		return err
	}
	fmt.Printf("connected on %s, routed to %s\n", conn.QP().PD().Device().Info().Name, routed.Info().Name)
	<-conn.Done()
	// The other end, being ours too, may be the first to hear and disconnect.
	if !errors.Is(conn.Err(), verbs.ErrDeviceLost) && !errors.Is(conn.Err(), verbs.ErrDisconnected) {
		return conn.Err()
	}
	fmt.Println("lost")
	return node.Close()
})
