package ucm

import (
	"bytes"
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/cm"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/settings"
)

const (
	tcp = abi.UCMSpaceTCP
	udp = abi.UCMSpaceUDP
)

var user = Owner{PID: 10, UID: 1000}

func TestConnection(t *testing.T) {
	for gidIndex, address := range []string{"[fe80::2%2]:7471", "192.0.2.2:7471", "[2001:db8::2]:7471"} {
		onNetwork(t, settings.Limits{}, func(a, b *node) {
			client, server := a.open(user), b.open(user)
			server.listen(tcp, "[::]:7471", 0)
			active := client.routed(tcp, address)
			client.setOption(active, abi.UCMOptionTOS, uint8(0x68))
			client.setOption(active, abi.UCMOptionACKTimeout, uint8(21))
			client.want(unix.EINVAL, client.try(abi.UCMConnect, connectCmd(active, strings.Repeat("x", 57)), nil))
			cmd := connectCmd(active, "hello")
			cmd.ECE = abi.UCMECE{VendorID: 0x123456, Options: 0xcafe}
			client.do(abi.UCMConnect, cmd, nil)

			request := server.expect(rdma.CMConnectRequest, 0)
			passive, p := request.ID, param[abi.UCMConnParam](request)
			if p.PrivateDataLen != 56 || !bytes.HasPrefix(p.PrivateData[:], []byte("hello\x00")) || p.QPN != 100+active ||
				p.ResponderResources != 2 || p.InitiatorDepth != 4 || request.ECE != cmd.ECE {
				t.Errorf("request %+v, ECE %+v", p, request.ECE)
			}
			if c, s := client.route(active), server.route(passive); c.Src != s.Dst || c.Dst != s.Src || c.Dst != sa(address) || s.NodeGUID != [8]byte{7: 2} {
				t.Errorf("the routes are %+v and %+v", c, s)
			}
			server.accept(passive, "welcome")
			if p := param[abi.UCMConnParam](client.confirm(active)); p.PrivateDataLen != 196 || !bytes.HasPrefix(p.PrivateData[:], []byte("welcome\x00")) {
				t.Errorf("reply %+v", p)
			}
			server.expect(rdma.CMEstablished, 0)

			cr, cs := client.qpAttr(active, rdma.QPRTR), client.qpAttr(active, rdma.QPRTS)
			sr, ss := server.qpAttr(passive, rdma.QPRTR), server.qpAttr(passive, rdma.QPRTS)
			if cr.RQPSN != ss.SQPSN || sr.RQPSN != cs.SQPSN || cr.DestQPN != 100+passive || cr.AH.FlowLabel != sr.AH.FlowLabel {
				t.Errorf("the QPs do not match: %+v %+v %+v %+v", cr, cs, sr, ss)
			}
			got := []uint8{
				cs.MaxRdAtomic, sr.MaxDestRdAtomic, ss.MaxRdAtomic, cr.MaxDestRdAtomic, cs.RNRRetry, ss.RNRRetry,
				ss.RetryCount, cs.Timeout, ss.Timeout, sr.AH.TrafficClass, sr.AH.SGIDIndex,
			}
			if want := []uint8{2, 2, 3, 3, 7, 5, 6, 21, 21, 0x68, uint8(gidIndex)}; !bytes.Equal(got, want) {
				t.Errorf("agreed on %v, want %v", got, want)
			}
			if e := b.Entries(); len(e) != 2 || e[0].State != "listen" || e[1].State != "established" || e[1].RemoteQPN != 100+active {
				t.Errorf("entries %+v", e)
			}

			server.do(abi.UCMDisconnect, abi.HandleCmd{Handle: passive}, nil)
			client.expect(rdma.CMDisconnected, 0)
			client.do(abi.UCMDisconnect, abi.HandleCmd{Handle: active}, nil)
			server.expect(rdma.CMDisconnected, 0)
			client.expect(rdma.CMTimeWaitExit, 0)
			if n := client.destroy(active); n != 5 {
				t.Errorf("the library is told to wait for %d events, and read 5", n)
			}
		})
	}
}

