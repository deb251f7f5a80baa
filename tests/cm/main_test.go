// Package cm tests connections by IP address and port, between roced nodes and against kernel rxe.
package cm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

func TestMain(m *testing.M) { testnet.Main(m) }

// A host runs roced, and this process is its client.
type host struct {
	*testnet.Host
	daemon *testnet.Node
	node   *verbs.Node
}

func start(t testing.TB, h *testnet.Host, args ...string) *host {
	daemon := h.Roced(args...)
	node, err := verbs.OpenNode(h.RunDir)
	testnet.Check(t, err)
	t.Cleanup(func() { _ = node.Close() })
	return &host{h, daemon, node}
}

func pair(t testing.TB) (a, b *host) {
	x, y := testnet.Pair(t, testnet.Link{})
	return start(t, x), start(t, y)
}

func patient(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
	t.Cleanup(cancel)
	return ctx
}

func at(ip netip.Addr, port uint16) string { return netip.AddrPortFrom(ip, port).String() }

func (h *host) listen(t testing.TB, address string) *verbs.Listener {
	t.Helper()
	l, err := h.node.Listen(patient(t), address)
	testnet.Check(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

// background runs f, and returns a function that waits for its result.
func background[T any](f func() (T, error)) func() (T, error) {
	var result T
	done := make(chan error, 1)
	go func() {
		var err error
		result, err = f()
		done <- err
	}()
	return func() (T, error) {
		err := <-done
		return result, err
	}
}

// connect makes a connection from h to a listener.
func (h *host) connect(t *testing.T, l *verbs.Listener, address string) (client, server *verbs.Conn) {
	t.Helper()
	ctx := patient(t)
	accepted := background(func() (*verbs.Conn, error) { return l.Accept(ctx, verbs.ConnConfig{}) })
	client, err := h.node.Dial(ctx, address, verbs.ConnConfig{})
	testnet.Check(t, err)
	server, err = accepted()
	testnet.Check(t, err)
	return client, server
}

// transfer checks a SEND of several packets in each direction.
func transfer(t *testing.T, a, b *verbs.QP) {
	t.Helper()
	const size = 10000
	for _, qps := range [][2]*verbs.QP{{a, b}, {b, a}} {
		out, err := qps[0].PD().Alloc(size, 0)
		testnet.Check(t, err)
		in, err := qps[1].PD().Alloc(size, verbs.AccessLocalWrite)
		testnet.Check(t, err)
		fill(out.Bytes(), int(qps[0].Number()))
		testnet.Check(t, qps[1].PostRecv(verbs.RecvWR{Local: in.SGE(0, size)}))
		testnet.Check(t, perform(patient(t), qps[0], verbs.SendWR{Local: out.SGE(0, size)}))
		_, err = qps[1].RecvCQ().Next(patient(t))
		testnet.Check(t, err)
		if string(in.Bytes()) != string(out.Bytes()) {
			t.Fatal("the message changed on the way")
		}
	}
}

// fill writes letters that depend on the seed.
func fill(b []byte, seed int) {
	for i := range b {
		b[i] = 'a' + byte((seed+i+i/251)%26)
	}
}

func perform(ctx context.Context, qp *verbs.QP, wr verbs.SendWR) error {
	if err := qp.PostSend(wr); err != nil {
		return err
	}
	_, err := qp.SendCQ().Next(ctx)
	return err
}

// wantError checks that err matches target and names the cause.
func wantError(t *testing.T, err, target error, cause string) {
	t.Helper()
	if !errors.Is(err, target) || !strings.Contains(fmt.Sprint(err), cause) {
		t.Errorf("got %v; want %q, saying %q", err, target, cause)
	}
}

func awaitEnd(t *testing.T, c *verbs.Conn, want error) {
	t.Helper()
	select {
	case <-c.Done():
	case <-patient(t).Done():
	}
	wantError(t, c.Err(), want, "")
}
