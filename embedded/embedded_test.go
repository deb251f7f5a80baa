package embedded_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"syscall"
	"testing"

	"github.com/roced/roced/embedded"
	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// The suite of package verbs runs on embedded nodes too.

func TestMain(m *testing.M) { testnet.Main(m) }

var eth0 = []string{"eth0"}

func TestBadConfig(t *testing.T) {
	host, _ := testnet.Pair(t, testnet.Link{})
	for says, config := range map[string]embedded.Config{
		"no interface": {},
		"eth9":         {Interfaces: []string{"eth9"}},
		"fast":         {Interfaces: eth0, XDPMode: "fast"},
		"long":         {Interfaces: eth0, Trains: "long"},
		"perhaps":      {Interfaces: eth0, Offload: "perhaps"},
		"eth0":         {Interfaces: []string{"eth0", "eth0"}},
	} {
		host.Do(func() {
			node, err := embedded.Start(config)
			if err == nil {
				testnet.Check(t, node.Close())
			}
			if !strings.Contains(fmt.Sprint(err), says) {
				t.Errorf("%+v: got %v, want an error with %q", config, err, says)
			}
		})
	}
}

func TestCloseFreesTheInterface(t *testing.T) {
	host, _ := testnet.Pair(t, testnet.Link{})
	for range 2 {
		host.Do(func() {
			node, err := embedded.Start(embedded.Config{Interfaces: eth0})
			testnet.Check(t, err)
			dev, err := node.Open("eth0")
			testnet.Check(t, err)
			cq, err := dev.CreateCQ(1)
			testnet.Check(t, errors.Join(err, node.Close()))
			if _, err := cq.Next(t.Context()); !errors.Is(err, verbs.ErrClosed) {
				t.Errorf("a wait after Close gives %v", err)
			}
		})
		if link := host.Run("ip link show eth0"); strings.Contains(link, "xdp") {
			t.Errorf("after Close: %s", link)
		}
	}
}

// A program that polls a device whose interface has gone must not enter its engine.
func TestInterfaceGoes(t *testing.T) {
	host, _ := testnet.Pair(t, testnet.Link{})
	var (
		node *verbs.Node
		err  error
	)
	host.Do(func() { node, err = embedded.Start(embedded.Config{Interfaces: eth0}) })
	testnet.Check(t, err)
	dev, err := node.Open("")
	testnet.Check(t, err)
	cq, err := dev.CreateCQ(1)
	testnet.Check(t, err)
	removal := host.Start("ip link delete eth0")
	ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
	defer cancel()
	for err == nil && ctx.Err() == nil {
		_, err = cq.Poll(make([]verbs.Completion, 1))
	}
	if !errors.Is(err, verbs.ErrDeviceLost) {
		t.Errorf("polling gives %v", err)
	}
	removal.Wait()
	testnet.Check(t, node.Close())
}

var greetUnprivileged = testnet.Program("greet", func(args []string) error {
	if err := syscall.Setuid(65534); err != nil {
		return err
	}
	node, err := embedded.Start(embedded.Config{Interfaces: eth0, XDPMode: "off"})
	if err != nil {
		return err
	}
	defer node.Close()
	conn, err := node.DialStream(context.Background(), args[0])
	if err != nil {
		return err
	}
	_, err = io.WriteString(conn, "hello")
	return errors.Join(err, conn.Close())
})

func TestUnprivilegedNodeReachesADaemon(t *testing.T) {
	a, b := testnet.Pair(t, testnet.Link{})
	b.Roced()
	node, err := verbs.OpenNode(b.RunDir)
	testnet.Check(t, err)
	defer node.Close()
	listener, err := node.ListenStream(t.Context(), ":7000")
	testnet.Check(t, err)
	a.Run(greetUnprivileged, b.Addr4.String()+":7000")
	conn, err := listener.Accept()
	testnet.Check(t, err)
	if text, err := io.ReadAll(conn); string(text) != "hello" || err != nil {
		t.Errorf("got %q, %v", text, err)
	}
}