func TestOwnAddresses(t *testing.T) {
	onNetwork(t, settings.Limits{}, func(a, b *node) {
		client, server := a.open(user), a.open(user)
		server.listen(tcp, "[::]:7471", 0)
		for _, address := range []string{"192.0.2.1:7471", "[2001:db8::1]:7471", "127.0.0.1:7471", "[::1]:7471", "0.0.0.0:7471"} {
			client.connect(server, address)
		}
		server.listen(tcp, "127.0.0.1:7472", 0)
		client.connect(server, "127.0.0.1:7472")
		stranger := b.open(user)
		stranger.dial(tcp, "192.0.2.1:7472", "")
		stranger.expect(rdma.CMRejected, 8)
	})
}

func TestMTUSettles(t *testing.T) {
	for _, mtus := range [][2]int{{4096, 1024}, {1024, 4096}} {
		onNetwork(t, settings.Limits{}, func(a, b *node) {
			a.setMTU(mtus[0])
			b.setMTU(mtus[1])
			client, server := a.open(user), b.open(user)
			server.listen(tcp, "0.0.0.0:7471", 0)
			active, passive := client.connect(server, "192.0.2.2:7471")
			if c, s := client.qpAttr(active, rdma.QPRTR).PathMTU, server.qpAttr(passive, rdma.QPRTR).PathMTU; c != 3 || s != 3 {
				t.Errorf("links of %v gave the MTU codes %d and %d", mtus, c, s)
			}
		})
	}
}

func TestBind(t *testing.T) {
	onNetwork(t, settings.Limits{}, func(a, _ *node) {
		p := a.open(user)
		for _, c := range []struct {
			space   uint16
			address string
			want    unix.Errno
		}{
			{tcp, "192.0.2.1:2000", 0}, {tcp, "192.0.2.1:2000", unix.EADDRINUSE}, {udp, "192.0.2.1:2000", 0},
			{tcp, "[::ffff:192.0.2.1]:2000", unix.EADDRINUSE}, {tcp, "0.0.0.0:2000", unix.EADDRNOTAVAIL}, {tcp, "[::]:2000", unix.EADDRNOTAVAIL},
			{tcp, "[2001:db8::1]:2000", 0}, {tcp, "0.0.0.0:2001", 0}, {tcp, "[2001:db8::1]:2001", 0},
			{tcp, "192.0.2.2:2002", unix.EADDRNOTAVAIL}, {tcp, "[fe80::1]:2002", unix.EINVAL},
			{tcp, "0.0.0.0:1023", unix.EACCES}, {tcp, "0.0.0.0:1024", 0},
		} {
			p.want(c.want, p.bind(p.create(c.space), c.address))
		}
		root := a.open(Owner{PID: 11, Privileged: true})
		root.listen(tcp, "0.0.0.0:1023", 0)

		only := p.create(tcp)
		p.setOption(only, abi.UCMOptionAFOnly, uint32(1))
		p.want(0, p.bind(only, "[::]:1024"))

		shared := []uint32{p.create(tcp), p.create(tcp)}
		for _, id := range shared {
			p.setOption(id, abi.UCMOptionReuseAddr, uint32(1))
			p.want(0, p.bind(id, "0.0.0.0:3000"))
		}
		p.want(unix.EADDRNOTAVAIL, p.try(abi.UCMListen, abi.UCMArgCmd{ID: shared[0]}, nil))
		p.destroy(shared[1])
		p.do(abi.UCMListen, abi.UCMArgCmd{ID: shared[0]}, nil)

		if port := p.route(p.listen(tcp, "0.0.0.0:0", 0)).Src.AddrPort().Port(); port < firstEphemeral {
			t.Errorf("ephemeral port %d", port)
		}
	})
}

