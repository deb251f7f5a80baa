package main

import (
	"log"
	"runtime"
	"sync/atomic"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

const (
	chunk    = 4096
	ringSize = 2048
	// txChunks is small so that the transmit buffers stay in cache.
	txChunks       = 256
	maxTxSkbBudget = 9 // XDP_MAX_TX_SKB_BUDGET, Linux 6.17
)

type ring[T any] struct {
	prod, cons *atomic.Uint32
	slots      []T
}

func mapRing[T any](fd int, page int64, o unix.XDPRingOffset) ring[T] {
	var slot T
	size := int(o.Desc) + ringSize*int(unsafe.Sizeof(slot))
	m := must(unix.Mmap(fd, page, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE))
	return ring[T]{
		prod:  (*atomic.Uint32)(unsafe.Pointer(&m[o.Producer])),
		cons:  (*atomic.Uint32)(unsafe.Pointer(&m[o.Consumer])),
		slots: unsafe.Slice((*T)(unsafe.Pointer(&m[o.Desc])), ringSize),
	}
}

// socket is the least that moves frames through AF_XDP. It shares no code with roced's port,
// so that a slow port cannot lower the ceiling that it is measured against.
type socket struct {
	fd         int
	rx, tx     ring[unix.XDPDesc]
	fill, done ring[uint64]
}

func open(ifindex, fillDepth int) *socket {
	fd := must(unix.Socket(unix.AF_XDP, unix.SOCK_RAW, 0))
	umem := must(unix.Mmap(-1, 0, (txChunks+fillDepth)*chunk, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_POPULATE))
	for i := range txChunks {
		copy(umem[i*chunk:], []byte{2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1, 0x88, 0xb5})
	}
	reg := unix.XDPUmemReg{Addr: uint64(uintptr(unsafe.Pointer(&umem[0]))), Len: uint64(len(umem)), Size: chunk}
	check(unix.SetsockoptString(fd, unix.SOL_XDP, unix.XDP_UMEM_REG, unsafe.String((*byte)(unsafe.Pointer(&reg)), unsafe.Sizeof(reg))))
	for _, opt := range []int{unix.XDP_UMEM_FILL_RING, unix.XDP_UMEM_COMPLETION_RING, unix.XDP_RX_RING, unix.XDP_TX_RING} {
		check(unix.SetsockoptInt(fd, unix.SOL_XDP, opt, ringSize))
	}
	var off unix.XDPMmapOffsets
	n := uint32(unsafe.Sizeof(off))
	if _, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_XDP, unix.XDP_MMAP_OFFSETS, uintptr(unsafe.Pointer(&off)), uintptr(unsafe.Pointer(&n)), 0); errno != 0 {
		log.Panic(errno)
	}
	s := &socket{
		fd:   fd,
		rx:   mapRing[unix.XDPDesc](fd, unix.XDP_PGOFF_RX_RING, off.Rx),
		tx:   mapRing[unix.XDPDesc](fd, unix.XDP_PGOFF_TX_RING, off.Tx),
		fill: mapRing[uint64](fd, unix.XDP_UMEM_PGOFF_FILL_RING, off.Fr),
		done: mapRing[uint64](fd, unix.XDP_UMEM_PGOFF_COMPLETION_RING, off.Cr),
	}
	for i := range fillDepth {
		s.fill.slots[i] = uint64(txChunks+i) * chunk
	}
	s.fill.prod.Store(uint32(fillDepth))
	check(unix.Bind(fd, &unix.SockaddrXDP{Flags: unix.XDP_USE_NEED_WAKEUP | unix.XDP_USE_SG, Ifindex: uint32(ifindex)}))
	_ = unix.SetsockoptInt(fd, unix.SOL_XDP, maxTxSkbBudget, 256) // older kernels keep 32
	return s
}

// send queues n frames, rings the doorbell and waits until all have left.
func (s *socket) send(n, size int) {
	p := s.tx.prod.Load()
	for range n {
		for left := size; left > 0; left -= chunk {
			d := unix.XDPDesc{Addr: uint64(p%txChunks) * chunk, Len: uint32(min(left, chunk))}
			if left > chunk {
				d.Options = unix.XDP_PKT_CONTD
			}
			s.tx.slots[p%ringSize] = d
			p++
		}
	}
	s.tx.prod.Store(p)
	for s.tx.cons.Load() != p {
		// EAGAIN only says that descriptors are left, which the loop sees for itself.
		_, _, _ = unix.RawSyscall6(unix.SYS_SENDTO, uintptr(s.fd), 0, 0, unix.MSG_DONTWAIT, 0, 0)
		s.done.cons.Store(s.done.prod.Load())
	}
}

// receive hands every waiting buffer back and counts the frames and bytes.
func (s *socket) receive() (frames, bytes int) {
	c, p, f := s.rx.cons.Load(), s.rx.prod.Load(), s.fill.prod.Load()
	if c == p {
		return 0, 0
	}
	for ; c != p; c, f = c+1, f+1 {
		d := s.rx.slots[c%ringSize]
		bytes += int(d.Len)
		if d.Options&unix.XDP_PKT_CONTD == 0 {
			frames++
		}
		s.fill.slots[f%ringSize] = d.Addr
	}
	s.rx.cons.Store(c)
	s.fill.prod.Store(f)
	return frames, bytes
}

// redirect steers every frame of the device to the socket.
func redirect(ifindex, fd int, mode link.XDPAttachFlags) link.Link {
	sockets := must(ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.XSKMap, KeySize: 4, ValueSize: 4, MaxEntries: 1}))
	check(sockets.Put(uint32(0), uint32(fd)))
	prog := must(ebpf.NewProgram(&ebpf.ProgramSpec{
		Type: ebpf.XDP, AttachType: ebpf.AttachXDP, Flags: unix.BPF_F_XDP_HAS_FRAGS, License: "MIT",
		Instructions: asm.Instructions{
			asm.LoadMapPtr(asm.R1, sockets.FD()), asm.Mov.Imm(asm.R2, 0), asm.Mov.Imm(asm.R3, 2),
			asm.FnRedirectMap.Call(), asm.Return(),
		},
	}))
	defer runtime.KeepAlive(sockets)
	return must(link.AttachXDP(link.XDPOptions{Program: prog, Interface: ifindex, Flags: mode}))
}
