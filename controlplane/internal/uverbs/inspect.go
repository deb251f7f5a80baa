package uverbs

import (
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/controlplane/internal/session"
	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// QPInfo describes a client's QP.
type QPInfo struct {
	Link   string
	Owner  session.Peer
	Number wire.QPN
	Type   rdma.QPType
	Caps   rdma.QPCaps
	SRQ    bool
	Status dataplane.QPStatus
}

// Holder is a verbs context, with what it holds.
type Holder struct {
	Link  string
	Owner session.Peer
	Used  quota.Usage
}

// Holders lists the verbs contexts.
func (s *Server) Holders() (all []Holder) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, link := range s.links {
		for c := range link.contexts {
			all = append(all, Holder{name, c.Peer, c.Account.Used()})
		}
	}
	return all
}

// Usage is what all the contexts of a link hold. Each counts as one of the Connections.
func (s *Server) Usage(link string) (sum quota.Usage) {
	for _, h := range s.Holders() {
		if h.Link == link {
			sum.Add(h.Used)
		}
	}
	return sum
}

// QPs lists the QPs, by link and number.
func (s *Server) QPs() []QPInfo {
	var all []QPInfo
	for _, link := range s.sortedLinks() {
		s.mu.Lock()
		numbers := slices.Collect(maps.Keys(link.qps))
		s.mu.Unlock()
		slices.Sort(numbers)
		for _, qpn := range numbers {
			if info, ok := s.QP(link.config.Name, qpn); ok {
				all = append(all, info)
			}
		}
	}
	return all
}

// QP describes one QP, if it exists.
func (s *Server) QP(link string, qpn wire.QPN) (info QPInfo, ok bool) {
	ok = s.inspect(link, qpn, func(qp *queuePair) {
		info = QPInfo{
			Link: link, Owner: qp.creator, Number: qpn, Type: rdma.QPType(qp.params.QPType),
			Caps: qp.Caps(), SRQ: qp.srq != nil, Status: qp.Status(),
		}
		if info.SRQ {
			info.Caps.MaxRecvWR = qp.srq.Depth()
		}
	})
	return info, ok
}

// KillQP moves a QP to the error state. Its owner gets a fatal event for it.
func (s *Server) KillQP(link string, qpn wire.QPN, cause string) error {
	if !s.inspect(link, qpn, func(qp *queuePair) { qp.Fail(cause) }) {
		return abi.Errorf(unix.ENOENT, "%s has no QP %d", link, uint32(qpn))
	}
	return nil
}

// inspect calls use with a QP, which its owner cannot destroy meanwhile.
func (s *Server) inspect(link string, qpn wire.QPN, use func(*queuePair)) bool {
	qp := s.findQP(link, qpn)
	return qp != nil && qp.ifListed(use)
}

// findQP returns nil unless the QP is listed.
func (s *Server) findQP(link string, qpn wire.QPN) *queuePair {
	s.mu.Lock()
	defer s.mu.Unlock()
	if l := s.links[link]; l != nil {
		return l.qps[qpn]
	}
	return nil
}

func (qp *queuePair) ifListed(use func(*queuePair)) bool {
	qp.inspecting.Lock()
	defer qp.inspecting.Unlock()
	if qp.listed {
		use(qp)
	}
	return qp.listed
}

func (c *context) list(qp *queuePair) {
	qp.inspecting.Lock()
	qp.listed = true
	qp.inspecting.Unlock()
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	c.link.qps[qp.Number()] = qp
}

func (c *context) unlist(qp *queuePair) {
	qp.dropTargets()
	c.server.mu.Lock()
	delete(c.link.qps, qp.Number())
	c.server.mu.Unlock()
	qp.inspecting.Lock()
	defer qp.inspecting.Unlock()
	qp.listed = false
}
