package port

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/bpf"
	"github.com/roced/roced/internal/linkmode"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

const (
	receiveBuffer = 8 << 20
	// A full socket makes QPs wait, where a full qdisc would drop their packets, so the buffer is smaller
	// than the usual qdisc. But it has to hold what waits for a few neighbours that do not answer ARP.
	udpSendBuffer = 512 << 10
	udpBatch      = 16
	maxDatagram   = 1 << 16
	anyMTU        = 1<<16 - 1
	// ipv6FlowInfo is IPV6_FLOWINFO, the option and control message for the traffic class and flow label.
	ipv6FlowInfo, flowLabelMask = 11, 1<<20 - 1
)

// udpPort needs no privilege. It has a socket for each address, so that the
// addresses of VLANs work, and so that other interfaces can have other nodes.
type udpPort struct {
	index int
	info  Info
	poll  int // an epoll descriptor over the sockets

	trainsRefused, labelsRefused atomic.Bool

	mu      sync.RWMutex // held for reading while a descriptor is in use
	sockets map[netip.Addr]int
	addrs   map[int32]netip.Addr

	// For the one receiver.
	messages messages
	buffers  []byte
	headers  [udpBatch][wire.IPv6Len + wire.UDPLen]byte
	events   [udpBatch]unix.EpollEvent
}

func openUDP(index int, addrs []netip.Addr, trains bool) (*udpPort, error) {
	p := &udpPort{
		index: index, sockets: map[netip.Addr]int{}, addrs: map[int32]netip.Addr{},
		messages: newMessages(udpBatch), buffers: make([]byte, udpBatch*maxDatagram),
		info: Info{Mode: linkmode.Off, Trains: trains, MaxMTU: anyMTU, SourcePort: wire.Port},
	}
	for i := range udpBatch {
		p.messages.setData(i, p.buffers[i*maxDatagram:][:maxDatagram])
	}
	probe, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open a UDP socket: %w", err)
	}
	growBuffer(probe, unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, receiveBuffer)
	size, _ := unix.GetsockoptInt(probe, unix.SOL_SOCKET, unix.SO_RCVBUF) // 0 gives the least backlog
	p.info.Backlog = max(size/2304, 64)                                   // what the kernel charges for such a packet
	_ = unix.Close(probe)
	p.poll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("epoll: %w", err)
	}
	err = p.SetAddresses(addrs)
	if err != nil {
		return nil, errors.Join(err, p.Close())
	}
	return p, nil
}

func (p *udpPort) bind(addr netip.Addr) (int, error) {
	type option struct{ level, name, value int }
	// An unconnected socket that forbids fragments sends IP ID 0, which the ICRC assumes.
	family, options := unix.AF_INET, []option{
		{unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_DO},
		{unix.IPPROTO_IP, unix.IP_RECVTOS, 1},
		{unix.IPPROTO_IP, unix.IP_RECVTTL, 1},
		{unix.IPPROTO_IP, unix.IP_MULTICAST_LOOP, 0},
	}
	if addr.Is6() {
		family, options = unix.AF_INET6, []option{
			{unix.IPPROTO_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_DO},
			{unix.IPPROTO_IPV6, unix.IPV6_RECVTCLASS, 1},
			{unix.IPPROTO_IPV6, unix.IPV6_RECVHOPLIMIT, 1},
			{unix.IPPROTO_IPV6, ipv6FlowInfo, 1},
			{unix.IPPROTO_IPV6, unix.IPV6_AUTOFLOWLABEL, 0},
			{unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_LOOP, 0},
			{unix.IPPROTO_UDP, unix.UDP_NO_CHECK6_RX, 1},
		}
	}
	options = append(options, option{unix.IPPROTO_IP, unix.IP_FREEBIND, 1}, option{unix.IPPROTO_UDP, unix.UDP_GRO, 1})
	if addr.IsMulticast() {
		options = append(options, option{unix.SOL_SOCKET, unix.SO_REUSEADDR, 1})
	}
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return 0, fmt.Errorf("open a UDP socket: %w", err)
	}
	for _, o := range options {
		err = errors.Join(err, unix.SetsockoptInt(fd, o.level, o.name, o.value))
	}
	if err == nil {
		err = bindUDP(fd, netip.AddrPortFrom(addr, wire.Port), p.index)
	}
	if err != nil {
		_ = unix.Close(fd)
		if errors.Is(err, unix.EADDRINUSE) {
			return 0, fmt.Errorf("UDP port %d is taken, by another roced or by the kernel's rdma_rxe module (%w); stop it", wire.Port, err)
		}
		return 0, fmt.Errorf("bind UDP port %d on %v: %w", wire.Port, addr, err)
	}
	growBuffer(fd, unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, receiveBuffer)
	growBuffer(fd, unix.SO_SNDBUFFORCE, unix.SO_SNDBUF, udpSendBuffer)
	return fd, nil
}

