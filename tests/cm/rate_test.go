package cm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// A connector is one end's way to make a connection. It returns what closes it.
type connector func(context.Context) (*verbs.Conn, func() error, error)

// ownQueues gives each connection a PD and two CQs, as Dial and Accept do.
func ownQueues(_ testing.TB, a, _ *host, l *verbs.Listener, address string) (dial, accept connector) {
	dial = func(ctx context.Context) (*verbs.Conn, func() error, error) {
		c, err := a.node.Dial(ctx, address, verbs.ConnConfig{})
		return c, c.Close, err
	}
	accept = func(ctx context.Context) (*verbs.Conn, func() error, error) {
		c, err := l.Accept(ctx, verbs.ConnConfig{})
		return c, c.Close, err
	}
	return dial, accept
}

// sharedQueues gives each connection only a QP, as a program with many would.
func sharedQueues(t testing.TB, a, b *host, l *verbs.Listener, address string) (dial, accept connector) {
	type handshake = func(context.Context, *verbs.QP, []byte) (*verbs.Conn, error)
	end := func(h *host, begin func(context.Context) (handshake, error)) connector {
		dev, err := h.node.Open("")
		testnet.Check(t, err)
		pd, err := dev.AllocPD()
		testnet.Check(t, err)
		cq, err := dev.CreateCQ(1024)
		testnet.Check(t, err)
		return func(ctx context.Context) (*verbs.Conn, func() error, error) {
			connect, err := begin(ctx)
			if err != nil {
				return nil, nil, err
			}
			qp, err := pd.CreateQP(verbs.QPConfig{SendCQ: cq, RecvCQ: cq})
			if err != nil {
				return nil, nil, err
			}
			c, err := connect(ctx, qp, nil)
			return c, func() error { return errors.Join(c.Close(), qp.Close()) }, err
		}
	}
	dial = end(a, func(ctx context.Context) (handshake, error) {
		r, err := a.node.Resolve(ctx, address)
		return r.Connect, err
	})
	accept = end(b, func(ctx context.Context) (handshake, error) {
		r, err := l.Request(ctx)
		return r.Accept, err
	})
	return dial, accept
}

type queueStyle func(t testing.TB, a, b *host, l *verbs.Listener, address string) (dial, accept connector)

// churn sets up count connections, some at a time, and closes both ends of each.
func churn(t testing.TB, a, b *host, style queueStyle, atOnce, count int) {
	listener := b.listen(t, ":0")
	defer listener.Close()
	dial, accept := style(t, a, b, listener, at(b.Addr4, listener.Addr().Port()))
	ctx, fail := context.WithCancelCause(patient(t))
	defer fail(nil)
	var group sync.WaitGroup
	for side, connect := range []connector{dial, accept} {
		var begun atomic.Int64
		for range atOnce {
			group.Go(func() {
				for begun.Add(1) <= int64(count) {
					c, closeIt, err := connect(ctx)
					if err == nil && side == 1 {
						select {
						case <-c.Done():
						case <-ctx.Done():
						}
					}
					if err == nil {
						err = closeIt()
					}
					if err != nil {
						fail(err)
						return
					}
				}
			})
		}
	}
	group.Wait()
	testnet.Check(t, context.Cause(ctx))
}

// metric returns the value of a series that has no labels.
func (h *host) metric(t *testing.T, name string) (value float64) {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", h.RunDir+"/admin.sock")
	}}}
	request, err := http.NewRequestWithContext(patient(t), http.MethodGet, "http://roced/metrics", nil)
	testnet.Check(t, err)
	reply, err := client.Do(request)
	testnet.Check(t, err)
	defer reply.Body.Close()
	text, err := io.ReadAll(reply.Body)
	testnet.Check(t, err)
	_, rest, _ := strings.Cut(string(text), "\n"+name+" ")
	_, err = fmt.Sscan(rest, &value)
	testnet.Check(t, err)
	return value
}

// Each mechanism that makes commands cheaper has a counter, and here real clients meet the real daemon in it.
func TestCommandMechanismsAreUsed(t *testing.T) {
	a, b := pair(t)
	testnet.Eventually(t, "ucmatose to be served on its own core", func() bool {
		server := b.Start("exec rocectl run -- ucmatose -c 50")
		b.daemon.AwaitListener(server)
		a.Run("rocectl run -- ucmatose -c 50 -s", b.Addr4)
		server.Wait()
		return a.metric(t, "roced_client_blocking_commands_total") > 0 && a.metric(t, "roced_client_core_moves_total") > 0
	})
	testnet.Eventually(t, "the threads to have all their cores again", func() bool {
		masks := a.Run(fmt.Sprintf("cat /proc/%d/task/*/status /proc/self/status | grep Cpus_allowed: | sort -u", a.daemon.PID))
		return strings.Count(masks, "Cpus_allowed:") == 1
	})
	if percent := a.metric(t, "go_gc_gogc_percent"); percent <= 100 && os.Getenv("GOGC") == "" {
		t.Errorf("GOGC is %v, and the daemon should collect garbage less often than Go's default", percent)
	}
}

// BenchmarkConnections runs both programs and both daemons on this machine.
func BenchmarkConnections(b *testing.B) {
	x, y := pair(b)
	for i, style := range []queueStyle{sharedQueues, ownQueues} {
		for _, atOnce := range []int{1, 16} {
			b.Run(fmt.Sprintf("%s queues/%d at once", []string{"shared", "own"}[i], atOnce), func(b *testing.B) {
				cpu := x.daemon.Usage().CPU + y.daemon.Usage().CPU
				churn(b, x, y, style, atOnce, b.N)
				cpu = x.daemon.Usage().CPU + y.daemon.Usage().CPU - cpu
				b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "conns/s")
				b.ReportMetric(float64(cpu.Microseconds())/float64(b.N), "daemon-µs/conn")
			})
		}
	}
}
