package check

import (
	"os"
	"slices"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/nic"
	"github.com/roced/roced/internal/rdma"
)

// What roced allows, and a NIC or its driver does not.

func (d *device) noteLimits(r abi.QueryDeviceResp) {
	d.limits = map[nic.Limit]uint32{
		nic.SGEs: r.MaxSGE, nic.ReadsIn: r.MaxQPRdAtom, nic.ReadsOut: r.MaxQPInitRdAtom, nic.Requests: r.MaxQPWR, nic.Receives: r.MaxQPWR,
	}
}

// judgeSize spares a size that the program has evidently taken from the device.
func (c *Checker) judgeSize(d *device, cmd *command, name string, limit nic.Limit, size uint32) {
	strictest := nic.Strictest(limit)
	if strictest.Check(limit, name, size) == nil || size == d.limits[limit] {
		return
	}
	f := warning(beyondNIC, "%s asks for a %s of %d, and %s allows %d", cmd.verb().name, name, size, strictest.Title, strictest.Limits[limit])
	if limit == nic.Inline {
		f.fix("ask for less, or try again with less if the call fails")
	}
	c.report.add(d.user, f.at(cmd.site, "called").about(name))
}

// judgePathMTU finds a path MTU that roced has allowed because the peer is on the same link.
func (c *Checker) judgePathMTU(q *qp, at *site) {
	n, mtu := q.device.owner.node, q.attr.PathMTU.Bytes()
	exceeds := func(l admin.Link) bool { return l.Name == q.device.name && l.ActiveMTU > 0 && mtu > l.ActiveMTU }
	if slices.ContainsFunc(n.refreshed().links, exceeds) {
		n.refresh() // the MTU may have been raised
	}
	if i := slices.IndexFunc(n.links, exceeds); i >= 0 {
		c.report.add(q.device.user, fault(sameHostOnly, "%v has a path MTU of %d, and its port an active MTU of %d; that works only because its peer is on the same host",
			q, mtu, n.links[i].ActiveMTU).at(at, "set"))
	}
}

var pageBytes = uint64(os.Getpagesize())

// judgeIOVA reports whether a registration has the fault.
func (c *Checker) judgeIOVA(d *device, cmd *command) bool {
	req := decode[abi.RegMRCmd](cmd.Body)
	if req.Start%pageBytes == req.HCAVA%pageBytes {
		return false
	}
	c.report.add(d.user, fault(iovaOffset, "IOVA %#x is at offset %d of its page and address %#x at %d, which Linux refuses with EINVAL",
		req.HCAVA, req.HCAVA%pageBytes, req.Start, req.Start%pageBytes).at(cmd.site, "registered"))
	return true
}

// pinnedBytes is what Linux charges for a region: its whole pages, also if other regions have them.
func (r *region) pinnedBytes() uint64 {
	if r.access&rdma.AccessOnDemand != 0 || r.ofBuffer || r.addresses.Length == 0 {
		return 0
	}
	return (r.addresses.Start%pageBytes + r.addresses.Length + pageBytes - 1) / pageBytes * pageBytes
}

// pin only warns of Linux's default limit, which nobody has chosen and hosts with a NIC raise, and only warns a process that is exempt.
func (c *Checker) pin(d *device, cmd *command, r *region) {
	const defaultLimit = 8 << 20
	d.owner.pinned += r.pinnedBytes()
	if r.pinnedBytes() == 0 || d.owner.pinned <= cmd.memlock {
		return
	}
	f := fault(memlock, "registering %v brings the process to %d KiB of locked memory, and ulimit -l is %d KiB, so on a NIC it fails with ENOMEM",
		r.addresses, d.owner.pinned>>10, cmd.memlock>>10)
	if cmd.mayLock {
		f.Message += " unless the process has CAP_IPC_LOCK, as this one does"
	}
	if cmd.mayLock || cmd.memlock == defaultLimit {
		f.Severity = severityWarning
	}
	c.report.add(d.user, f.at(cmd.site, "registered"))
}

// unpin is for a region that ends or changes.
func (c *Checker) unpin(d *device, r *region) {
	d.owner.pinned -= r.pinnedBytes()
	if r.lost.Length > 0 {
		r.lost = cause.Range{}
		c.ask(d, cause.Request{Key: r.key})
	}
}

var waysToLose = map[uint32]string{
	byFree: "freed", byFreeAndUnmap: "freed, which unmapped it", byMunmap: "unmapped", byMmap: "mapped anew", byMremap: "remapped",
	byMadvDontneed: "dropped by MADV_DONTNEED", byMadvRemove: "dropped by madvise",
}

// memoryLost notes that the program has given back part of a region, or has it again. It reports whether that harms the region.
func (c *Checker) memoryLost(d *device, at *site, key uint32, lost cause.Range, how uint32) bool {
	r := d.regions[key]
	if r == nil || waysToLose[how] == "" {
		return false
	}
	if how == byMadvDontneed {
		d.user.readMaps()
		if d.user.mappingAt(lost.Start).shared { // the same pages come back
			return false
		}
	}
	r.lost, r.lostHow, r.lostAt = lost, waysToLose[how], at
	if r.access&(rdma.AccessRemoteRead|rdma.AccessRemoteWrite|rdma.AccessRemoteAtomic|rdma.AccessMWBind) != 0 {
		c.ask(d, cause.Request{Key: key, Lost: lost})
	}
	return true
}