func (p *udpPort) Info() Info                         { return p.info.afterRefusal(&p.trainsRefused) }
func (p *udpPort) Queues() []Queue                    { return []Queue{p} }
func (p *udpPort) FD() int                            { return p.poll }
func (p *udpPort) Steer(wire.QPN, bool) error         { return nil }
func (p *udpPort) Counters() ([]rdma.Counter, uint64) { return bpf.CounterNames(), p.drops() }

func (p *udpPort) drops() (sum uint64) {
	p.mu.RLock()
	defer p.mu.RUnlock()
	for _, fd := range p.sockets {
		var info [unix.SK_MEMINFO_VARS]uint32
		if getsockopt(fd, unix.SOL_SOCKET, unix.SO_MEMINFO, &info) == nil {
			sum += uint64(info[unix.SK_MEMINFO_DROPS])
		}
	}
	return sum
}

func (p *udpPort) SetAddresses(addrs []netip.Addr) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for addr, fd := range p.sockets {
		if !slices.Contains(addrs, addr) {
			err = errors.Join(err, unix.EpollCtl(p.poll, unix.EPOLL_CTL_DEL, fd, nil), unix.Close(fd))
			delete(p.sockets, addr)
			delete(p.addrs, int32(fd))
		}
	}
	for _, addr := range addrs {
		if _, bound := p.sockets[addr]; bound {
			continue
		}
		fd, bindErr := p.bind(addr)
		if errors.Is(bindErr, unix.EAFNOSUPPORT) {
			continue // a kernel without IPv6, where GID 0 reaches only this node
		}
		if bindErr == nil {
			p.sockets[addr], p.addrs[int32(fd)] = fd, addr
			bindErr = unix.EpollCtl(p.poll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(fd)})
		}
		err = cmp.Or(err, bindErr) // mostly all fail alike
	}
	return err
}

func (p *udpPort) Close() error { return errors.Join(p.SetAddresses(nil), unix.Close(p.poll)) }

func (p *udpPort) Receive(out []Datagram) []Datagram {
	p.mu.RLock()
	defer p.mu.RUnlock()
	ready, _ := unix.EpollWait(p.poll, p.events[:], 0) // -1 if interrupted
	used := 0
	for _, event := range p.events[:max(ready, 0)] {
		if used == udpBatch {
			break
		}
		for range p.messages.receive(int(event.Fd), used) {
			out = p.appendMessage(out, used, p.addrs[event.Fd])
			used++
		}
	}
	return out
}

