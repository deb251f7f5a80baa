package ucm

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/cm"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/settings"
)

func TestProbe(t *testing.T) {
	onNetwork(t, settings.Limits{}, func(a, b *node) {
		b.setMTU(512)
		p := a.open(user)
		id := p.routed(udp, "192.0.2.2:0")
		probe := func(mtu rdma.MTU) error {
			return p.try(abi.UCMProbe, abi.UCMProbeCmd{ID: id, MTU: uint32(mtu), TimeoutMS: 1000}, nil)
		}
		p.want(unix.EMSGSIZE, probe(rdma.MTU256)) // the peer might not be a roced
		for _, mtu := range []rdma.MTU{0, rdma.MTU512} {
			p.want(0, probe(mtu))
			if echo := param[abi.UCMEcho](p.expect(rdma.CMInternal, 0)); rdma.MTU(echo.PeerMTU) != rdma.MTU512 {
				t.Errorf("the echo is %+v", echo)
			}
		}
		p.want(unix.EMSGSIZE, probe(rdma.MTU1024))

		sent := 0
		a.net.setDrop(func(cm.Message) bool { sent++; return true })
		p.want(0, probe(0))
		p.want(unix.EBUSY, probe(0))
		p.expect(rdma.CMUnreachable, -int32(unix.ETIMEDOUT))
		if sent != 1 || b.link.manager.Len() != 0 {
			t.Errorf("a probe was sent %d times, and the peer keeps %d", sent, b.link.manager.Len())
		}
		p.want(0, probe(0)) // and the ID goes while it is under way
	})
}
