package uverbs

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/controlplane/internal/session"
	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/trace"
)

// ringSlack is how far the dataplane's limit on rings lies above ours, so that
// a client meets the one that has a setting's name.
const ringSlack = 2<<30 + 1<<20 // the two rings of the largest QP

// context is a connection that has opened a device, and the objects it owns.
type context struct {
	*session.Session
	server  *Server
	link    *Link
	client  *dataplane.Client
	async   *eventQueue
	started bool          // GET_CONTEXT has run
	call    *session.Call // the command in progress
	caller  caller        // who gave it
	moves   moveSocket    // of the process that opened the context
	watch   *watch        // nil unless the client is being checked

	track      *trace.Track // nil unless it is traced
	lastVerb   trace.Event  // see traceVerb
	endOfVerbs trace.Time   // of those before it

	pds      table[*domain]
	tds      table[*threadDomain]
	dms      table[*deviceMemory]
	xrcds    table[*xrcHandle]
	regions  table[*region]
	windows  table[*window]
	channels table[*completionChannel]
	cqs      table[*completionQueue]
	srqs     table[*sharedQueue]
	qps      table[*queuePair]
	ahs      table[*addressHandle]
	byKey    map[uint32]*region
	groups   map[netip.Addr]int // how many of its QPs are attached to each

	// Under Server.mu.
	serial uint64 // orders the contexts of a node
	mapped bool   // client has its doorbell area
}

// OpenContext is the session.Opener for abi.FileVerbs.
func (s *Server) OpenContext(conn *session.Session, call *session.Call) (session.File, error) {
	device := unix.ByteSliceToString(conn.Hello.Device[:])
	link, err := s.findLink(device)
	if err != nil {
		return nil, err
	}
	if link.config.Device == nil {
		return nil, abi.Errorf(unix.ENODEV, "%s is a hardware device; open it through the system's libibverbs", device)
	}
	c := &context{
		Session: conn, server: s, link: link, byKey: map[uint32]*region{}, groups: map[netip.Addr]int{},
		pds:      table[*domain]{noun: "PD", users: "QPs, SRQs, regions, windows, address handles or parent domains"},
		tds:      table[*threadDomain]{noun: "thread domain", users: "parent domains"},
		dms:      table[*deviceMemory]{noun: "device memory", users: "memory regions"},
		xrcds:    table[*xrcHandle]{noun: "XRC domain", users: "QPs or SRQs"},
		regions:  table[*region]{noun: "memory region"},
		windows:  table[*window]{noun: "memory window"},
		channels: table[*completionChannel]{noun: "completion channel", users: "CQs"},
		cqs:      table[*completionQueue]{noun: "CQ", users: "send and receive queues"},
		srqs:     table[*sharedQueue]{noun: "SRQ", users: "QPs"},
		qps:      table[*queuePair]{noun: "QP"},
		ahs:      table[*addressHandle]{noun: "address handle"},
	}
	c.async, err = newEventQueue(true)
	if err != nil {
		return nil, err
	}
	if !c.enter() {
		c.async.Close()
		return nil, abi.Errorf(unix.ENODEV, "%s has been removed", device)
	}

	// A local client that sends its memory files asks to be reached through them.
	config := dataplane.ClientConfig{
		Owner: dataplane.Owner{PID: conn.Peer.PID, Program: conn.Peer.Comm},
		Local: conn.Local && len(call.Received) == 0, RingBytes: s.config.Ledger.Limits().ClientRingBytes + ringSlack,
		OnMapping: func(bytes int64) error {
			return c.Account.Charge(quota.Usage{quota.Mappings: 1, quota.MappedBytes: bytes})
		},
	}
	if err := takeMemory(conn, call, &config); err != nil {
		c.leave()
		return nil, err
	}
	c.client, err = link.config.Device.NewClient(config)
	if err != nil {
		c.leave()
		return nil, err
	}
	c.setMapped(true)
	c.startTrace()
	call.Sending = append([]int{int(c.client.RingFile().Fd())}, c.client.WakeFDs()...)
	info, err := c.client.RingFile().Stat()
	if err == nil {
		err = c.Account.Charge(quota.Usage{quota.Descriptors: int64(len(call.Sending)) + 3, quota.Mappings: 1, quota.MappedBytes: info.Size()})
	}
	if err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// enter keeps the link's device open until leave.
func (c *context) enter() bool {
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	if c.link.removed {
		return false
	}
	c.server.opened++
	c.serial = c.server.opened
	c.link.contexts[c] = true
	c.link.refreshCountersIn(0)
	c.link.open.Add(1)
	return true
}

func (c *context) leave() {
	c.server.mu.Lock()
	delete(c.link.contexts, c)
	c.link.refreshCountersIn(0)
	c.server.mu.Unlock()
	c.async.close()
	c.link.open.Done()
}

// Close frees everything. The client's descriptors end only afterwards, when
// the engine has let go of its rings, so that the client may then flush them.
func (c *context) Close() {
	c.moves.close()
	c.traceLastVerb()
	c.linger()
	c.setMapped(false)
	for _, qp := range c.qps.objects {
		if qp.shared != nil {
			c.releaseShared(qp)
		} else {
			c.unlist(qp)
		}
	}
	for group := range c.groups {
		c.link.leave(group)
	}
	c.client.Close()
	for _, h := range c.xrcds.objects {
		c.link.releaseXRCD(h.xrcDomain)
	}
	c.closeWatch()
	for _, channel := range c.channels.objects {
		channel.events.close()
	}
	c.leave()
}

// eventSource is an object that has asynchronous events.
type eventSource struct {
	queue   *eventQueue
	element uint64
	count   eventCount
}

func (s *eventSource) raise(kind rdma.EventType) {
	s.queue.post(event{element: s.element, kind: kind}, &s.count)
}

func (s *eventSource) withdraw() uint32 { return s.queue.withdraw(s.element, &s.count) }

func mmInfo(m dataplane.Mapping) abi.MMInfo { return abi.MMInfo{Offset: m.Offset, Size: m.Size} }