// appendMessage rebuilds the headers of a message, and cuts it where GRO has joined the packets of different QPs.
func (p *udpPort) appendMessage(out []Datagram, i int, dst netip.Addr) []Datagram {
	n, from, control := p.messages.received(i)
	flow, segment := wire.Flow{Src: from.Addr(), Dst: dst, SrcPort: from.Port()}, n
	for len(control) > 0 {
		h, data, rest, err := unix.ParseOneSocketControlMessage(control)
		if err != nil {
			break
		}
		value := int(data[0])
		if len(data) >= 4 {
			value = int(binary.NativeEndian.Uint32(data))
		}
		switch [2]int32{h.Level, h.Type} {
		case [2]int32{unix.IPPROTO_UDP, unix.UDP_GRO}:
			segment = value
		case [2]int32{unix.IPPROTO_IP, unix.IP_TOS}, [2]int32{unix.IPPROTO_IPV6, unix.IPV6_TCLASS}:
			flow.TrafficClass = uint8(value)
		case [2]int32{unix.IPPROTO_IP, unix.IP_TTL}, [2]int32{unix.IPPROTO_IPV6, unix.IPV6_HOPLIMIT}:
			flow.HopLimit = uint8(value)
		case [2]int32{unix.IPPROTO_IPV6, ipv6FlowInfo}:
			flow.FlowLabel = binary.BigEndian.Uint32(data) & flowLabelMask
		}
		control = rest
	}
	if segment < wire.BTHLen {
		return append(out, Datagram{})
	}
	e := wire.IPUDP(flow.Append(p.headers[i][:0]))
	e.SetLength(segment, 0)
	for rest := p.buffers[i*maxDatagram:][:n]; len(rest) > 0; {
		end := segment
		for end+wire.BTHLen <= len(rest) && wire.DestQPOf(rest[end:]) == wire.DestQPOf(rest) {
			end += segment
		}
		end = min(end, len(rest))
		out = append(out, Datagram{IPUDP: e, Payload: rest[:end], Segment: segment, UnknownID: e.Is4()})
		rest = rest[end:]
	}
	return out
}

func (p *udpPort) NewSender(_ int, stats *SendStats) (Sender, error) {
	m := newMessages(maxTrains)
	// One call takes the first trains that have the same source address.
	return newTrainSender(func(buf []byte, trains []train) (int, unix.Errno) {
		p.mu.RLock()
		defer p.mu.RUnlock()
		src, n := trains[0].path.flow.Src, 0
		fd, bound := p.sockets[src]
		if !bound {
			return 0, unix.EADDRNOTAVAIL
		}
		for ; n < len(trains) && trains[n].path.flow.Src == src; n++ {
			describe(m, n, buf, &trains[n], !p.labelsRefused.Load())
		}
		sent, errno := m.send(fd, n)
		// Once any program of the network namespace has leased a flow label for itself, the kernel refuses all that are not leased.
		if errno == unix.EINVAL && src.Is6() && trains[0].path.flow.FlowLabel != 0 && !p.labelsRefused.Load() {
			describe(m, 0, buf, &trains[0], false)
			sent, errno = m.send(fd, 1)
			p.labelsRefused.Store(errno == 0)
		}
		return sent, errno
	}, p.info.Trains, &p.trainsRefused, stats), nil
}

// describe makes a train the ith message.
func describe(m messages, i int, buf []byte, t *train, withLabel bool) {
	flow := &t.path.flow
	m.setData(i, buf[t.start:t.end])
	m.address(i, netip.AddrPortFrom(flow.Dst, wire.Port), t.path.index)
	level, class, hops := int32(unix.IPPROTO_IP), int32(unix.IP_TOS), int32(unix.IP_TTL)
	if flow.Src.Is6() {
		level, class, hops = unix.IPPROTO_IPV6, unix.IPV6_TCLASS, unix.IPV6_HOPLIMIT
	}
	binary.NativeEndian.PutUint32(m.addControl(i, level, class, 4), uint32(flow.TrafficClass))
	binary.NativeEndian.PutUint32(m.addControl(i, level, hops, 4), uint32(flow.HopLimit))
	if withLabel && flow.Src.Is6() && flow.FlowLabel != 0 {
		binary.BigEndian.PutUint32(m.addControl(i, level, ipv6FlowInfo, 4), flow.FlowLabel)
	}
	if t.count > 1 {
		binary.NativeEndian.PutUint16(m.addControl(i, unix.IPPROTO_UDP, unix.UDP_SEGMENT, 2), uint16(t.segment))
	}
}
