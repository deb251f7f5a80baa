package dataplane

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/engine"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// AH is an address handle, the destination of datagrams.
type AH struct {
	client *Client
	number uint32
	route  *route
}

// RouteError says that an address leads nowhere.
type RouteError struct{ error }

// Unwrap gives the reason.
func (e *RouteError) Unwrap() error { return e.error }

// routeFor is useRoute for an address that a client gave.
func (d *Device) routeFor(a rdma.Address) (*route, error) {
	r, err := d.useRoute(a)
	if err != nil {
		return nil, &RouteError{err}
	}
	return r, nil
}

// CreateAH resolves an address.
func (c *Client) CreateAH(pd uint32, a rdma.Address) (*AH, error) {
	r, err := c.dev.routeFor(a)
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	number, ok := c.ahs.Add()
	if !ok {
		c.dev.dropRoute(r)
		return nil, fmt.Errorf("the client has too many address handles: %w", unix.ENOMEM)
	}
	flow := c.dev.flowOf(a, wire.SourcePort(a.FlowLabel, wire.QPN(number), 1), false)
	ah := &AH{client: c, number: number, route: r}
	c.ahs.Set(number, &engine.AH{PD: pd, To: r.destination(flow)})
	c.liveAHs[ah] = struct{}{}
	return ah, nil
}

// Number is how a work request names the handle.
func (ah *AH) Number() uint32 { return ah.number }

// Destroy frees the handle, after the datagrams that were posted before have left.
func (ah *AH) Destroy() {
	ah.client.drainDatagrams()
	ah.destroy()
}

func (ah *AH) destroy() {
	c := ah.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, alive := c.liveAHs[ah]; alive {
		delete(c.liveAHs, ah)
		c.ahs.Delete(ah.number)
		c.dev.dropRoute(ah.route)
	}
}
