package uverbs

import (
	"time"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/wire"
)

// A lingering QP outlives its client until its sends have completed, as a TCP socket does.

const lingerCheck = 5 * time.Millisecond

func (c *context) setLinger(cmd abi.HandleCmd) error {
	qp, err := c.qps.get(cmd.Handle)
	if err == nil {
		qp.lingers.Store(true)
	}
	return err
}

// Lingers reports whether a QP may still have sends to complete for a client that has gone.
func (s *Server) Lingers(link string, qpn wire.QPN) bool {
	qp := s.findQP(link, qpn)
	return qp != nil && qp.lingers.Load()
}

// linger returns once no QP lingers any more, or the link has been removed.
func (c *context) linger() {
	for end := time.Now().Add(abi.LingerTime); time.Now().Before(end); time.Sleep(lingerCheck) {
		waiting := false
		for _, qp := range c.qps.objects {
			if c.server.Lingers(c.link.config.Name, qp.Number()) && qp.Sending() {
				waiting = true
			} else {
				qp.lingers.Store(false)
			}
		}
		if !waiting {
			return
		}
	}
}
