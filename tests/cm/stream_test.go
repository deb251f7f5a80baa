package cm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/nettest"

	"github.com/roced/roced/embedded"
	"github.com/roced/roced/tests/internal/longpath"
	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

func noise(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}

func TestStream(t *testing.T) {
	a, b := pair(t)
	address := at(b.Addr4, 7471)
	listener, err := b.node.ListenStream(patient(t), address)
	testnet.Check(t, err)
	pipe := func() (client, server net.Conn, stop func(), err error) {
		client, err = a.node.DialStream(patient(t), address)
		if err == nil {
			server, err = listener.Accept()
		}
		return client, server, func() { _, _ = client.Close(), server.Close() }, err
	}
	nettest.TestConn(t, pipe)

	t.Run("what was written outlives the writer", func(t *testing.T) {
		client, server, stop, err := pipe()
		testnet.Check(t, err)
		defer stop()
		want := noise(200_000)
		for rest := want; len(rest) > 0; rest = rest[100:] {
			_, err := client.Write(rest[:100])
			testnet.Check(t, err)
		}
		testnet.Check(t, client.Close())
		testnet.Eventually(t, "writing to fail", func() bool {
			_, err = server.Write([]byte{1})
			return err != nil
		})
		wantError(t, err, syscall.ECONNRESET, "")
		if got, err := io.ReadAll(server); err != nil || !bytes.Equal(got, want) {
			t.Errorf("read %d bytes of %d, and %v", len(got), len(want), err)
		}
	})

	t.Run("a writer that dies is not an end of file", func(t *testing.T) {
		node, err := verbs.OpenNode(a.RunDir)
		testnet.Check(t, err)
		client, err := node.DialStream(patient(t), address)
		testnet.Check(t, err)
		server, err := listener.Accept()
		testnet.Check(t, err)
		testnet.Check(t, node.Close())
		_, err = io.ReadAll(server)
		wantError(t, err, syscall.ECONNRESET, "")
		_, err = io.ReadAll(client)
		wantError(t, err, net.ErrClosed, "")
		testnet.Check(t, errors.Join(client.Close(), server.Close()))
	})

	t.Run("a closed node gives no made-up bytes", func(t *testing.T) {
		node, err := verbs.OpenNode(a.RunDir)
		testnet.Check(t, err)
		client, err := node.DialStream(patient(t), address)
		testnet.Check(t, err)
		server, err := listener.Accept()
		testnet.Check(t, err)
		_, err = server.Write([]byte("unread"))
		testnet.Check(t, errors.Join(err, server.Close()))
		testnet.Eventually(t, "writing to fail", func() bool {
			_, err = client.Write([]byte{1})
			return err != nil
		})
		testnet.Check(t, node.Close())
		_, err = io.ReadAll(client)
		wantError(t, err, net.ErrClosed, "")
	})

	t.Run("other protocols", func(t *testing.T) {
		ctx := patient(t)
		_, err := a.node.Dial(ctx, address, verbs.ConnConfig{})
		wantError(t, err, syscall.ECONNREFUSED, "reason 28")
		// The hello is right, and the count is more than any ring holds.
		liar, err := a.node.Dial(ctx, address, verbs.ConnConfig{PrivateData: []byte("rcs1\x00\x01")})
		testnet.Check(t, err)
		server, err := listener.Accept()
		testnet.Check(t, err)
		testnet.Check(t, liar.QP().PostSend(verbs.SendWR{Op: verbs.OpSendImm, Imm: 1 << 29}))
		_, err = io.ReadAll(server)
		wantError(t, err, syscall.EPROTO, "stream protocol")
		awaitEnd(t, liar, verbs.ErrDisconnected)
	})

	testnet.Check(t, listener.Close())
	_, err = listener.Accept()
	wantError(t, err, net.ErrClosed, "")
}

// writeAndEnd writes noise to a stream in pieces of one size, and ends without closing it.
var writeAndEnd = testnet.Program("write-and-end", func(args []string) error {
	address, where, how := args[0], args[1], args[2]
	size, _ := strconv.Atoi(args[3])
	piece, _ := strconv.Atoi(args[4])
	open := func() (*verbs.Node, error) { return verbs.OpenNode("") }
	if where == "embedded" {
		open = func() (*verbs.Node, error) { return embedded.Start(embedded.Config{Interfaces: []string{"eth0"}}) }
	}
	node, err := open()
	if err != nil {
		return err
	}
	c, err := node.DialStream(context.Background(), address)
	if err != nil {
		return err
	}
	for b := range slices.Chunk(noise(size), piece) {
		if _, err := c.Write(b); err != nil {
			return err
		}
	}
	switch how {
	case "kill":
		return syscall.Kill(os.Getpid(), syscall.SIGKILL)
	case "close-node":
		return node.Close()
	}
	return nil
})

