package dataplane

import (
	"fmt"
	"maps"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/ids"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/dataplane/internal/worker"
	"github.com/roced/roced/internal/rdma"
)

// An XRCDomain leads from its receive QPs to SRQs of any clients. Since the QPs may outlive
// each of those, they belong to a client of the domain's own, which has no memory.
type XRCDomain struct {
	client *Client
	cq     *CQ  // a QP has these
	srq    *SRQ // until a request names an SRQ

	mu   sync.Mutex // guards the changes to srqs
	srqs *ids.Table[*transport.XRCSRQ]
}

// NewXRCDomain makes a domain. The log and faults name its QPs after the owner.
func (d *Device) NewXRCDomain(owner Owner) (*XRCDomain, error) {
	client, err := d.NewClient(ClientConfig{Owner: owner})
	if err != nil {
		return nil, err
	}
	x := &XRCDomain{client: client, srqs: ids.New[*transport.XRCSRQ]()}
	x.cq, err = client.CreateCQ(CQSpec{Depth: 1})
	if err == nil {
		x.srq, err = client.CreateSRQ(SRQSpec{MaxWR: 1})
	}
	if err != nil {
		client.Close()
		return nil, err
	}
	return x, nil
}

// Close frees the domain and its QPs. Its SRQs must have left it.
func (x *XRCDomain) Close() { x.client.Close() }

// CreateQP makes a receive QP. Of the spec, only OnEvent and Watcher count.
func (x *XRCDomain) CreateQP(spec QPSpec) (*QP, error) {
	return x.client.CreateQP(QPSpec{
		Type: rdma.QPTypeXRCRecv, SendCQ: x.cq, RecvCQ: x.cq, SRQ: x.srq, OnEvent: spec.OnEvent, Watcher: spec.Watcher, srqs: x.srqs,
	})
}

// membership is an SRQ's place in a domain.
type membership struct {
	domain *XRCDomain
	entry  *transport.XRCSRQ
}

// JoinXRC lets the domain's QPs use an SRQ of the client, and through it the regions of its PD. It returns the SRQ's number.
func (c *Client) JoinXRC(x *XRCDomain, s *SRQ, cq *CQ) (uint32, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	x.mu.Lock()
	defer x.mu.Unlock()
	number, ok := x.srqs.Add()
	if !ok {
		return 0, fmt.Errorf("the XRC domain has no SRQ number left: %w", unix.ENOMEM)
	}
	entry := &transport.XRCSRQ{Number: number, Queue: s.queue, CQ: cq.queue, Memory: c.space, Client: c.ahs}
	x.srqs.Set(number, entry)
	c.xrcSRQs[s] = membership{x, entry}
	return number, nil
}

func (m membership) end() {
	m.entry.Close()
	m.domain.mu.Lock()
	defer m.domain.mu.Unlock()
	if found := m.domain.srqs.Get(m.entry.Number); found != nil && *found == m.entry {
		m.domain.srqs.Delete(m.entry.Number)
	}
}

// LeaveXRC undoes JoinXRC, after which the SRQ may be destroyed. After ETIMEDOUT its number stays revoked, and the call can be repeated.
func (c *Client) LeaveXRC(s *SRQ) error {
	c.mu.Lock()
	m := c.xrcSRQs[s]
	c.mu.Unlock()
	m.end()
	if err := c.afterCopies(func() {}); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.xrcSRQs, s)
	return nil
}

func (c *Client) memberships() []membership {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Values(c.xrcSRQs))
}

// copiers returns the places on the workers whose copies may reach the client's memory.
func (c *Client) copiers() []worker.Client {
	places, seen := slices.Clip(c.workers), map[*XRCDomain]bool{}
	for _, m := range c.memberships() {
		if !seen[m.domain] {
			places, seen[m.domain] = append(places, m.domain.client.workers...), true
		}
	}
	return places
}
