// Package demo moves checked data between two roced processes, on a network
// that it makes and removes.
package demo

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/roced/roced/internal/admin"
)

// Options shape a run.
type Options struct {
	Duration time.Duration // of each operation
	XDPMode  string
	Say      func(format string, args ...any) // tells what happens next
	Progress func(Result)                     // gets each operation's result so far, and at the end
}

// Report is what a run showed. The lists hold node a, then node b.
type Report struct {
	Results []Result      `json:"results"`
	Links   []admin.Link  `json:"links"`
	QPs     []admin.QP    `json:"qps"`
	Stats   []admin.Stats `json:"stats"`
}

// Run runs the demo. Whenever it returns, nothing of it is left.
func Run(ctx context.Context, o Options) (report Report, err error) {
	roced, err := findRoced()
	if err != nil {
		return report, err
	}
	dir, err := os.MkdirTemp("", "roced-demo-")
	if err != nil {
		return report, err
	}
	defer os.RemoveAll(dir)

	a, err := newHost("a", "192.0.2.1", dir)
	if err != nil {
		return report, err
	}
	defer a.close()
	b, err := newHost("b", "192.0.2.2", dir)
	if err != nil {
		return report, err
	}
	defer b.close()
	if err := connect(a, b); err != nil {
		return report, err
	}
	o.Say("Made two network namespaces and a veth pair: a is %v, b is %v.", a.addr, b.addr)

	for _, h := range []*host{a, b} {
		link, stop, failure := h.serve(ctx, roced, "--xdp-mode", o.XDPMode)
		if failure != nil {
			return report, failure
		}
		defer func() { err = errors.Join(err, stop()) }()
		report.Links = append(report.Links, link)
		o.Say("Started roced on %s: back end %s, XDP mode %s, RoCE MTU %d.", link.Netdev, link.Backend, link.XDPMode, link.ActiveMTU)
	}
	return report, report.exercise(ctx, a, b, o)
}

func (r *Report) exercise(ctx context.Context, a, b *host, o Options) error {
	p, err := newPair(a, b)
	if err != nil {
		return err
	}
	defer p.close()
	o.Say("Connected QP %d on a to QP %d on b. Every byte that arrives is checked.\n", p.a.qp.Number(), p.b.qp.Number())
	for _, op := range p.operations() {
		result, err := op.measure(ctx, o)
		if err != nil {
			return fmt.Errorf("%s: %w", op.name, err)
		}
		r.Results = append(r.Results, result)
	}

	roundTrip, err := ping(a, b)
	if err != nil {
		return fmt.Errorf("ping: %w", err)
	}
	if err := sendByTCP(a, b, 1<<20); err != nil {
		return fmt.Errorf("TCP: %w", err)
	}
	o.Say("\nOther traffic on the same interfaces still works: ping took %v, and 1 MiB crossed by TCP.", roundTrip.Round(time.Microsecond))

	for _, h := range []*host{a, b} {
		client := admin.NewClient(h.runDir)
		qps, err := client.QPs(ctx, admin.Filter{})
		if err != nil {
			return err
		}
		stats, err := client.Stats(ctx, admin.Filter{})
		if err != nil {
			return err
		}
		r.QPs, r.Stats = append(r.QPs, qps...), append(r.Stats, stats...)
	}
	return nil
}

// findRoced prefers the daemon that was built or installed with this program.
func findRoced() (string, error) {
	if self, err := os.Executable(); err == nil {
		if path, err := exec.LookPath(filepath.Join(filepath.Dir(self), "roced")); err == nil {
			return path, nil
		}
	}
	path, err := exec.LookPath("roced")
	if err != nil {
		return "", errors.New("roced is neither beside rocectl nor on PATH; run make build, or go install github.com/roced/roced/cmd/roced@latest")
	}
	return path, nil
}

// serve starts roced, and waits until its link is active. If the daemon fails,
// then or later, the error has its log.
func (h *host) serve(ctx context.Context, roced string, args ...string) (link admin.Link, stop func() error, err error) {
	// The daemon outlives an interrupt, so that its clients can leave first.
	life, end := context.WithCancel(context.WithoutCancel(ctx))
	var log bytes.Buffer
	cmd := h.command(life, roced, append(args, "--interface", h.netdev())...)
	cmd.Stderr = &log
	if err := h.do(cmd.Start); err != nil {
		end()
		return link, nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	exited := make(chan struct{})
	go func() {
		_ = cmd.Wait() // stop looks at the state
		close(exited)
		cancel()
	}()
	stop = func() error {
		end()
		<-exited
		if !cmd.ProcessState.Success() {
			return fmt.Errorf("roced on %s ended with %v; rocectl doctor may tell why. Its log:\n%s", h.name, cmd.ProcessState, bytes.TrimSpace(log.Bytes()))
		}
		return nil
	}
	for client := admin.NewClient(h.runDir); ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
		if links, _ := client.Links(ctx); len(links) == 1 && links[0].State == admin.StateActive {
			return links[0], stop, nil
		}
	}
	if err := stop(); err != nil {
		return link, nil, err
	}
	return link, nil, fmt.Errorf("roced on %s did not come to serve. Its log:\n%s", h.name, bytes.TrimSpace(log.Bytes()))
}
