package ucm

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/settings"
)

const claimsAddress = "192.0.2.2:7471"

// offer connects with a QP number of the test's choice.
func (p *program) offer(qpn uint32) (id uint32, err error) {
	id = p.routed(abi.UCMSpaceTCP, claimsAddress)
	cmd := connectCmd(id, "")
	cmd.Param.QPN = qpn
	return id, p.try(abi.UCMConnect, cmd, nil)
}

// answer accepts with a QP number of the test's choice.
func (p *program) answer(id, qpn uint32) error {
	cmd := abi.UCMAcceptCmd{UID: 2, UCMConnectCmd: connectCmd(id, "")}
	cmd.Param.QPN = qpn
	return p.try(abi.UCMAccept, cmd, nil)
}

// connectAs returns the ID, and the QP number that the server was told.
func (p *program) connectAs(qpn uint32, server *program) (id, told uint32) {
	p.t.Helper()
	id, err := p.offer(qpn)
	p.want(0, err)
	request := server.expect(rdma.CMConnectRequest, 0)
	server.accept(request.ID, "")
	p.confirm(id)
	server.expect(rdma.CMEstablished, 0)
	return id, param[abi.UCMConnParam](request).QPN
}

func TestQPNumbersStayWithTheirProcess(t *testing.T) {
	const qpn = 5000
	owner := Owner{PID: 1, UID: 1, Instance: 1}
	for name, other := range map[string]Owner{
		"another user":           {PID: 2, UID: 2},
		"the same user":          {PID: 2, UID: 1},
		"the PID's next process": {PID: 1, UID: 2, Instance: 2},
	} {
		t.Run(name, func(t *testing.T) {
			onNetwork(t, settings.Limits{}, func(a, b *node) {
				client, stranger, server := a.open(owner), a.open(other), b.open(Owner{PID: 3})
				server.listen(abi.UCMSpaceTCP, claimsAddress, 8)
				a.qps[qpn] = owner
				id, _ := client.connectAs(qpn, server)

				_, err := stranger.offer(qpn)
				stranger.want(unix.EPERM, err)
				stranger.listen(abi.UCMSpaceTCP, "192.0.2.1:7471", 8)
				server.dial(abi.UCMSpaceTCP, "192.0.2.1:7471", "")
				stranger.want(unix.EPERM, stranger.answer(stranger.expect(rdma.CMConnectRequest, 0).ID, qpn))

				// The connection outlives its QP, and so does its hold on the number.
				delete(a.qps, qpn)
				if _, told := stranger.connectAs(qpn, server); told == qpn {
					t.Error("two processes' connections carry one QP number")
				}
				client.expectNothing()
				server.expectNothing()
				held := a.link.Reserved(qpn)
				client.destroy(id)
				if !held || a.link.Reserved(qpn) {
					t.Error("want the number reserved until its ID is destroyed")
				}
			})
		})
	}
}

func TestQPNumbersThatAProcessMayGive(t *testing.T) {
	onNetwork(t, settings.Limits{}, func(a, b *node) {
		client, server := a.open(Owner{PID: 1, UID: 1}), b.open(Owner{PID: 3})
		server.listen(abi.UCMSpaceTCP, claimsAddress, 8)
		a.qps[5001] = Owner{PID: 2, UID: 1} // its parent's
		a.qps[5002] = Owner{PID: 1, UID: 0} // its own, from before it changed its user
		for qpn := uint32(5000); qpn <= 5002; qpn++ {
			if _, told := client.connectAs(qpn, server); told != qpn {
				t.Errorf("QP %d arrived as %d", qpn, told)
			}
		}
	})
}

func TestLookupIsNotAnsweredWithAnotherUsersQP(t *testing.T) {
	onNetwork(t, settings.Limits{}, func(a, b *node) {
		client, server := a.open(Owner{PID: 1}), b.open(Owner{PID: 2, UID: 2})
		b.qps[5000], b.qps[5001] = Owner{PID: 3, UID: 3}, Owner{PID: 2, UID: 2}
		server.listen(abi.UCMSpaceUDP, claimsAddress, 8)
		client.dial(abi.UCMSpaceUDP, claimsAddress, "")
		id := server.expect(rdma.CMConnectRequest, 0).ID
		server.want(unix.EPERM, server.answer(id, 5000))
		server.want(0, server.answer(id, 5001))
		client.expect(rdma.CMEstablished, 0)
	})
}
