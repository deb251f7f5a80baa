package check

import (
	"bytes"
	"encoding/binary"
	"io"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/ipc"
)

type message struct {
	checkMessage
	payload []byte
	fds     []int // those that no handler takes are closed
}

const maxMessageBytes = 8192

func receive(socket int) (*message, error) {
	var buf [maxMessageBytes]byte
	var control [64]byte
	n, controlBytes, _, _, err := unix.Recvmsg(socket, buf[:], control[:], unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return nil, err
	}
	m := new(message)
	if parts, _ := unix.ParseSocketControlMessage(control[:controlBytes]); len(parts) > 0 {
		m.fds, _ = unix.ParseUnixRights(&parts[0])
	}
	if abi.Unmarshal(buf[:n], &m.checkMessage) != nil {
		return nil, io.EOF
	}
	m.payload = bytes.Clone(buf[binary.Size(m.checkMessage):n])
	return m, nil
}

// takeFile returns the next descriptor, or nil.
func (m *message) takeFile() *os.File {
	if len(m.fds) == 0 {
		return nil
	}
	fd := m.fds[0]
	m.fds = m.fds[1:]
	return os.NewFile(uintptr(fd), "a checked process's file")
}

// handle returns the reply.
func (c *Checker) handle(p *process, m *message) byte {
	defer func() { ipc.CloseFDs(m.fds) }()
	switch {
	case m.Kind == checkHello:
		c.hello(p, m)
	case p.node == nil:
	case m.Kind == checkSite:
		addresses := make([]uint64, len(m.payload)/8)
		_, _ = binary.Decode(m.payload, binary.NativeEndian, addresses) // they fit
		p.sites[m.Site] = c.newSite(p, addresses)
	case m.Kind == checkOpen:
		c.open(p, m)
	case m.Kind == checkCMCommand:
		if raw, cmd := m.exchange(p.site(m.Site)); cmd != nil {
			c.followCM(p, raw, cmd)
		}
	case m.Kind == checkCall:
		c.callRefused(p, p.site(m.Site), string(m.payload), m.Call)
	case m.Kind == checkUnacknowledged:
		c.report.add(p, warning(cause.EventNotAcked, "%v", decode[abi.UnacknowledgedCmd](m.payload)).at(p.site(m.Site), "called"))
	case m.Kind == checkExit:
		c.settleAll(p)
		for _, d := range p.devices {
			c.reportLeaks(d, "exit")
		}
	default:
		if d := p.device(m.Context); d != nil {
			d.user = p
			return abi.Bit(c.handleOn(d, p.site(m.Site), m))
		}
	}
	return 0
}

func (c *Checker) handleOn(d *device, at *site, m *message) bool {
	q := d.qps[m.QPN]
	switch {
	case m.Kind == checkClose && d.user == d.owner:
		c.settle(d)
		c.reportLeaks(d, "ibv_close_device")
		d.closed = at
	case m.Kind == checkCommand:
		c.commandEnded(d, at, m)
	case m.Kind == checkRefused:
		c.postRefused(d, at, m.Refused)
	case m.Kind == checkLost:
		return c.memoryLost(d, at, m.Lost.Key, cause.Range{Start: m.Lost.Addr, Length: m.Lost.Length}, m.Lost.How)
	case m.Kind == checkStale:
		c.staleSGE(d, q, at, m.Stale)
	case m.Kind == checkReading:
		d.reading = at
	case q == nil:
	case m.Kind == checkDatagram:
		c.datagramPosted(q, at, m.Datagram)
	case m.Kind == checkTracks:
		q.tracks = map[cause.Queue]uint64{cause.SendQueue: m.Tracks.Sends, cause.ReceiveQueue: m.Tracks.Receives}
	case m.Kind == checkFailed:
		c.completionFailed(q, at, m.Failed.ID, m.Failed.Status)
	case m.Kind == checkOverrun:
		c.overrun(q, at, m.Overrun)
	case m.Kind == checkReads:
		c.readsUnderWay(q, at, m.Reads)
	case m.Kind == checkChanged:
		return c.bufferChanged(q, at, m.Changed)
	}
	return false
}

// exchange returns the bytes of the command that a message carries, and its reply. The reply is nil if the message is malformed.
func (m *message) exchange(at *site) ([]byte, *command) {
	r := m.Command
	if uint64(r.CommandLength)+uint64(r.DataLength) > uint64(len(m.payload)) {
		return nil, nil
	}
	reply := m.payload[r.CommandLength:]
	return m.payload[:r.CommandLength], &command{
		site: at, errno: syscall.Errno(r.Errno), data: reply[:r.DataLength], text: string(reply[r.DataLength:]),
		memlock: r.Memlock, mayLock: r.MayLock,
	}
}

func (c *Checker) commandEnded(d *device, at *site, m *message) {
	raw, cmd := m.exchange(at)
	request, err := abi.ParseCommand(raw)
	if err != nil {
		return
	}
	if m.Waits {
		c.settle(d)
	}
	cmd.Request = request
	c.follow(d, cmd)
}

func (c *Checker) hello(p *process, m *message) {
	runDir, names, _ := strings.Cut(strings.TrimRight(string(m.payload), "\x00"), "\x00")
	p.node = c.nodeAt(c.root+runDir, fileID{m.Hello.RunDirDevice, m.Hello.RunDirInode})
	p.host, p.name, _ = strings.Cut(names, "\x00")
	p.stderr, p.maps, p.memory = m.takeFile(), m.takeFile(), m.takeFile()
	p.readMaps()
	if parent := c.processes[m.Hello.ParentID]; parent != nil {
		c.catchUpWith(parent)
		p.parent = parent
	}
	c.processes[m.Hello.ID] = p
}

func (c *Checker) open(p *process, m *message) {
	d := newDevice(p, string(m.payload))
	p.devices[m.Context] = d
	if len(m.fds) == 0 {
		c.report.add(p, warning(failed, "the daemon does not report on QPs, so failures cannot be explained").
			fix("raise roced's limit on open files"))
		return
	}
	d.watch, m.fds = &watch{fd: m.fds[0]}, m.fds[1:]
	c.watched = append(c.watched, d)
}
