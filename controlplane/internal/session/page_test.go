package session

import (
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/ipc"
)

const pageClosed, pageOpen, pageCommand, pageAwaited, pageDataAt = 0, 1, 2, 3, 12

// pageClient follows docs/client-protocol.md.
type pageClient struct {
	client
	mem                 []byte
	state, length, core *atomic.Uint32
}

func openPage(t *testing.T) (gatedFile, pageClient) {
	f, c := openGatedAs(t, new(Session))
	c.check(ipc.WriteMessage(c, abi.Marshal(abi.CmdCommandPage)))
	_, fds, err := ipc.ReadMessage(c, make([]byte, abi.MaxReplyBytes))
	c.check(err)
	defer ipc.CloseFDs(fds)
	if len(fds) != 1 || unix.Ftruncate(fds[0], 0) == nil {
		t.Fatalf("the reply has %d descriptors, or one that can be cut short", len(fds))
	}
	mem, err := unix.Mmap(fds[0], 0, abi.CommandPageBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	c.check(err)
	t.Cleanup(func() { _ = unix.Munmap(mem) })
	words := (*[3]atomic.Uint32)(unsafe.Pointer(&mem[0]))
	return f, pageClient{c, mem, &words[0], &words[1], &words[2]}
}

// post gives commands by the socket until it finds the page open.
func (c pageClient) post(msg string, length int, state uint32) {
	for range 10_000 {
		copy(c.mem[pageDataAt:], msg)
		c.length.Store(uint32(length))
		if c.state.CompareAndSwap(pageOpen, state) {
			abi.WakeFutex(c.state)
			return
		}
		c.expect("quick", "opener quick")
	}
	c.Fatal("the page never opens")
}

func (c pageClient) reply() (data string, inPage bool, err error) {
	for c.state.Load() == pageCommand {
		time.Sleep(10 * time.Microsecond)
	}
	reply := c.mem[pageDataAt:][:c.length.Load()]
	if len(reply) == 0 {
		return c.fromSocket()
	}
	got, err := ipc.ParseReply(reply)
	return string(got), true, err
}

func (c pageClient) fromSocket() (data string, inPage bool, err error) {
	reply, _, err := ipc.ReadMessage(c, make([]byte, abi.MaxReplyBytes))
	c.check(err)
	got, err := ipc.ParseReply(reply)
	return string(got), false, err
}

func TestCommandsInThePage(t *testing.T) {
	f, c := openPage(t)
	long := strings.Repeat("x", abi.CommandPageBytes-pageDataAt)
	for core, try := range []struct {
		msg    string
		length int
		inPage bool
	}{{"short", 5, true}, {"", 0, true}, {long, len(long), false}, {long, 1 << 30, false}} {
		c.core.Store(uint32(core << (10 * core))) // most are no core
		c.post(try.msg, try.length, pageCommand)
		if got, inPage, err := c.reply(); got != "opener "+try.msg || inPage != try.inPage {
			t.Errorf("a command of %d bytes gives %d bytes and %v; in the page: %v", try.length, len(got), err, inPage)
		}
	}
	c.post("asleep", 6, pageAwaited)
	if got, _, err := c.fromSocket(); got != "opener asleep" {
		t.Errorf("a client that sleeps on the socket gets %q, %v", got, err)
	}
	c.post("slow", 4, pageCommand)
	if _, _, err := c.reply(); !errors.Is(err, unix.EINPROGRESS) {
		t.Error("a command that waits gives", err)
	}
	close(f.gate)
	if _, err := c.call(abi.Marshal(abi.CmdCommandPage)); !errors.Is(err, unix.EEXIST) {
		t.Error("asking for a second page gives", err)
	}
}

func TestAnOpenPageHidesNeitherAJoinNorTheEnd(t *testing.T) {
	f, c := openPage(t)
	var joined atomic.Bool
	c.post("first", 5, pageCommand)
	_, _, _ = c.reply()
	child := c.join(unix.SOCK_SEQPACKET)
	go func() {
		_ = child.greet(abi.FileVerbs)
		joined.Store(true)
	}()
	for !joined.Load() {
		c.post("busy", 4, pageCommand)
		_, _, _ = c.reply()
	}
	c.check(c.Close())
	if got := <-f.closed + " " + <-f.closed; got != "child opener" || c.state.Load() == pageCommand {
		t.Errorf("closed: %s", got)
	}
}
