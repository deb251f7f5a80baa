package network_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/wire"
	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// httpGet asks a port of a host's loopback interface.
func httpGet(t *testing.T, h *testnet.Host, path string) string {
	t.Helper()
	var conn net.Conn
	var err error
	h.Do(func() { conn, err = net.Dial("tcp", "127.0.0.1:9791") })
	testnet.Check(t, err)
	defer conn.Close()
	_, err = fmt.Fprintf(conn, "GET %s HTTP/1.0\r\n\r\n", path)
	testnet.Check(t, err)
	reply, err := io.ReadAll(conn)
	testnet.Check(t, err)
	return string(reply)
}

func TestMetrics(t *testing.T) {
	t.Parallel()
	a, b := testnet.Pair(t, testnet.Link{})
	p := pair{a: a, b: b, nodeA: a.Roced("--metrics-listen 127.0.0.1:9791 --pprof --workers 3"), nodeB: b.Roced()}
	p.onA, p.onB = open(t, a, "eth0"), open(t, b, "eth0")
	p.connect4().transfer()

	metrics := httpGet(t, a, admin.PathMetrics)
	const labels = `\{link="rxe_roced0",netdev="eth0"\}`
	for _, line := range []string{"roced_link_up" + labels + " 1", "roced_queue_pairs" + labels + " 1", "roced_sent_pkts_total" + labels + ` \d\d`} {
		expectMatch(t, metrics, "(?m)^"+line+"$")
	}
	expectMatch(t, metrics, `(?m)^go_sched_gomaxprocs_threads ([5-9]|\d\d+)$`) // the workers, and two more
	manual, err := os.ReadFile(testnet.Path(t, "docs/metrics.md"))
	testnet.Check(t, err)
	for _, m := range regexp.MustCompile(`(?m)^# TYPE (roced_(\w+?)(?:_total)?) `).FindAllStringSubmatch(metrics, -1) {
		if !strings.Contains(string(manual), "`"+m[1]+"`") && !strings.Contains(string(manual), "`"+m[2]+"`") {
			t.Errorf("docs/metrics.md lacks %s", m[1])
		}
	}
	expectMatch(t, httpGet(t, a, admin.PathPprof+"goroutine?debug=1"), "goroutine profile")
	expectMatch(t, httpGet(t, a, admin.PathQPs), "^HTTP/1.0 404")

	// By default there is neither a port nor a profile.
	if listening := b.Run("ss -Htln"); listening != "" {
		t.Errorf("roced listens on TCP: %s", listening)
	}
	_, err = p.nodeB.Admin.Get(t.Context(), admin.PathPprof)
	expectMatch(t, fmt.Sprint(err), "profiling is off")
}

func TestListingsAndKill(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	s := dial(p.onA, p.onB, p.b.Addr4)
	s.transfer()
	ctx, api, mine := t.Context(), p.nodeA.Admin, admin.Filter{Link: "eth0", QPN: s.from.qp.Number()}

	qps, err := api.QPs(ctx, mine)
	testnet.Check(t, err)
	if qp := qps[0]; qp.RQPN != s.to.qp.Number() || qp.Type != "RC" || qp.State != "RTS" || qp.PID != os.Getpid() ||
		qp.Detail.Dst != p.b.Addr4 || qp.Detail.Counters.SentBytes < messageSize {
		t.Errorf("got %+v, %+v", qp, qp.Detail)
	}
	ids, err := api.CM(ctx, admin.Filter{})
	if err != nil || len(ids) != 1 || ids[0].LQPN != mine.QPN || ids[0].Dst.Addr() != p.b.Addr4 {
		t.Errorf("got %+v, %v", ids, err)
	}
	held, err := api.Resources(ctx, admin.Filter{})
	if err != nil || len(held) != 1 || held[0].QPs != 1 || held[0].CMIDs != 1 || held[0].RegionBytes != 2*messageSize {
		t.Errorf("got %+v, %v", held, err)
	}

	for f, status := range map[admin.Filter]int{
		{}: http.StatusBadRequest, {QPN: 1 << 24}: http.StatusBadRequest, {QPN: 1}: http.StatusNotFound, {Link: "eth9", QPN: mine.QPN}: http.StatusNotFound,
	} {
		_, err := api.KillQP(ctx, f)
		if refusal, ok := errors.AsType[*admin.Error](err); !ok || refusal.Status != status {
			t.Errorf("killing %+v: got %v, want status %d", f, err, status)
		}
	}
	s.transfer()
	_, err = api.KillQP(ctx, mine)
	testnet.Check(t, err)
	if err := s.try(); !errors.Is(err, verbs.StatusFlushed) {
		t.Errorf("after the kill: %v", err)
	}
}

func TestCaptureFiltersAndNeverStalls(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	watched, other := p.connect4(), p.connect4()
	capture, err := p.nodeA.Admin.Capture(bounded(t), admin.Filter{QPN: watched.from.qp.Number()})
	testnet.Check(t, err)
	defer capture.Close()

	// A transfer makes many frames, and only one is read for each, so every buffer fills up, whatever its size.
	seen := map[bool]int{}
	for i := 0; capture.Dropped() == 0 || len(seen) < 2; i++ {
		if i < 10 {
			other.transfer()
		}
		watched.transfer()
		frame, err := capture.Next()
		testnet.Check(t, err)
		seen[frame.Outbound]++
		var packet wire.Packet
		testnet.Check(t, packet.Parse(frame.Data[14+20+8:]))
		if want := map[bool]end{true: watched.to, false: watched.from}[frame.Outbound].qp.Number(); uint32(packet.DestQP) != want {
			t.Fatalf("a frame for QP %d passed the filter", packet.DestQP)
		}
	}

	p.nodeA.Stop()
	for err == nil {
		_, err = capture.Next()
	}
}
