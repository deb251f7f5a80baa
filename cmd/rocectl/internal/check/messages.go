package check

import (
	"bytes"
	"encoding/binary"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
)

// The library's messages. preload/check/link.h lists the values of each.
const (
	msgHello = iota
	msgSite
	msgOpen
	msgClose
	msgExit
	msgCommand
	msgTracks
	msgRefused
	msgFailed
	msgOverrun
	msgReads
	msgChanged
	msgLost
	msgStale
)

type messageHeader struct {
	Kind, Waits uint16
	Site        uint32
	Context     uint64
	Values      [8]uint64
}

type message struct {
	messageHeader
	payload []byte
	fds     []int // those that no handler takes are closed
}

const (
	headerBytes     = 80
	maxMessageBytes = 8192
)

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
	if abi.Unmarshal(buf[:n], &m.messageHeader) != nil {
		return nil, errEnded
	}
	m.payload = bytes.Clone(buf[headerBytes:n])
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
	defer func() {
		for _, fd := range m.fds {
			unix.Close(fd)
		}
	}()
	switch {
	case m.Kind == msgHello:
		c.greet(p, m)
	case p.node == nil:
	case m.Kind == msgSite:
		addresses := make([]uint64, len(m.payload)/8)
		_, _ = binary.Decode(m.payload, binary.NativeEndian, addresses) // they fit
		p.sites[m.Site] = c.newSite(p, addresses)
	case m.Kind == msgOpen:
		c.open(p, m)
	case m.Kind == msgExit:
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
	v := m.Values
	q := d.qps[uint32(v[0])] // for the messages that begin with one
	switch {
	case m.Kind == msgClose && d.user == d.owner:
		c.settle(d)
		c.reportLeaks(d, "ibv_close_device")
		d.closed = at
	case m.Kind == msgCommand && v[1] <= uint64(len(m.payload)) && v[2] <= uint64(len(m.payload))-v[1]:
		request, err := abi.ParseCommand(m.payload[:v[1]])
		if err != nil {
			break
		}
		if m.Waits != 0 {
			c.settle(d)
		}
		c.follow(d, &command{
			Request: request, site: at, errno: syscall.Errno(v[0]), data: m.payload[v[1]:][:v[2]], text: string(m.payload[v[1]+v[2]:]),
			memlock: v[3], mayLock: v[4] != 0,
		})
	case m.Kind == msgRefused:
		c.postRefused(d, at, refusedPost{syscall.Errno(v[0]), v[1], uint32(v[2]), v[3], v[4], int32(v[5]), v[6], v[7] != 0})
	case m.Kind == msgLost:
		return c.memoryLost(d, at, uint32(v[0]), cause.Range{Start: v[1], Length: v[2]}, v[3])
	case m.Kind == msgStale:
		c.staleSGE(d, q, at, v[1], uint32(v[2]), cause.Range{Start: v[3], Length: v[4]}, v[5] != 0)
	case q == nil:
	case m.Kind == msgTracks:
		q.tracks = map[cause.Queue]uint64{cause.SendQueue: v[1], cause.ReceiveQueue: v[2]}
	case m.Kind == msgFailed:
		c.completionFailed(q, at, v[1], uint32(v[2]))
	case m.Kind == msgOverrun:
		c.overrun(q, at, v[1], v[2], v[3])
	case m.Kind == msgReads:
		c.readsUnderWay(q, at, v[1])
	case m.Kind == msgChanged:
		return c.bufferChanged(q, at, v[1], cause.Range{Start: v[2], Length: v[3]}, v[4], v[5] != 0, v[6] != 0)
	}
	return false
}

func (c *Checker) greet(p *process, m *message) {
	runDir, name, _ := strings.Cut(strings.TrimRight(string(m.payload), "\x00"), "\x00")
	p.node, p.name = c.nodeAt(c.root+runDir, fileID{m.Values[2], m.Values[3]}), name
	p.stderr, p.maps, p.memory = m.takeFile(), m.takeFile(), m.takeFile()
	p.readMaps()
	if parent := c.processes[m.Values[1]]; parent != nil {
		c.catchUpWith(parent)
		p.parent = parent
	}
	c.processes[m.Values[0]] = p
}

func (c *Checker) open(p *process, m *message) {
	d := newDevice(p, string(m.payload))
	p.devices[m.Context] = d
	if len(m.fds) == 0 {
		c.report.add(p, warning(failed, "the daemon does not report on QPs, so failures cannot be explained").
			fix("raise roced's limit on open files"))
		return
	}
	d.watch, m.fds = newWatch(m.fds[0]), m.fds[1:]
	c.watched = append(c.watched, d)
}
