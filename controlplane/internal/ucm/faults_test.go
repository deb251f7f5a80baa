package ucm

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/settings"
)

func (n *node) addFault(text string) {
	if err := n.config.Faults.Add(text); err != nil {
		n.net.t.Fatal(err)
	}
}

func TestFaultEndsOneRequest(t *testing.T) {
	for _, c := range []struct {
		fault  string
		space  uint16
		event  rdma.CMEventType
		status int32
	}{
		{"cm-reject", tcp, rdma.CMRejected, 28},
		{"cm-reject=8", tcp, rdma.CMRejected, 8},
		{"cm-reject", udp, rdma.CMUnreachable, 2},
		{"cm-reject=8", udp, rdma.CMUnreachable, 1},
		{"cm-timeout", tcp, rdma.CMUnreachable, -int32(unix.ETIMEDOUT)},
		{"cm-timeout", udp, rdma.CMUnreachable, -int32(unix.ETIMEDOUT)},
	} {
		onNetwork(t, settings.Limits{}, func(a, b *node) {
			client, server := a.open(user), b.open(user)
			server.listen(tcp, "[::]:7471", 0)
			a.addFault(c.fault + ",peer=192.0.2.2,process=test,nth=2")
			client.connect(server, "192.0.2.2:7471")
			client.connect(server, "[2001:db8::2]:7471")
			id := client.dial(c.space, "192.0.2.2:7471", "")
			client.expect(c.event, c.status)
			client.want(unix.EINVAL, client.try(abi.UCMConnect, connectCmd(id, ""), nil))
			client.do(abi.UCMDisconnect, abi.HandleCmd{Handle: id}, nil)
			server.expectNothing()
			client.connect(server, "192.0.2.2:7471")
		})
	}
}

// Each verb fails once, with no effect, so the same call then succeeds.
func TestFaultFailsOneCall(t *testing.T) {
	onNetwork(t, settings.Limits{}, func(a, _ *node) {
		p := a.open(user)
		var handle abi.HandleResp
		twice := func(verb string, cmd abi.UCMCommand, request any) {
			t.Helper()
			a.addFault("errno=EIO,nth=1,verb=" + verb)
			p.want(unix.EIO, p.try(cmd, request, &handle))
			_, err := p.ch.Command(abi.MarshalUCM(cmd, request, &handle))
			p.want(0, err)
		}
		twice("rdma_create_id", abi.UCMCreateID, abi.UCMCreateIDCmd{Space: tcp})
		listener, active := p.create(tcp), p.create(tcp)
		twice("rdma_bind_addr", abi.UCMBindIP, abi.UCMBindCmd{ID: listener, Addr: sa("0.0.0.0:7471")})
		twice("rdma_listen", abi.UCMListen, abi.UCMArgCmd{ID: listener})
		twice("rdma_migrate_id", abi.UCMMigrateID, abi.UCMIDCmd{ID: listener, Arg: p.ch.token})
		twice("rdma_set_option", abi.UCMSetOption, struct {
			abi.UCMOptionCmd
			TOS uint8
		}{UCMOptionCmd: abi.UCMOptionCmd{ID: active, Length: 1}})
		twice("rdma_resolve_addr", abi.UCMResolveIP, abi.UCMResolveCmd{ID: active, Dst: sa("192.0.2.1:7471")})
		p.expect(rdma.CMAddrResolved, 0)
		twice("rdma_resolve_route", abi.UCMResolveRoute, abi.UCMArgCmd{ID: active})
		p.expect(rdma.CMRouteResolved, 0)
		twice("rdma_connect", abi.UCMConnect, connectCmd(active, ""))
		twice("rdma_accept", abi.UCMAccept, abi.UCMAcceptCmd{UID: 2, UCMConnectCmd: connectCmd(p.expect(rdma.CMConnectRequest, 0).ID, "")})
		a.addFault("errno=EIO,verb=rdma_accept") // which confirming is not
		p.confirm(active)
		p.expect(rdma.CMEstablished, 0)
		twice("rdma_disconnect", abi.UCMDisconnect, abi.HandleCmd{Handle: active})
		p.expect(rdma.CMDisconnected, 0)
		twice("rdma_destroy_id", abi.UCMDestroyID, abi.UCMIDCmd{ID: active})

		p.dial(tcp, "192.0.2.1:7471", "")
		twice("rdma_reject", abi.UCMReject, abi.UCMRejectCmd{ID: p.expect(rdma.CMConnectRequest, 0).ID})
		member := p.create(udp)
		p.want(0, p.bind(member, "192.0.2.1:0"))
		twice("rdma_join_multicast", abi.UCMJoinIPMcast, abi.UCMJoinCmd{ID: member, Addr: sa("239.1.2.3:0")})
		p.do(abi.UCMJoinIPMcast, abi.UCMJoinCmd{ID: member, Addr: sa("239.1.2.4:0")}, &handle)
		twice("rdma_leave_multicast", abi.UCMLeaveMcast, abi.UCMIDCmd{ID: handle.Handle})
	})
}

func TestFaultsSpareTheLibrarysOwnID(t *testing.T) {
	onNetwork(t, settings.Limits{}, func(a, _ *node) {
		for _, verb := range []string{"create_id", "bind_addr", "destroy_id"} {
			a.addFault("errno=EIO,verb=rdma_" + verb)
		}
		p := a.open(user)
		var id abi.HandleResp
		p.do(abi.UCMCreateID, abi.UCMCreateIDCmd{Space: abi.UCMSpaceIB, QPType: rdma.QPTypeRC}, &id)
		wildcard := abi.NewUCMStorage(&abi.UCMSockaddrIB{Family: unix.AF_IB})
		p.do(abi.UCMBindAddr, abi.UCMBindAddrCmd{ID: id.Handle, Size: wildcard.Size(), Addr: wildcard}, nil)
		p.destroy(id.Handle)
	})
}
