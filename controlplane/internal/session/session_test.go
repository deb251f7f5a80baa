package session

import (
	"errors"
	"io"
	"log/slog"
	"net"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/ipc"
	"github.com/roced/roced/internal/settings"
)

// gatedFile echoes commands. "slow" waits for the gate first.
type gatedFile struct {
	gate   chan struct{}
	closed chan string
	name   string
	runs   *atomic.Int32
}

func (f gatedFile) Command(call *Call) ([]byte, error) {
	if string(call.Msg) == "slow" {
		_ = call.Meanwhile(func() error { <-f.gate; return nil })
		f.runs.Add(1)
	}
	return []byte(f.name + " " + string(call.Msg)), nil
}

func (f gatedFile) Inherit(*Session, *Call) (File, error) {
	f.name = "child"
	return f, nil
}

func (f gatedFile) Close() { f.closed <- f.name }

type client struct {
	*testing.T
	*net.UnixConn
}

func (c client) check(err error) {
	c.Helper()
	if err != nil {
		c.Fatal(err)
	}
}

func (c client) call(msg []byte) (string, error) {
	c.check(ipc.WriteMessage(c, msg))
	reply, _, err := ipc.ReadMessage(c, make([]byte, abi.MaxReplyBytes))
	c.check(err)
	data, err := ipc.ParseReply(reply)
	return string(data), err
}

func (c client) expect(msg, want string) {
	c.Helper()
	if got, err := c.call([]byte(msg)); got != want {
		c.Fatalf("%s gives %q, %v; want %q", msg, got, err, want)
	}
}

func (c client) hello(kind abi.FileKind) error {
	_, err := c.call(abi.Marshal(abi.Hello{Identity: abi.Identity{Magic: abi.ProtocolMagic, Version: abi.ProtocolVersion}, Kind: kind}))
	return err
}

// join sends one end of a new socket pair, and returns the other.
func (c client) join(kind int) client {
	pair, err := unix.Socketpair(unix.AF_UNIX, kind|unix.SOCK_CLOEXEC, 0)
	c.check(err)
	defer unix.Close(pair[1])
	c.check(ipc.WriteMessage(c, abi.Marshal(abi.CmdJoin), pair[1]))
	own, err := ipc.UnixConn(pair[0])
	c.check(err)
	c.Cleanup(func() { own.Close() })
	return client{c.T, own}
}

func (c client) expectEnd() {
	c.Helper()
	if _, err := c.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		c.Fatalf("got %v, want the end of the connection", err)
	}
}

func openGated(t *testing.T) (gatedFile, client) {
	f := gatedFile{make(chan struct{}), make(chan string, 2), "opener", new(atomic.Int32)}
	server := New(Config{
		Ledger: quota.NewLedger(settings.Limits{}, quota.Usage{quota.Descriptors: 100}), Log: slog.New(slog.DiscardHandler),
		Openers: map[abi.FileKind]Opener{abi.FileVerbs: func(*Session, *Call) (File, error) { return f, nil }},
	})
	t.Cleanup(server.Close)
	pair, err := socketPair()
	ours, oursErr := ipc.UnixConn(pair[0])
	conn, connErr := ipc.UnixConn(pair[1])
	c := client{t, conn}
	c.check(errors.Join(err, oursErr, connErr))
	server.admit(&Session{Local: true}, ours)
	t.Cleanup(func() { conn.Close() })
	c.check(c.hello(abi.FileVerbs))
	return f, c
}

func TestSlowCommandRunsOnceWhileOthersPass(t *testing.T) {
	f, c := openGated(t)
	for range 2 {
		if _, err := c.call([]byte("slow")); !errors.Is(err, unix.EINPROGRESS) {
			t.Fatal("a command that waits gives", err)
		}
		c.expect("quick", "opener quick")
	}
	close(f.gate)
	got, err := c.call([]byte("slow"))
	for errors.Is(err, unix.EINPROGRESS) {
		got, err = c.call([]byte("slow"))
	}
	if got != "opener slow" || f.runs.Load() != 1 {
		t.Errorf("%q, %v after %d runs", got, err, f.runs.Load())
	}
}

func TestFileClosesAfterItsBackgroundCommandsAndForkedChildren(t *testing.T) {
	f, c := openGated(t)
	child := c.join(unix.SOCK_SEQPACKET)
	c.check(child.hello(abi.FileVerbs))
	child.expect("quick", "child quick")
	if _, err := child.call([]byte("slow")); !errors.Is(err, unix.EINPROGRESS) {
		t.Fatal("a command that waits gives", err)
	}
	c.expect("quick", "opener quick")
	c.check(c.Close())
	close(f.gate)
	child.expectEnd()
	if len(f.closed) != 2 || <-f.closed != "child" || f.runs.Load() != 1 {
		t.Errorf("the child's connection ended too soon, with %d commands done", f.runs.Load())
	}
}

func TestBadJoinGetsNoReply(t *testing.T) {
	_, c := openGated(t)
	c.check(ipc.WriteMessage(c, abi.Marshal(abi.CmdJoin)))
	c.join(unix.SOCK_STREAM).expectEnd()
	if err := c.join(unix.SOCK_SEQPACKET).hello(abi.FileCM); !errors.Is(err, unix.EINVAL) {
		t.Error("joining as another kind of file gives", err)
	}
	c.expect("quick", "opener quick")
}
