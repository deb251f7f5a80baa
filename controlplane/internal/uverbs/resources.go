package uverbs

import (
	"cmp"
	"iter"
	"maps"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"

	"github.com/roced/roced/controlplane/internal/nldev"
	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/internal/abi"
)

// The answers to "rdma resource". An object's number there is its handle, and so counts within its context.

// CMID is an rdma_cm ID that has an address.
type CMID struct {
	ID, QPN      uint32
	Link         string // empty for a listener on all
	Space, State string
	Src, Dst     netip.AddrPort
	PID          int
}

var (
	kernelSpaces   = map[string]uint32{"tcp": abi.UCMSpaceTCP, "udp": abi.UCMSpaceUDP, "ib": abi.UCMSpaceIB, "ipoib": abi.UCMSpaceIPoIB}
	kernelCMStates = map[string]uint8{"resolving": 1, "addr-resolved": 2, "route-resolved": 4, "bound": 7, "listen": 8, "device-removed": 9}
)

// kernelConnect is the kernel's one state for all from a request on.
const kernelConnect = 5

// A dump yields a link's objects of one kind from a position on, each with its own position.
type dump func(l *Link, from uint64) iter.Seq2[uint64, attributes]

// dumps has each kind's command, and the attribute of its table. That of a table's entries is the next.
var dumps = map[int]struct {
	table int
	dump  dump
}{
	nldev.CmdQPGet:      {nldev.QPs, ofContexts(func(c *context) *table[*queuePair] { return &c.qps }, describeQPs)},
	nldev.CmdCMIDGet:    {nldev.CMIDs, (*Link).dumpCMIDs},
	nldev.CmdCQGet:      {nldev.CQs, ofContexts(func(c *context) *table[*completionQueue] { return &c.cqs }, describeCQs)},
	nldev.CmdMRGet:      {nldev.MRs, ofContexts(func(c *context) *table[*region] { return &c.regions }, describeRegions)},
	nldev.CmdPDGet:      {nldev.PDs, ofContexts(func(c *context) *table[*domain] { return &c.pds }, describePDs)},
	nldev.CmdContextGet: {nldev.Contexts, (*Link).dumpContexts},
	nldev.CmdSRQGet:     {nldev.SRQs, ofContexts(func(c *context) *table[*sharedQueue] { return &c.srqs }, describeSRQs)},
}

// dumpPage returns the messages for as many objects as fit a reply, and the position of the next object, or 0.
func (l *Link) dumpPage(command int, from uint64) (messages []attributes, next uint64) {
	// Programs receive into a page.
	const tableBytes, maxMessages = 3400, abi.MaxReplyBytes/4096 - 1
	kind := dumps[command]
	var entries attributes
	endMessage := func() { messages, entries = append(messages, l.netlinkName().with(kind.table, entries)), nil }
	for position, object := range kind.dump(l, from) {
		if len(messages) == maxMessages {
			return messages, position
		}
		entries = entries.with(kind.table+1, object)
		if len(entries) > tableBytes {
			endMessage()
		}
	}
	if entries != nil {
		endMessage()
	}
	return messages, 0
}

func (l *Link) sortedContexts() []*context {
	l.server.mu.Lock()
	defer l.server.mu.Unlock()
	return slices.SortedFunc(maps.Keys(l.contexts), func(a, b *context) int { return cmp.Compare(a.serial, b.serial) })
}

func (c *context) netlinkOwner() attributes {
	return attributes{}.with(nldev.PID, uint32(c.Peer.PID)).with(nldev.ContextN, uint32(c.serial))
}

// ofContexts dumps one table of each context. A position is the context's serial number and the object's handle.
func ofContexts[T entry](tableOf func(*context) *table[T], describer func(*context) func(uint32, T) attributes) dump {
	return func(l *Link, from uint64) iter.Seq2[uint64, attributes] {
		return func(yield func(uint64, attributes) bool) {
			for _, c := range l.sortedContexts() {
				if c.serial < from>>32 {
					continue
				}
				describe := describer(c)
				for handle, object := range tableOf(c).all {
					position := c.serial<<32 | uint64(handle)
					if position >= from && !yield(position, append(describe(handle, object), c.netlinkOwner()...)) {
						return
					}
				}
			}
		}
	}
}