func TestFailuresEndInBoundedTime(t *testing.T) {
	onNetwork(t, settings.Limits{}, func(a, b *node) {
		p := a.open(user)
		for address, errno := range map[string]unix.Errno{"192.0.2.9:1": unix.ETIMEDOUT, "198.51.100.1:1": unix.ENODEV} {
			p.resolve(tcp, address)
			p.expect(rdma.CMAddrError, -int32(errno))
		}
		p.want(unix.ENETUNREACH, p.try(abi.UCMResolveIP, abi.UCMResolveCmd{ID: p.create(tcp), Dst: sa("203.0.113.1:1")}, nil))
		p.dial(tcp, "192.0.2.2:7471", "")
		p.expect(rdma.CMRejected, 8)
		p.dial(udp, "192.0.2.2:7471", "")
		p.expect(rdma.CMUnreachable, 1)

		a.net.setDrop(func(cm.Message) bool { return true })
		start := time.Now()
		p.dial(tcp, "192.0.2.2:7471", "")
		p.expect(rdma.CMUnreachable, -int32(unix.ETIMEDOUT))
		if took := time.Since(start); took > 30*time.Second {
			t.Errorf("a silent host took %v", took)
		}
		if b.counter("cm_no_listener") != 2 || a.counter("cm_timeouts") != 1 || a.counter("cm_unresolved") != 1 {
			t.Errorf("counters %v and %v", a.link.Counters(), b.link.Counters())
		}
		p.destroy(p.resolve(tcp, "192.0.2.9:1"))
		time.Sleep(time.Minute)
		p.expectNothing()
	})
}

func TestForgedIPHeader(t *testing.T) {
	for _, spoil := range []func(data []byte){
		func(data []byte) { data[0] = 1 },
		func(data []byte) { data[1] = 0x50 },
		func(data []byte) { data[35]++ },
		func(data []byte) { copy(data[32:], []byte{127, 0, 0, 1}) },
	} {
		onNetwork(t, settings.Limits{}, func(a, b *node) {
			client, server := a.open(user), b.open(user)
			server.listen(tcp, "0.0.0.0:7471", 0)
			a.net.setDrop(func(m cm.Message) bool {
				req, ok := m.(*cm.REQ)
				if ok {
					spoil(req.PrivateData[:])
					b.link.Receive(a.addrs[1].IP, b.addrs[1].IP, cm.MAD{Message: req}.Bytes())
				}
				return ok
			})
			client.dial(tcp, "192.0.2.2:7471", "")
			client.expect(rdma.CMRejected, 28)
			server.expectNothing()
		})
	}
}

func TestRequestWaitsAtABoundPort(t *testing.T) {
	onNetwork(t, settings.Limits{}, func(a, b *node) {
		client, server := a.open(user), b.open(user)
		id := server.create(tcp)
		server.want(0, server.bind(id, "0.0.0.0:7471"))
		client.dial(tcp, "192.0.2.2:7471", "")
		client.expect(rdma.CMRejected, 8)
		client.dial(tcp, "192.0.2.2:7471", "")
		time.Sleep(listenGrace / 2)
		server.do(abi.UCMListen, abi.UCMArgCmd{ID: id}, nil)
		reject := abi.UCMRejectCmd{ID: server.expect(rdma.CMConnectRequest, 0).ID, PrivateDataLen: 1, PrivateData: [256]byte{42}}
		server.do(abi.UCMReject, reject, nil)
		if p := param[abi.UCMConnParam](client.expect(rdma.CMRejected, 28)); p.PrivateData[0] != 42 {
			t.Errorf("reject %+v", p)
		}
	})
}

func TestBacklog(t *testing.T) {
	onNetwork(t, settings.Limits{}, func(a, b *node) {
		client, server := a.open(user), b.open(user)
		listener := server.listen(tcp, "0.0.0.0:7471", 2)
		for range 5 {
			client.dial(tcp, "192.0.2.2:7471", "")
		}
		if b.counter("cm_backlog_full") != 3 || b.ids[b.Entries()[0].ID].pending != 2 {
			t.Errorf("entries %+v", b.Entries())
		}
		for range 3 { // the third comes with a retry
			server.expect(rdma.CMConnectRequest, 0)
		}
		time.Sleep(5 * time.Second)
		if n := server.destroy(listener); n != 3 {
			t.Errorf("%d events reported", n)
		}
		server.expectNothing()
		client.expect(rdma.CMRejected, 28)
		client.expect(rdma.CMRejected, 28)
		client.expectNothing()
	})
}

