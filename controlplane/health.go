package controlplane

import (
	"cmp"
	"fmt"
	"time"

	"github.com/roced/roced/controlplane/internal/netwatch"
	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/linkmode"
)

// health is what a link says of the way that it is served. It is never changed.
type health struct {
	fallback string // why it has left the back end or the trains that it wanted
	problem  string // why it cannot carry all its traffic
}

// xdpWatch finds out whether XDP really serves a link. It is under Node.changing.
type xdpWatch struct {
	sentry   *netwatch.Sentry
	deafness deafness
	ipsec    bool

	// The last evidence against XDP, for as long as it holds.
	trouble string
	seenAt  time.Time
	arrived uint64 // by then
}

// deafness finds frames that the classifier takes and no socket gets.
type deafness struct {
	base         dataplane.Progress // when a frame last arrived
	missingSince time.Time
}

// deafAfter is far longer than a frame can be on its way from the classifier to a socket.
const deafAfter = time.Second

// observe returns the cause if frames are being lost.
func (d *deafness) observe(now time.Time, p dataplane.Progress) (cause string) {
	switch {
	case p.NoSocket != d.base.NoSocket:
		cause = "RoCE frames arrive on an RX queue that has no AF_XDP socket"
	case p.Arrived != d.base.Arrived || p.Steered == d.base.Steered:
	case d.missingSince.IsZero():
		d.missingSince = now
		return ""
	case now.Sub(d.missingSince) < deafAfter:
		return ""
	default:
		cause = "XDP redirects RoCE frames, and the kernel never gives them to AF_XDP"
	}
	*d = deafness{base: p}
	return cause
}

// checkHealth looks at the link's own evidence, falls back to sockets if auto allows it, and publishes the result.
func (s *software) checkHealth(problem string) {
	if s.watch != nil {
		s.watchXDP()
	}
	info := s.device.Info()
	now := health{fallback: cmp.Or(s.leftXDP, info.Fallback), problem: problem}
	if info.TrainsRefused {
		now.fallback = joinReasons(now.fallback, "the kernel refuses to segment trains here, so packets are sent one by one")
	}
	if s.watch != nil {
		now.problem = cmp.Or(now.problem, s.watch.trouble)
	}
	old := s.health.Swap(&now)
	if now.fallback != old.fallback {
		s.log.Warn("link fell back", "backend", info.Backend, "xdp_mode", string(info.Mode), "trains", info.Trains, "cause", now.fallback)
	}
	if now.problem != old.problem && now.problem != "" {
		s.log.Warn("link impaired", "cause", now.problem)
	} else if now.problem != old.problem {
		s.log.Info("link no longer impaired")
	}
}

func (s *software) watchXDP() {
	w, now, progress := s.watch, time.Now(), s.device.Progress()
	if w.sentry.PoliciesChanged() {
		_ = s.host.Do(func() error { w.ipsec = linkmode.Protected(s.port.Load().gids.Addrs()); return nil }) // the last answer stands
	}
	auto := linkmode.Mode(s.config.XDPMode) == linkmode.Auto && s.config.ZeroCopy != "on"
	cause := cmp.Or(w.deafness.observe(now, progress), s.describeStray(w.sentry.Stray()))
	if w.ipsec && auto {
		cause = linkmode.ReasonIPsec
	}
	if cause == "" {
		// Silence proves nothing, so only frames that arrive end the trouble.
		if progress.Arrived != w.arrived && now.Sub(w.seenAt) > pollInterval {
			w.trouble = ""
		}
		return
	}
	w.seenAt, w.arrived = now, progress.Arrived
	if !auto {
		w.trouble = cause + "; with xdp-mode and zero-copy at auto, roced would use sockets"
		return
	}
	err := s.device.FallBack()
	if s.device.Info().Backend == admin.BackendXDP {
		w.trouble = fmt.Sprintf("%s; sockets cannot take over: %v", cause, err)
		return
	}
	if err != nil {
		s.log.Warn("leaving XDP", "err", err)
	}
	w.sentry.Close()
	s.watch, s.leftXDP, s.queues = nil, cause, 0
}

func (s *software) describeStray(stray *netwatch.Stray) string {
	if stray == nil {
		return ""
	}
	gids := s.port.Load().gids
	own, by := gids.Find(stray.To), s.host.State().ByIndex(stray.Index)
	switch {
	case own < 0:
		return ""
	case by == nil || by.Index == gids[own].Index:
		return fmt.Sprintf("RoCE packets for %v reach the kernel without passing the XDP program", stray.To)
	case stray.To.Is6():
		return fmt.Sprintf("RoCE packets for %v arrive on %s", stray.To, by.Name)
	}
	return fmt.Sprintf("RoCE packets for %v arrive on %s (if that is in the same subnet, set net.ipv4.conf.all.arp_ignore=1)", stray.To, by.Name)
}

// modeReason is what 'rocectl link' says of the mode and the health.
func (s *software) modeReason() string {
	h, reason := s.health.Load(), ""
	if why := s.device.Info().Reason; why != "" {
		reason = "uses sockets: " + why
	}
	if h.fallback != "" {
		reason = joinReasons(reason, "fell back: "+h.fallback)
	}
	if s.watch != nil && s.watch.ipsec && h.problem == "" {
		reason = joinReasons(reason, "XDP passes by an IPsec policy, and sends in the clear")
	}
	return joinReasons(reason, h.problem)
}

func joinReasons(first, second string) string {
	if first == "" || second == "" {
		return first + second
	}
	return first + "; " + second
}