func describeQPs(*context) func(uint32, *queuePair) attributes {
	return func(_ uint32, qp *queuePair) attributes {
		attr := qp.Status().Attr
		a := attributes{}.with(nl.RDMA_NLDEV_ATTR_PORT_INDEX, uint32(portNumber)).with(nldev.LQPN, uint32(qp.Number())).
			with(nldev.Type, qp.params.QPType).with(nldev.State, uint8(attr.State)).with(nldev.SQPSN, uint32(attr.SQPSN)).with(nldev.PDN, qp.params.PDHandle)
		if attr.DestQP != 0 {
			a = a.with(nldev.RQPN, uint32(attr.DestQP)).with(nldev.RQPSN, uint32(attr.RQPSN))
		}
		return a
	}
}

func describeCQs(*context) func(uint32, *completionQueue) attributes {
	return func(handle uint32, cq *completionQueue) attributes {
		return attributes{}.with(nldev.CQN, handle).with(nldev.CQE, uint32(cq.Depth())).with(nldev.Users, uint64(cq.users.Load()))
	}
}

func describePDs(*context) func(uint32, *domain) attributes {
	return func(handle uint32, pd *domain) attributes {
		return attributes{}.with(nldev.PDN, handle).with(nldev.Users, uint64(pd.users.Load()))
	}
}

// describeRegions leaves out the keys, which would let one user reach another's memory.
func describeRegions(*context) func(uint32, *region) attributes {
	return func(handle uint32, mr *region) attributes {
		return attributes{}.with(nldev.MRN, handle).with(nldev.MRLength, mr.spec.Length).with(nldev.PDN, mr.spec.PD)
	}
}

func describeSRQs(c *context) func(uint32, *sharedQueue) attributes {
	const mostBytes = 480 // 40 QPs, which leaves the entry room in any message
	qps := map[*sharedQueue]attributes{}
	for _, qp := range c.qps.all {
		if len(qps[qp.srq]) < mostBytes {
			qps[qp.srq] = qps[qp.srq].with(nldev.QPs+1, attributes{}.with(nldev.LQPN, uint32(qp.Number())))
		}
	}
	return func(handle uint32, srq *sharedQueue) attributes {
		kind := uint8(srqTypeBasic)
		if srq.xrc.Load() {
			kind = abi.SRQTypeXRC
		}
		return attributes{}.with(nldev.SRQN, handle).with(nldev.Type, kind).with(nldev.QPs, qps[srq])
	}
}

func (l *Link) dumpContexts(from uint64) iter.Seq2[uint64, attributes] {
	return func(yield func(uint64, attributes) bool) {
		for _, c := range l.sortedContexts() {
			if c.serial >= from && !yield(c.serial, c.netlinkOwner()) {
				return
			}
		}
	}
}

func (l *Link) cmIDs() []CMID {
	return slices.DeleteFunc(l.server.config.CMIDs(), func(id CMID) bool { return id.Link != "" && id.Link != l.config.Name })
}

func (l *Link) dumpCMIDs(from uint64) iter.Seq2[uint64, attributes] {
	return func(yield func(uint64, attributes) bool) {
		for _, id := range slices.DeleteFunc(l.cmIDs(), func(id CMID) bool { return uint64(id.ID) < from }) {
			a := attributes{}.with(nldev.CMIDN, id.ID).with(nldev.PID, uint32(id.PID)).with(nldev.PortSpace, kernelSpaces[id.Space]).
				with(nldev.State, cmp.Or(kernelCMStates[id.State], kernelConnect)).withAddress(nldev.SrcAddr, id.Src).withAddress(nldev.DstAddr, id.Dst)
			if id.Link != "" {
				a = a.with(nl.RDMA_NLDEV_ATTR_PORT_INDEX, uint32(portNumber)).with(nldev.LQPN, id.QPN)
			}
			if !yield(uint64(id.ID), a) {
				return
			}
		}
	}
}

// withAddress adds a struct sockaddr_storage, unless there is no address.
func (a attributes) withAddress(kind int, address netip.AddrPort) attributes {
	if !address.IsValid() {
		return a
	}
	return a.with(kind, abi.NewUCMStorage(abi.NewUCMSockaddr(address)))
}

func (l *Link) netlinkSummary() attributes {
	var table attributes
	u := l.server.Usage(l.config.Name)
	counts := []int64{u[quota.Domains], u[quota.CompletionQueues], u[quota.QueuePairs], int64(len(l.cmIDs())), u.Regions(), u[quota.Connections], u[quota.SharedQueues]}
	for i, name := range []string{"pd", "cq", "qp", "cm_id", "mr", "ctx", "srq"} {
		table = table.with(nl.RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY,
			attributes{}.with(nl.RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_NAME, name).with(nl.RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_CURR, uint64(counts[i])))
	}
	return l.netlinkName().with(nl.RDMA_NLDEV_ATTR_RES_SUMMARY, table)
}
