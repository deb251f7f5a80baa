package uverbs

import (
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/nic"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// XRC domains and their receive QPs are the only objects that contexts share. Each lives until its last handle is closed,
// and each handle is charged as if it were the object.

// inode names a domain. Whoever can open the file may use it.
type inode struct{ device, number uint64 }

// xrcDomains are those of one link.
type xrcDomains struct {
	mu     sync.Mutex // also guards each one's fields
	byFile map[inode]*xrcDomain
}

type xrcDomain struct {
	*dataplane.XRCDomain
	name    inode
	pin     int // a descriptor that keeps the inode's number from being reused; -1 if the domain is private
	handles int
	qps     map[wire.QPN]*sharedQP
}

// xrcHandle is a context's hold on a domain.
type xrcHandle struct {
	resource
	*xrcDomain
}

// sharedQP is a receive QP. A handle of it is a queuePair too, in its context's table.
type sharedQP struct {
	main *queuePair // the one in the link's index, which no context has

	mu      sync.Mutex // workers take it
	handles map[*queuePair]bool
}

// sharedHandles is a bit that the handle of no other QP has.
const sharedHandles = 1 << 30

// pinFile holds a file's inode, but not the program's open file with its locks.
func pinFile(received []int) (pin int, name inode, err error) {
	if len(received) != 1 {
		return -1, name, abi.Errorf(unix.EBADF, "the XRC domain's file is not open")
	}
	if flags, _ := unix.FcntlInt(uintptr(received[0]), unix.F_GETFL, 0); flags&unix.O_PATH != 0 {
		return -1, name, abi.Errorf(unix.EBADF, "the XRC domain's file is open with O_PATH, which proves no right to it")
	}
	var stat unix.Stat_t
	if err := unix.Fstat(received[0], &stat); err != nil {
		return -1, name, err
	}
	pin, err = unix.Open(fmt.Sprint("/proc/self/fd/", received[0]), unix.O_PATH|unix.O_CLOEXEC, 0)
	return pin, inode{stat.Dev, stat.Ino}, err
}

func (c *context) openXRCD(cmd abi.OpenXRCDCmd) (abi.HandleResp, error) {
	if err := c.nic().Require(nic.XRC); err != nil {
		return abi.HandleResp{}, err
	}
	// A domain is a client of the dataplane, with a ring file and an eventfd for each worker.
	cost := quota.Usage{quota.XRCDomains: 1, quota.Descriptors: 2 + int64(len(c.client.WakeFDs())), quota.Mappings: 2}
	h := new(xrcHandle)
	return add(c, &c.xrcds, h, cost, func() (err error) {
		fresh := &xrcDomain{pin: -1, qps: map[wire.QPN]*sharedQP{}}
		if cmd.FD != -1 {
			fresh.pin, fresh.name, err = pinFile(c.call.Received)
			if err != nil {
				return err
			}
		}
		h.xrcDomain, err = c.holdXRCD(fresh, cmd.OFlags)
		if h.xrcDomain != fresh {
			fresh.unpin()
		}
		return err
	})
}

func (d *xrcDomain) unpin() {
	if d.pin >= 0 {
		_ = unix.Close(d.pin) // nothing was written
	}
}

// holdXRCD returns the domain that has the file of a fresh one, or else makes that.
func (c *context) holdXRCD(fresh *xrcDomain, flags uint32) (d *xrcDomain, err error) {
	all, private := &c.link.xrc, fresh.pin < 0
	all.mu.Lock()
	defer all.mu.Unlock()
	if !private {
		d = all.byFile[fresh.name]
	}
	switch {
	case d != nil && flags&unix.O_EXCL != 0:
		return nil, cause.Errorf(cause.InUse, unix.EINVAL, "the file has an XRC domain already, and O_EXCL is set")
	case d != nil:
		d.handles++
		return d, nil
	case !private && flags&unix.O_CREAT == 0:
		return nil, cause.Errorf(cause.Other, unix.EAGAIN, "the file has no XRC domain, and O_CREAT is not set")
	}
	fresh.XRCDomain, err = c.link.config.Device.NewXRCDomain(dataplane.Owner{PID: c.Peer.PID, Program: c.Peer.Comm})
	if err != nil {
		return nil, err
	}
	fresh.handles = 1
	if !private {
		all.byFile[fresh.name] = fresh
	}
	return fresh, nil
}

func (l *Link) releaseXRCD(d *xrcDomain) {
	l.xrc.mu.Lock()
	d.handles--
	last := d.handles == 0
	if last && d.pin >= 0 {
		delete(l.xrc.byFile, d.name)
	}
	l.xrc.mu.Unlock()
	if last {
		d.Close()
		d.unpin()
	}
}

func (c *context) closeXRCD(cmd abi.HandleCmd) error {
	return destroy(c, &c.xrcds, cmd.Handle, func(h *xrcHandle) error {
		c.link.releaseXRCD(h.xrcDomain)
		return nil
	})
}

func (c *context) createXRCSRQ(cmd abi.CreateXSRQCmd, basic abi.CreateSRQCmd) (resp createSRQResp, err error) {
	srq := new(sharedQueue)
	xrcd, err := c.xrcds.getPart(&srq.resource, cmd.XRCDHandle)
	if err != nil {
		return resp, err
	}
	cq, err := c.cqs.getPart(&srq.resource, cmd.CQHandle)
	if err != nil {
		return resp, err
	}
	resp, err = c.addSRQ(srq, basic)
	if err != nil {
		return resp, err
	}
	resp.Core.SRQN, err = c.client.JoinXRC(xrcd.XRCDomain, srq.SRQ, cq.CQ)
	if err != nil {
		_, _ = c.destroySRQ(abi.ObjectCmd{Handle: resp.Core.SRQHandle}) // nothing uses it yet
	}
	srq.xrc.Store(err == nil)
	return resp, err
}

// createSharedQP makes a receive QP.
func (c *context) createSharedQP(p abi.QPParams) (abi.CreateQPResp, error) {
	return c.addSharedHandle(p, func(h *queuePair) error {
		main := &queuePair{owner: c, creator: h.creator, params: h.params}
		h.shared = &sharedQP{main: main, handles: map[*queuePair]bool{h: true}}
		err := c.createListed(main, h.xrcd.CreateQP, dataplane.QPSpec{OnEvent: h.shared.raise, Watcher: c.watcher()})
		if err == nil {
			c.link.xrc.mu.Lock()
			defer c.link.xrc.mu.Unlock()
			h.xrcd.qps[main.Number()] = h.shared
		}
		return err
	})
}

func (c *context) openQP(cmd abi.OpenQPCmd) (abi.CreateQPResp, error) {
	return c.addSharedHandle(abi.QPParams{UserHandle: cmd.UserHandle, PDHandle: cmd.PDHandle}, func(h *queuePair) error {
		c.link.xrc.mu.Lock()
		defer c.link.xrc.mu.Unlock()
		s := h.xrcd.qps[wire.QPN(cmd.QPN)]
		if s == nil || rdma.QPType(cmd.QPType) != rdma.QPTypeXRCRecv {
			return abi.Errorf(unix.EINVAL, "the XRC domain has no QP %d of type %v", cmd.QPN, rdma.QPType(cmd.QPType))
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		h.shared, s.handles[h] = s, true
		return nil
	})
}

// addSharedHandle makes a handle, which attach leads to a receive QP.
func (c *context) addSharedHandle(p abi.QPParams, attach func(*queuePair) error) (resp abi.CreateQPResp, err error) {
	h := &queuePair{
		owner: c, creator: *c.caller.peer, params: abi.QPParams{QPType: uint8(rdma.QPTypeXRCRecv)},
		async: eventSource{queue: c.async, element: p.UserHandle}, listed: true,
	}
	h.xrcd, err = c.xrcds.getPart(&h.resource, p.PDHandle)
	if err != nil {
		return resp, err
	}
	if err := c.acquire(&h.resource, quota.Usage{quota.QueuePairs: 1}, func() error { return attach(h) }); err != nil {
		return resp, err
	}
	h.QP = h.shared.main.QP
	c.qps.next = sharedHandles | c.qps.next%(sharedHandles/2)
	return abi.CreateQPResp{QPHandle: c.qps.add(h), QPN: uint32(h.Number())}, nil
}

// raise gives an event to every process that has the QP open.
func (s *sharedQP) raise(kind rdma.EventType) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for h := range s.handles {
		h.async.raise(kind)
	}
}

// releaseShared gives up a handle. The last one takes the QP along.
func (c *context) releaseShared(h *queuePair) {
	h.inspecting.Lock()
	h.listed = false
	h.inspecting.Unlock()
	s := h.shared
	c.link.xrc.mu.Lock()
	s.mu.Lock()
	delete(s.handles, h)
	last := len(s.handles) == 0
	s.mu.Unlock()
	if last {
		delete(h.xrcd.qps, h.Number())
	}
	c.link.xrc.mu.Unlock()
	if !last {
		return
	}
	c.unlist(s.main)
	if h.Destroy() != nil { // it goes with its domain
		h.Fail("its last handle was closed while a copy was blocked")
	}
}

// closeSharedQP cannot fail, so the handle goes before the wait.
func (c *context) closeSharedQP(handle uint32, h *queuePair) {
	c.qps.remove(handle, h)
	_ = c.call.Meanwhile(func() error {
		c.releaseShared(h)
		return nil
	})
}
