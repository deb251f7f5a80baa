package uverbs

import (
	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/rdma"
)

// A kind is a kind of object that has asynchronous events.
type kind uint8

const (
	aDevice kind = iota // or its port
	aQP
	aCQ
	anSRQ
)

var eventKinds = map[rdma.EventType]kind{
	rdma.EventQPFatal: aQP, rdma.EventQPRequestError: aQP, rdma.EventQPAccessError: aQP,
	rdma.EventEstablished: aQP, rdma.EventSQDrained: aQP, rdma.EventLastWQEReached: aQP,
	rdma.EventPathMigrated: aQP, rdma.EventPathMigrationError: aQP,
	rdma.EventCQError: aCQ, rdma.EventSRQError: anSRQ, rdma.EventSRQLimit: anSRQ,
}

// An object is what a call is about. The zero value is the device.
type object struct {
	kind   kind
	handle uint32
}

// A finder reads a call's object from its request or its response. A handle is 0 in one that is too short.
type finder func(request, response []byte) object

func named[Cmd any](k kind, handle func(Cmd) uint32) finder {
	return func(request, _ []byte) object {
		var cmd Cmd
		_ = abi.Unmarshal(request, &cmd) // the command itself is refused for that
		return object{k, handle(cmd)}
	}
}

func firstHandle(cmd abi.HandleCmd) uint32      { return cmd.Handle }
func objectHandle(cmd abi.ObjectCmd) uint32     { return cmd.Handle }
func modifiedHandle(cmd abi.ModifyQPCmd) uint32 { return cmd.QPHandle }
func memberHandle(cmd abi.McastCmd) uint32      { return cmd.QPHandle }

// made finds a new object, whose handle leads every such response.
func made(k kind) finder {
	return func(_, response []byte) object {
		var resp abi.HandleResp
		if abi.Unmarshal(response, &resp) != nil {
			return object{}
		}
		return object{k, resp.Handle}
	}
}

// runWithFaults runs a command, unless a fault refuses it, and then raises the events that faults tie to the call.
func (c *context) runWithFaults(v verb, req abi.Request) (data []byte, err error) {
	faults := c.server.config.Faults
	if faults.Active() == nil {
		return v.run(c, req)
	}
	find := func() object {
		if v.object == nil {
			return object{}
		}
		return v.object(req.Body, data)
	}
	errno, events := faults.Call(c.subjectOf(find()), v.name)
	if errno != 0 {
		err = &cause.Cause{Kind: cause.Injected, Errno: errno}
	} else {
		data, err = v.run(c, req)
	}
	c.raiseForCall(events, find())
	return data, err
}

var programVerbKinds = [...]kind{
	abi.VerbPostSend: aQP, abi.VerbPostRecv: aQP, abi.VerbPostSRQRecv: anSRQ, abi.VerbPollCQ: aCQ, abi.VerbReqNotifyCQ: aCQ,
}

// askFault decides a call that the client is about to carry out by itself.
func (c *context) askFault(cmd abi.AskFaultCmd) (abi.AskFaultResp, error) {
	if int(cmd.Verb) >= len(programVerbKinds) {
		return abi.AskFaultResp{}, abi.Errorf(unix.EINVAL, "no verb has the number %d", cmd.Verb)
	}
	about, name := object{programVerbKinds[cmd.Verb], cmd.Handle}, fault.ProgramVerbs[cmd.Verb]
	errno, events := c.server.config.Faults.Call(c.subjectOf(about), name)
	if errno != 0 {
		c.Warn("refused "+string(name), &cause.Cause{Kind: cause.Injected, Errno: errno})
	}
	c.raiseForCall(events, about)
	return abi.AskFaultResp{Errno: uint32(errno)}, nil
}

func (c *context) subject() fault.Subject {
	return fault.Subject{Link: c.link.config.Netdev, PID: c.Peer.PID, Program: c.Peer.Comm}
}

func (qp *queuePair) subject() fault.Subject {
	who := qp.owner.subject()
	who.QP, who.Peer = qp.Number(), qp.Status().Attr.Address.Dst
	return who
}

func (c *context) subjectOf(about object) fault.Subject {
	if qp := c.qps.objects[about.handle]; about.kind == aQP && qp != nil {
		return qp.subject()
	}
	return c.subject()
}

// raiseForCall raises each event on the call's object if that is of the event's kind, and else on all that are.
func (c *context) raiseForCall(events []rdma.EventType, about object) {
	for _, event := range events {
		switch qp, cq, srq := c.qps.objects[about.handle], c.cqs.objects[about.handle], c.srqs.objects[about.handle]; {
		case about.kind == aDevice || about.kind != eventKinds[event]:
			c.raiseOnChosen(event, func(fault.Subject) bool { return true })
		case about.kind == aQP && qp != nil:
			qp.inject(event)
		case about.kind == aCQ && cq != nil:
			cq.async.raise(event)
		case about.kind == anSRQ && srq != nil:
			srq.async.raise(event)
		}
	}
}

// raiseOnChosen raises an event on those of the context's objects that are chosen. Any goroutine may call it.
func (c *context) raiseOnChosen(event rdma.EventType, chosen func(fault.Subject) bool) {
	switch eventKinds[event] {
	case aQP:
		c.eachQP(func(qp *queuePair) {
			if chosen(qp.subject()) {
				qp.inject(event)
			}
		})
	case aCQ:
		for _, cq := range c.cqs.list() {
			if chosen(c.subject()) {
				cq.async.raise(event)
			}
		}
	case anSRQ:
		for _, srq := range c.srqs.list() {
			if chosen(c.subject()) {
				srq.async.raise(event)
			}
		}
	case aDevice:
		if !chosen(c.subject()) {
			return
		}
		if event == rdma.EventDeviceFatal {
			c.eachQP((*queuePair).stop)
		}
		c.async.post(portEvent(event), nil)
	}
}

func (c *context) eachQP(use func(*queuePair)) {
	for _, qp := range c.qps.list() {
		qp.ifListed(use)
	}
}

// inject raises an event, and gives the QP the state that goes with it.
func (qp *queuePair) inject(event rdma.EventType) {
	switch event {
	case rdma.EventQPFatal:
		qp.Fail("an injected fault")
		return
	case rdma.EventQPRequestError, rdma.EventQPAccessError:
		qp.stop()
	}
	qp.async.raise(event)
}

func (qp *queuePair) stop() {
	_ = qp.Modify(rdma.QPAttr{State: rdma.QPError}, rdma.AttrState) // one in RESET stays there
}

// raiseEverywhere is a fault.Watcher's Event.
func (s *Server) raiseEverywhere(event rdma.EventType, chosen func(fault.Subject) bool) {
	for _, link := range s.sortedLinks() {
		for _, c := range link.sortedContexts() {
			c.raiseOnChosen(event, chosen)
		}
	}
}

// announceFaults tells every client which of its own verbs to ask about.
func (s *Server) announceFaults() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, link := range s.links {
		for c := range link.contexts {
			c.announceFaults()
		}
	}
}

// announceFaults is called with Server.mu held.
func (c *context) announceFaults() {
	var faulty uint32
	for i, name := range fault.ProgramVerbs {
		if c.server.config.Faults.Names(name) {
			faulty |= 1 << i
		}
	}
	if c.mapped {
		c.client.SetFaulty(faulty)
	}
}

func (c *context) setMapped(mapped bool) {
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	c.mapped = mapped
	c.announceFaults()
}
