package cm

import (
	"errors"
	"net/netip"
	"testing"
	"time"
)

func kernelREQ(t *testing.T) *REQ {
	return parse[*REQ](t, capturedMADs(t, "cm-rping-ipv4.pcap")[0].Payload)
}

// exchange gives m a message, and returns its one answer, or nil.
func exchange(t *testing.T, m *Manager, from Endpoints, msg Message) []byte {
	t.Helper()
	if err := m.Receive(epoch, from, MAD{TransactionID: 77, Message: msg}.Bytes()); err != nil {
		t.Fatal(err)
	}
	packets := m.Packets()
	if len(packets) == 0 {
		return nil
	}
	return packets[len(packets)-1].Data
}

// established returns a simulation whose connection is up.
func established(t *testing.T) (client, server *host) {
	s := newSim(t, scenario{}, nil)
	s.run()
	return s.hosts[0], s.hosts[1]
}

func TestRejectReasons(t *testing.T) {
	for name, c := range map[string]struct {
		spoil func(*REQ)
		want  Reason
	}{
		"another host's GID": {func(r *REQ) { r.Primary.RemoteGID[15]++ }, ReasonInvalidGID},
		"a borrowed source":  {func(r *REQ) { r.Primary.LocalGID[15]++ }, ReasonInvalidGID},
		"P_Key 0":            {func(r *REQ) { r.PKey = 0 }, ReasonInvalidGID},
		"reliable datagram":  {func(r *REQ) { r.Transport = 2 }, ReasonInvalidTransport},
		"an extended RC":     {func(r *REQ) { r.ExtendedTransport = 1 }, ReasonInvalidTransport},
		"MTU 0":              {func(r *REQ) { r.MTU = 0 }, ReasonInvalidMTU},
		"MTU 6":              {func(r *REQ) { r.MTU = 6 }, ReasonInvalidMTU},
	} {
		m, req := newTestManager(2), kernelREQ(t)
		c.spoil(req)
		answer := exchange(t, m, serverEnds, req)
		mad, _ := Parse(answer)
		if rej := parse[*REJ](t, answer); rej.Reason != c.want || rej.Remote != req.LocalID || mad.TransactionID != 77 || m.Len() != 0 {
			t.Errorf("%s: reason %d for ID %#x, and %d connections", name, rej.Reason, rej.Remote, m.Len())
		}
	}
}

func TestHalfOpenLimit(t *testing.T) {
	m, req := newTestManager(2), kernelREQ(t)
	next := func() []byte {
		req.LocalID++
		req.QPN++
		return exchange(t, m, serverEnds, req)
	}
	for range m.config.MaxHalfOpen {
		if next() != nil {
			t.Fatal("refused below the limit")
		}
	}
	if rej := parse[*REJ](t, next()); rej.Reason != ReasonNoResources || m.Stats.HalfOpenFull != 1 {
		t.Errorf("reason %d, stats %+v", rej.Reason, m.Stats)
	}
	if rep := parse[*SIDRREP](t, exchange(t, m, serverEnds, &SIDRREQ{RequestID: 1})); rep.Status != SIDRNoQP {
		t.Errorf("SIDR status %d", rep.Status)
	}
	m.Expire(epoch.Add(20 * time.Minute)) // nobody answered them
	m.Packets()
	if next() != nil {
		t.Error("refused after the others had expired")
	}
}

func TestStaleConnection(t *testing.T) {
	client, server := established(t)
	req := kernelREQ(t)
	req.GUID, req.QPN = client.m.config.GUID, client.qpn
	if rej := parse[*REJ](t, exchange(t, server.m, serverEnds, req)); rej.Reason != ReasonStale || server.conn.State != DREQSent {
		t.Errorf("reason %d, and the old connection is %v", rej.Reason, server.conn.State)
	}
}

func TestOnlyThePeerCanEndAConnection(t *testing.T) {
	client, server := established(t)
	ids, stranger := client.conn.ids, Endpoints{serverEnds.Local, netip.MustParseAddr("192.0.2.9")}
	exchange(t, server.m, stranger, &DREQ{IDs: ids, RemoteQPN: server.qpn})
	exchange(t, server.m, stranger, &REJ{IDs: ids, Reason: ReasonConsumer})
	exchange(t, server.m, stranger, &REJ{IDs: IDs{Local: ids.Local}, Reason: ReasonTimeout})
	exchange(t, server.m, serverEnds, &DREQ{IDs: ids, RemoteQPN: server.qpn + 1})
	exchange(t, server.m, serverEnds, &DREQ{IDs: IDs{ids.Local + 1, ids.Remote}, RemoteQPN: server.qpn})
	if server.conn.State != Established || server.m.Stats.Unexpected != 5 {
		t.Errorf("the connection is %v; stats %+v", server.conn.State, server.m.Stats)
	}
}

func TestAlternatePathsAreRefused(t *testing.T) {
	client, server := established(t)
	lap := &LAP{IDs: client.conn.ids, RemoteQPN: server.qpn}
	if apr := parse[*APR](t, exchange(t, server.m, serverEnds, lap)); apr.Status != aprUnsupported || apr.IDs != server.conn.ids {
		t.Errorf("APR %+v", apr)
	}
	req := kernelREQ(t)
	req.Alternate = req.Primary
	exchange(t, server.m, serverEnds, req)
	if err := server.m.Events()[0].Conn.Accept(epoch, Params{}); err != nil {
		t.Fatal(err)
	}
	if rep := parse[*REP](t, server.m.Packets()[0].Data); rep.Failover != failoverUnsupported {
		t.Errorf("failover is %d", rep.Failover)
	}
}

func TestMalformedMADsAreCounted(t *testing.T) {
	good := MAD{Message: kernelREQ(t)}.Bytes()
	m := newTestManager(2)
	for n := range MADSize {
		if err := m.Receive(epoch, serverEnds, good[:n]); !errors.Is(err, ErrMalformed) {
			t.Fatalf("%d bytes: %v", n, err)
		}
	}
	for _, offset := range []int{1, 2, 3, 16} { // class, class version, method, attribute
		good[offset]++
		if err := m.Receive(epoch, serverEnds, good); !errors.Is(err, ErrUnsupported) {
			t.Errorf("byte %d changed: %v", offset, err)
		}
		good[offset]--
	}
	if want := (Stats{Malformed: MADSize, Unsupported: 4}); m.Stats != want || len(m.Packets()) != 0 {
		t.Errorf("stats %+v, want %+v and no answer", m.Stats, want)
	}
}
