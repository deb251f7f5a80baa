package soft

import (
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
)

// A Prober has the node test its path to one host. Its calls come one at a time.
type Prober struct {
	Source netip.Addr
	MTU    rdma.MTU // the largest that the link and the route allow

	id *cmID
}

// NewProber finds the route and the next hop. source may be the zero Addr, and a
// zone is an interface's index. Errors wrap the errno that rdma_resolve_addr gives.
func (p *Provider) NewProber(source, peer netip.Addr, wait time.Duration) (*Prober, error) {
	ch, err := p.OpenCM()
	if err != nil {
		return nil, err
	}
	prober := new(Prober)
	if err := prober.resolve(ch.(*cmChannel), source, peer, wait); err != nil {
		return nil, errors.Join(err, ch.Close())
	}
	return prober, nil
}

func (p *Prober) resolve(ch *cmChannel, source, peer netip.Addr, wait time.Duration) error {
	id, err := ch.CreateID(true)
	if err != nil {
		return err
	}
	p.id = id.(*cmID)
	if _, err := p.await(id.ResolveAddr(netip.AddrPortFrom(source, 0), netip.AddrPortFrom(peer, 0), wait)); err != nil {
		return err
	}
	if _, err := p.await(id.ResolveRoute(wait)); err != nil {
		return err
	}
	var route abi.UCMRouteResp
	err = ch.call(abi.UCMQueryRoute, &abi.UCMIDCmd{ID: p.id.handle}, &route)
	p.Source, p.MTU = netip.AddrFrom16(route.Paths[0].SGID).Unmap(), rdma.MTU(route.Paths[0].MTU)
	return err
}

// await takes the event of a command, unless that has failed, and turns a failure's status into an error.
func (p *Prober) await(started error) (e abi.UCMEventResp, err error) {
	if started != nil {
		return e, started
	}
	e, err = p.id.ch.next()
	switch {
	case err != nil:
	case e.Type == rdma.CMDeviceRemoval:
		err = abi.Errorf(unix.ENODEV, "the link has been removed")
	case e.Status != 0:
		err = unix.Errno(-e.Status)
	}
	return e, err
}

// Probe sends one probe, and fails with ETIMEDOUT if no answer comes in time. With
// an MTU, the probe and its answer are as long as packets of that path MTU.
func (p *Prober) Probe(mtu rdma.MTU, wait time.Duration) (echo abi.UCMEcho, err error) {
	cmd := abi.UCMProbeCmd{ID: p.id.handle, MTU: uint32(mtu), TimeoutMS: uint32(wait.Milliseconds())}
	e, err := p.await(p.id.ch.call(abi.UCMProbe, &cmd, nil))
	if err == nil {
		err = abi.Unmarshal(e.Param[:], &echo)
	}
	return echo, err
}

// Close frees what the node holds for the Prober.
func (p *Prober) Close() error { return p.id.ch.Close() }
