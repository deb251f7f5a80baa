package uverbs

import (
	"encoding/binary"
	"errors"
	"net"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/ipc"
)

// moveSocket is where one process tells of registered pages that it has moved.
type moveSocket struct{ atomic.Pointer[ipc.Socket] }

func (c *context) followMoves(struct{}) error {
	if len(c.call.Received) != 1 || c.caller.moves.Load() != nil {
		return abi.Errorf(unix.EINVAL, "a process gives one socket for its pages' moves, once")
	}
	local, err := ipc.UnixConn(c.call.Received[0])
	c.call.Received = nil
	if errors.Is(err, unix.EAFNOSUPPORT) {
		return abi.Errorf(unix.EINVAL, "the socket for moves is not a Unix socket")
	} else if err != nil {
		return err
	}
	c.caller.moves.Store(ipc.NewSocket(local))
	go readMoves(local, c.client.Moves(), c.caller.memory)
	return nil
}

// readMoves ends with its socket, or at the first message that is out of place.
func readMoves(conn net.Conn, moves dataplane.Moves, child *dataplane.ForkedChild) {
	defer conn.Close()
	var m abi.PageMove
	next := func() uint32 {
		if binary.Read(conn, binary.NativeEndian, &m) != nil {
			return 0
		}
		return m.Kind
	}
	answer := func() { _, _ = conn.Write([]byte{0}) } // if it fails, so does the next read
	for next() == abi.PagesHold {
		moves.Hold()
		answer()
		for next() == abi.PagesMoved {
			moves.Move(child, m.Key, m.Addr, m.Length, m.To)
		}
		moves.Resume()
		answer()
	}
}

func (m *moveSocket) close() {
	if socket := m.Load(); socket != nil {
		socket.Interrupt()
	}
}