func TestStreamOutlivesItsWriter(t *testing.T) {
	x, y := longpath.Path{Delay: time.Millisecond, Loss: 0.002}.Pair(t, "")
	b, address := start(t, y), at(y.Addr4, 7471)
	listener, err := b.node.ListenStream(patient(t), address)
	testnet.Check(t, err)
	defer listener.Close()
	check := func(where, how string, size, piece int) {
		t.Run(fmt.Sprint(where, " ", how, " ", size, " in ", piece), func(t *testing.T) {
			writer := x.In(t).Start("exec", writeAndEnd, address, where, how, size, piece)
			c, err := listener.Accept()
			testnet.Check(t, errors.Join(err, c.SetDeadline(time.Now().Add(testnet.Patience))))
			// The last bytes fit the ring, and are read only after the writer has gone.
			const last = 190_000
			got := make([]byte, size-last)
			_, err = io.ReadFull(c, got)
			testnet.Check(t, err)
			if out, status := writer.Result(); (status != 0) != (how == "kill") {
				t.Fatalf("the writer ended with %d: %s", status, out)
			}
			rest := make([]byte, last)
			n, err := io.ReadFull(c, rest)
			if err != nil || !bytes.Equal(append(got, rest...), noise(size)) {
				t.Fatalf("read %d bytes of %d, and then %v", len(got)+n, size, err)
			}
			if where == "daemon" { // an embedded node cannot say that it has gone
				_, err = c.Read(rest)
				wantError(t, err, syscall.ECONNRESET, "")
			}
		})
	}
	daemon := x.Roced()
	for _, how := range []string{"exit", "kill", "close-node"} {
		check("daemon", how, 200_000, 200_000)
		check("daemon", how, 200_000, 100)
		check("daemon", how, 3<<20+1, 32<<10)
	}
	testnet.Eventually(t, "the daemon to free the writers' QPs and connections", func() bool {
		return !strings.Contains(x.Run("rocectl qp; rocectl cm"), y.Addr4.String())
	})
	daemon.Stop()
	check("embedded", "exit", 200_000, 50_000)
}

// embeddedEcho echoes one stream on a node of its own.
var embeddedEcho = testnet.Program("echo", func(args []string) error {
	node, err := embedded.Start(embedded.Config{Interfaces: []string{"eth0"}})
	if err != nil {
		return err
	}
	defer node.Close()
	listener, err := node.ListenStream(context.Background(), args[0])
	if err != nil {
		return err
	}
	fmt.Println("listening")
	c, err := listener.Accept()
	if err != nil {
		return err
	}
	_, err = io.Copy(c, c)
	return errors.Join(err, c.Close())
})

func TestStreamToAnEmbeddedNodeUnderLoss(t *testing.T) {
	t.Parallel()
	sw := testnet.NewSwitch(t, testnet.Link{Cut: true})
	a, b := start(t, sw.AddHost()), sw.AddHost()
	server := b.Start(embeddedEcho, ":7471")
	server.Expect("listening")
	sw.Lose(0.01)
	c, err := a.node.DialStream(patient(t), at(b.Addr6, 7471))
	testnet.Check(t, err)
	want := noise(3<<20 + 1)
	echo := background(func() ([]byte, error) { return io.ReadAll(c) })
	_, err = c.Write(want)
	testnet.Check(t, errors.Join(err, c.(interface{ CloseWrite() error }).CloseWrite()))
	if got, err := echo(); err != nil || !bytes.Equal(got, want) || sw.Hits() == 0 {
		t.Errorf("%d bytes of %d came back, and %v, with %d packets lost", len(got), len(want), err, sw.Hits())
	}
	server.Wait()
}

func TestExamples(t *testing.T) {
	t.Parallel()
	filecopy, http := testnet.Build(t, "examples/filecopy"), testnet.Build(t, "examples/http")
	a, b := pair(t)
	dir := testnet.Dir(t)
	b.Start(http, "serve :8080", dir).Expect("serving")
	for port, size := range map[uint16]int{7471: 0, 7472: 9<<20 + 3} {
		original := filepath.Join(dir, fmt.Sprint(size))
		testnet.Check(t, os.WriteFile(original, noise(size), 0o600))
		b.Start(filecopy, fmt.Sprint("serve :", port), original).Expect("serving")
		a.Run(filecopy, "fetch", at(b.Addr4, port), original+".copy; cmp", original, original+".copy")
		a.Run(http, "get", fmt.Sprintf("'http://%s/%d'", at(b.Addr6, 8080), size), ">", original+".got; cmp", original, original+".got")
	}
}

func BenchmarkStream(b *testing.B) {
	x, y := pair(b)
	listener, err := y.node.ListenStream(patient(b), ":7471")
	testnet.Check(b, err)
	for _, size := range []int{100, 4 << 10, 64 << 10} {
		b.Run(fmt.Sprint("writes of ", size), func(b *testing.B) {
			client, err := x.node.DialStream(patient(b), at(y.Addr4, 7471))
			testnet.Check(b, err)
			server, err := listener.Accept()
			testnet.Check(b, err)
			read := background(func() (int64, error) { return io.Copy(io.Discard, server) })
			data := noise(size)
			b.SetBytes(int64(size))
			for b.Loop() {
				if _, err := client.Write(data); err != nil {
					b.Fatal(err)
				}
			}
			testnet.Check(b, client.Close())
			_, err = read()
			testnet.Check(b, errors.Join(err, server.Close()))
		})
	}
}