func TestDataMakesGoodALostRTU(t *testing.T) {
	onNetwork(t, settings.Limits{}, func(a, b *node) {
		client, server := a.open(user), b.open(user)
		server.listen(tcp, "0.0.0.0:7471", 0)
		a.net.setDrop(func(m cm.Message) bool { _, ok := m.(*cm.RTU); return ok })
		for _, dataArrives := range []func(id uint32){
			func(id uint32) {
				server.do(abi.UCMNotify, abi.UCMArgCmd{ID: id, Arg: uint32(rdma.EventEstablished)}, nil)
			},
			func(id uint32) { b.link.FirstPacket(b.ids[id].conn.QP.LocalQPN) },
			func(uint32) { b.received.Store(true) },
		} {
			active := client.dial(tcp, "192.0.2.2:7471", "")
			passive := server.expect(rdma.CMConnectRequest, 0).ID
			server.accept(passive, "")
			client.confirm(active)
			time.Sleep(5 * time.Second)
			server.expectNothing()
			dataArrives(passive)
			server.expect(rdma.CMEstablished, 0)
		}
	})
}

func TestDatagramsAndMulticast(t *testing.T) {
	onNetwork(t, settings.Limits{}, func(a, b *node) {
		client, server := a.open(user), b.open(user)
		server.listen(udp, "192.0.2.2:7471", 0)
		client.dial(udp, "192.0.2.2:7471", "who")
		request := server.expect(rdma.CMConnectRequest, 0)
		if p := param[abi.UCMUDParam](request); p.PrivateDataLen != 180 || p.PrivateData[2] != 'o' {
			t.Errorf("request %+v", p)
		}
		server.accept(request.ID, "me")
		p := param[abi.UCMUDParam](client.expect(rdma.CMEstablished, 0))
		if p.QPN != 100+request.ID || p.QKey != abi.UCMQKey || p.AH.DGID != b.addrs[1].IP.As16() || p.AH.SGIDIndex != 1 || p.PrivateData[1] != 'e' {
			t.Errorf("answer %+v", p)
		}

		id := client.resolve(udp, "239.1.2.3:0")
		client.expect(rdma.CMAddrResolved, 0)
		var joined abi.HandleResp
		var left abi.DestroyResp
		client.want(unix.EINVAL, client.try(abi.UCMJoinIPMcast, abi.UCMJoinCmd{ID: id, Addr: sa("192.0.2.2:0")}, &joined))
		client.do(abi.UCMJoinIPMcast, abi.UCMJoinCmd{ID: id, UID: 9, Addr: sa("239.1.2.3:0")}, &joined)
		e := client.expect(rdma.CMMulticastJoin, 0)
		if p := param[abi.UCMUDParam](e); e.UID != 9 || p.QPN != 0xffffff || p.AH.DGID != netip.MustParseAddr("239.1.2.3").As16() {
			t.Errorf("join %+v", p)
		}
		client.do(abi.UCMLeaveMcast, abi.UCMIDCmd{ID: joined.Handle}, &left)
		if left.EventsReported != 1 {
			t.Errorf("%d events reported", left.EventsReported)
		}
		client.do(abi.UCMJoinIPMcast, abi.UCMJoinCmd{ID: id, Addr: sa("239.1.2.4:0")}, &joined)
		client.do(abi.UCMLeaveMcast, abi.UCMIDCmd{ID: joined.Handle}, &left)
		client.expectNothing()
	})
}

func TestMigrationAndIsolation(t *testing.T) {
	onNetwork(t, settings.Limits{}, func(a, b *node) {
		client, first, second, stranger := a.open(user), b.open(user), b.open(user), b.open(Owner{PID: 11, UID: 1001})
		listener := first.listen(tcp, "0.0.0.0:7471", 0)
		client.dial(tcp, "192.0.2.2:7471", "")
		move := abi.UCMIDCmd{ID: listener, Arg: first.ch.token}
		stranger.want(unix.EINVAL, stranger.try(abi.UCMMigrateID, move, new(abi.DestroyResp)))
		stranger.want(unix.ENOENT, stranger.try(abi.UCMDestroyID, move, new(abi.DestroyResp)))
		time.Sleep(time.Millisecond)
		second.do(abi.UCMMigrateID, move, new(abi.DestroyResp))
		first.expectNothing()
		first.ch.Close()
		second.accept(second.expect(rdma.CMConnectRequest, 0).ID, "")
	})
}

