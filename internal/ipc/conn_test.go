package ipc

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

// The server keeps CREATE_AH waiting until it has served ALLOC_PD.
func TestWaitingCommandHoldsUpNoOther(t *testing.T) {
	const mostRepeats = 30000 // half a minute at least
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		t.Fatal(err)
	}
	server := os.NewFile(uintptr(pair[0]), "server")
	defer server.Close()
	c := &Conn{sock: NewSocket(os.NewFile(uintptr(pair[1]), "client")), buf: make([]byte, abi.MaxReplyBytes)}
	defer c.Close()

	results := make(chan error, 2)
	go func() { results <- c.Call(abi.CmdCreateAH, nil) }()
	for repeats, served := 0, 0; served < 2; repeats++ {
		msg, _, err := ReadMessage(server, make([]byte, abi.MaxCommandBytes))
		if err != nil || repeats == mostRepeats {
			t.Fatalf("after %d messages, %d commands are served: %v", repeats, served, err)
		}
		if repeats == 0 {
			go func() { results <- c.Call(abi.CmdAllocPD, nil) }()
		}
		var refusal error = unix.EINPROGRESS
		if served > 0 || Leads(msg, abi.CmdAllocPD) {
			refusal, served = nil, served+1
		}
		if err := WriteMessage(server, AppendReply(nil, nil, refusal)); err != nil {
			t.Fatal(err)
		}
	}
	if err := errors.Join(<-results, <-results, server.Close()); err != nil {
		t.Fatal(err)
	}
	if err := c.Call(abi.CmdAllocPD, nil); !errors.Is(err, ErrDisconnected) {
		t.Errorf("with no server: %v", err)
	}
}
