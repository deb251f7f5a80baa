package uverbs

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/controlplane/internal/session"
	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/abi"
)

// caller is the process that gives a command.
type caller struct {
	peer   *session.Peer
	memory *dataplane.ForkedChild // nil for the one that opened the context
	moves  *moveSocket
}

// forkedChild is a context as a forked child sees it. As in the kernel, the
// objects are common to all, and a region is of the process that registers it.
type forkedChild struct {
	context *context
	caller
}

// Inherit is part of session.Inheritable.
func (c *context) Inherit(conn *session.Session, hello *session.Call) (session.File, error) {
	if err := conn.Account.Charge(quota.Usage{quota.Descriptors: int64(len(hello.Received)) + 1}); err != nil {
		return nil, err
	}
	var config dataplane.ClientConfig
	if err := takeMemory(conn, hello, &config); err != nil {
		return nil, err
	}
	memory, err := c.client.AddForkedChild(config)
	if err != nil {
		return nil, err
	}
	return forkedChild{c, caller{&conn.Peer, memory, new(moveSocket)}}, nil
}

func (f forkedChild) Command(call *session.Call) ([]byte, error) {
	return f.context.commandOf(f.caller, call)
}

func (f forkedChild) Close() {
	f.moves.close()
	f.context.client.RemoveForkedChild(f.memory)
}

// takeMemory gives config the descriptors of a hello, by which the engine reaches that process's memory.
func takeMemory(conn *session.Session, hello *session.Call, config *dataplane.ClientConfig) error {
	if len(hello.Received) == 0 {
		return nil
	}
	if n := len(hello.Received); n != 2 {
		return abi.Errorf(unix.EINVAL, "a hello carries the client's mem and maps files or none, not %d", n)
	}
	config.Mem = os.NewFile(uintptr(hello.Received[0]), "client memory")
	config.Maps = os.NewFile(uintptr(hello.Received[1]), "client maps")
	hello.Received = nil
	if conn.Hello.Canary != 0 && conn.Peer.MayCopyByPID(config.Mem, conn.Hello.Canary) {
		config.PID, config.Canary = conn.Peer.PID, conn.Hello.Canary
	}
	return nil
}
