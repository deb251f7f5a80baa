package ucm

import (
	"testing"
	"time"

	"github.com/roced/roced/controlplane/internal/cm"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/settings"
)

func TestServerThatListensAgainLate(t *testing.T) {
	onNetwork(t, settings.Limits{}, func(a, b *node) {
		const address = "192.0.2.2:18515"
		client, server := a.open(Owner{PID: 1}), b.open(Owner{PID: 2})
		first := server.listen(abi.UCMSpaceTCP, address, 1)
		client.connect(server, address)
		server.destroy(first)
		rejectedAfter := func(p *program, address string) time.Duration {
			p.dial(abi.UCMSpaceTCP, address, "")
			start := time.Now()
			p.expect(rdma.CMRejected, int32(cm.ReasonInvalidServiceID))
			return time.Since(start)
		}
		if took := max(rejectedAfter(client, "192.0.2.2:18516"), rejectedAfter(a.open(Owner{PID: 3}), address)); took >= repeatInterval {
			t.Errorf("another port or process was rejected after %v, want at once", took)
		}
		if took := rejectedAfter(client, address); took < listenGrace || took > 2*listenGrace {
			t.Errorf("rejected after %v, want about %v", took, listenGrace)
		}
		abandoned := client.dial(abi.UCMSpaceTCP, address, "")
		time.Sleep(repeatInterval / 2)
		client.destroy(abandoned)

		id := client.dial(abi.UCMSpaceTCP, address, "")
		time.Sleep(listenGrace / 2)
		server.listen(abi.UCMSpaceTCP, address, 1)
		server.accept(server.expect(rdma.CMConnectRequest, 0).ID, "")
		client.confirm(id)
		server.expect(rdma.CMEstablished, 0)
		server.expectNothing()
	})
}
