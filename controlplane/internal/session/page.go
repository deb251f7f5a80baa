package session

import (
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/internal/abi"
)

// pagePatience is how late a session that waits on its page can hear of its client's end, or of a join.
// A shorter wait would cost more to set, because it would end before the kernel's next tick.
const pagePatience = 4 * time.Millisecond

// commandPage is a session's abi.CommandPage, if its client has asked for one.
type commandPage struct {
	*abi.CommandPage
	file *os.File
	mem  []byte
	open bool // the last reply has left it so
}

func (s *Session) makePage(c *Call) error {
	p := &s.page
	if p.file != nil {
		return abi.Errorf(unix.EEXIST, "the connection has a command page already")
	}
	footprint := quota.Footprint{Descriptors: 1, Mappings: 1, Bytes: abi.CommandPageBytes}
	err := s.Account.ChargeFootprint(footprint)
	if err != nil {
		return abi.Errorf(unix.EBUSY, "%v", err) // the client goes on without, and need not tell its user
	}
	p.file, p.mem, err = abi.MapSealedFile("roced-commands", abi.CommandPageBytes)
	if err != nil {
		s.Account.ReleaseFootprint(footprint)
		return abi.Errorf(unix.EBUSY, "%v", err)
	}
	p.CommandPage, c.Sending = abi.OpenCommandPage(p.mem), []int{int(p.file.Fd())}
	return nil
}

// take returns nil if the next message comes by the socket.
func (p *commandPage) take(buf []byte, seat *seat) (msg []byte) {
	if p.open {
		p.open = false
		seat.move(p.Core())
		msg = p.Await(buf, pagePatience)
	}
	if msg == nil {
		seat.leave()
	}
	return msg
}

// give reports false if the reply has to go by the socket.
func (p *commandPage) give(reply []byte, fds []int, open bool) bool {
	if p.file == nil {
		return false
	}
	if len(fds) > 0 {
		reply = nil
	}
	p.open = open
	return p.Reply(reply, open)
}

func (p *commandPage) close() {
	if p.file != nil {
		p.Reply(nil, false)
		_, _ = unix.Munmap(p.mem), p.file.Close() // both are known to be open
	}
}
