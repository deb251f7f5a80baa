package port

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

// mmsghdr is struct mmsghdr.
type mmsghdr struct {
	unix.Msghdr
	length uint32
}

type messageRoom struct {
	iov     unix.Iovec
	control [128]byte
	name    [unix.SizeofSockaddrInet6]byte
}

// messages is the argument of sendmmsg and recvmmsg, made once.
type messages struct {
	headers []mmsghdr
	rooms   []messageRoom
}

func newMessages(n int) messages {
	m := messages{make([]mmsghdr, n), make([]messageRoom, n)}
	for i := range n {
		m.headers[i].Iov = &m.rooms[i].iov
		m.headers[i].SetIovlen(1)
	}
	return m
}

func (m messages) setData(i int, b []byte) {
	m.rooms[i].iov.Base = &b[0]
	m.rooms[i].iov.SetLen(len(b))
}

// putSockaddr writes a sockaddr_in or sockaddr_in6 and returns its length.
func putSockaddr(b []byte, a netip.AddrPort, scope int) int {
	clear(b)
	binary.BigEndian.PutUint16(b[2:], a.Port())
	if a.Addr().Is4() {
		binary.NativeEndian.PutUint16(b, unix.AF_INET)
		*(*[4]byte)(b[4:]) = a.Addr().As4()
		return unix.SizeofSockaddrInet4
	}
	binary.NativeEndian.PutUint16(b, unix.AF_INET6)
	*(*[16]byte)(b[8:]) = a.Addr().As16()
	binary.NativeEndian.PutUint32(b[24:], uint32(scope))
	return unix.SizeofSockaddrInet6
}

// address sets a message's destination and empties its control data.
func (m messages) address(i int, to netip.AddrPort, scope int) {
	h, room := &m.headers[i], &m.rooms[i]
	h.Name, h.Namelen = &room.name[0], uint32(putSockaddr(room.name[:], to, scope))
	h.Control = &room.control[0]
	h.SetControllen(0)
}

// addControl appends a control message and returns its n bytes of data.
func (m messages) addControl(i int, level, kind int32, n int) []byte {
	h := &m.headers[i]
	b := m.rooms[i].control[h.Controllen:][:unix.CmsgSpace(n)]
	clear(b)
	c := (*unix.Cmsghdr)(unsafe.Pointer(&b[0]))
	c.Level, c.Type = level, kind
	c.SetLen(unix.CmsgLen(n))
	h.SetControllen(int(h.Controllen) + len(b))
	return b[unix.CmsgLen(0):]
}

// send sends the first count messages. It returns how many went, or why the first did not.
func (m messages) send(fd, count int) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(unix.SYS_SENDMMSG, uintptr(fd), uintptr(unsafe.Pointer(&m.headers[0])), uintptr(count), unix.MSG_DONTWAIT, 0, 0)
	return max(int(n), 0), errno
}

// receive fills messages from the first given on, and returns how many.
func (m messages) receive(fd, first int) int {
	for i := first; i < len(m.headers); i++ {
		h, room := &m.headers[i], &m.rooms[i]
		h.Name, h.Namelen, h.Control = &room.name[0], uint32(len(room.name)), &room.control[0]
		h.SetControllen(len(room.control))
	}
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVMMSG, uintptr(fd), uintptr(unsafe.Pointer(&m.headers[first])),
		uintptr(len(m.headers)-first), unix.MSG_DONTWAIT, 0, 0)
	if errno != 0 {
		return 0
	}
	return int(n)
}

// received returns a message's length, sender and control data.
func (m messages) received(i int) (int, netip.AddrPort, []byte) {
	h, name := &m.headers[i], m.rooms[i].name[:]
	addr := netip.AddrFrom16([16]byte(name[8:]))
	if binary.NativeEndian.Uint16(name) == unix.AF_INET {
		addr = netip.AddrFrom4([4]byte(name[4:]))
	}
	return int(h.length), netip.AddrPortFrom(addr, binary.BigEndian.Uint16(name[2:])), m.rooms[i].control[:h.Controllen]
}

func bindUDP(fd int, a netip.AddrPort, scope int) error {
	var name [unix.SizeofSockaddrInet6]byte
	n := putSockaddr(name[:], a, scope)
	if _, _, errno := unix.Syscall(unix.SYS_BIND, uintptr(fd), uintptr(unsafe.Pointer(&name)), uintptr(n)); errno != 0 {
		return errno
	}
	return nil
}