func TestExitAndRemovalTellThePeer(t *testing.T) {
	onNetwork(t, settings.Limits{}, func(a, b *node) {
		client, server := a.open(user), b.open(user)
		server.listen(tcp, "0.0.0.0:7471", 0)
		_, passive := client.connect(server, "192.0.2.2:7471")
		client.ch.Close()
		server.expect(rdma.CMDisconnected, 0)
		server.destroy(passive)

		client = a.open(user)
		active, _ := client.connect(server, "192.0.2.2:7471")
		a.link.Remove()
		client.expect(rdma.CMDeviceRemoval, 0)
		server.expect(rdma.CMDisconnected, 0)
		client.want(unix.ENODEV, client.try(abi.UCMDisconnect, abi.HandleCmd{Handle: active}, nil))
		client.destroy(active)
	})
}

func TestLimitsAreNamed(t *testing.T) {
	onNetwork(t, settings.Limits{ClientCMIDs: 2, CMIDs: 3}, func(a, _ *node) {
		refused := func(p *program, key string) {
			err := p.try(abi.UCMCreateID, abi.UCMCreateIDCmd{Space: tcp}, new(abi.HandleResp))
			if !errors.Is(err, unix.ENOMEM) || !strings.Contains(err.Error(), key) {
				t.Errorf("got %v, want a refusal that names %s", err, key)
			}
		}
		p, other := a.open(user), a.open(Owner{PID: 11})
		p.create(tcp)
		id := p.create(tcp)
		refused(a.open(user), "max-client-cm-ids")
		other.create(tcp)
		refused(other, "max-cm-ids")
		write := abi.UCMWriteEventCmd{ID: id, Type: rdma.CMUser}
		for range 8 {
			p.do(abi.UCMWriteEvent, write, nil)
		}
		p.want(unix.ENOBUFS, p.try(abi.UCMWriteEvent, write, nil))
		p.destroy(id)
		other.create(tcp)
	})
}

// FuzzCommands sends two commands to a channel that has IDs in several states, with handles from 1.
func FuzzCommands(f *testing.F) {
	for id := range uint32(5) {
		simple := func(cmd abi.UCMCommand) []byte {
			return abi.MarshalUCM(cmd, abi.UCMIDCmd{ID: id, Arg: 2}, abi.UCMEventResp{})
		}
		f.Add(simple(abi.UCMInitQPAttr), simple(abi.UCMQueryRoute))
		for query := range uint32(4) {
			f.Add(abi.MarshalUCM(abi.UCMBindAddr, abi.UCMBindAddrCmd{ID: id, Size: 48, Addr: abi.NewUCMStorage(&abi.UCMSockaddrIB{Family: unix.AF_IB})}, nil),
				abi.MarshalUCM(abi.UCMQuery, abi.UCMIDCmd{ID: id, Arg: query}, abi.UCMEventResp{}))
		}
		f.Add(simple(abi.UCMDestroyID), simple(abi.UCMGetEvent)[:9])
		f.Add(abi.MarshalUCM(abi.UCMResolveIP, abi.UCMResolveCmd{ID: id, Dst: sa("192.0.2.1:1")}, nil),
			abi.MarshalUCM(abi.UCMGetEvent, abi.ResponseCmd{}, abi.UCMEventResp{}))
		f.Add(abi.MarshalUCM(abi.UCMConnect, connectCmd(id, "x"), nil), abi.MarshalUCM(abi.UCMReject, abi.UCMRejectCmd{ID: id}, nil))
		f.Add(abi.MarshalUCM(abi.UCMListen, abi.UCMArgCmd{ID: id}, nil), abi.MarshalUCM(abi.UCMDisconnect, abi.HandleCmd{Handle: id}, nil))
		f.Add(abi.MarshalUCM(abi.UCMResolveIP, abi.UCMResolveCmd{ID: id, Dst: sa("[::1]:1")}, nil),
			abi.MarshalUCM(abi.UCMSetOption, abi.UCMOptionCmd{ID: id, Length: 1}, nil))
	}
	f.Fuzz(func(t *testing.T, first, second []byte) {
		onNetwork(t, settings.Limits{}, func(a, _ *node) {
			p := a.open(user)
			p.listen(tcp, "0.0.0.0:7471", 0)
			p.create(udp)
			p.dial(tcp, "192.0.2.1:7471", "")
			p.expect(rdma.CMConnectRequest, 0)
			for _, msg := range [][]byte{first, second} {
				if _, err := p.ch.Command(msg); err != nil && !errors.As(err, new(unix.Errno)) {
					t.Errorf("%v has no errno", err)
				}
			}
		})
	})
}
