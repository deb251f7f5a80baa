package main

import (
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	_ "net/http/pprof" // on the default mux, which is reached only with --pprof
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"

	"github.com/roced/roced/controlplane"
	"github.com/roced/roced/internal/config"
	"github.com/roced/roced/internal/priority"
	"github.com/roced/roced/internal/version"
)

// service is the running daemon, as signals and systemd see it.
type service struct {
	node   *controlplane.Node
	log    *slog.Logger
	level  slog.LevelVar
	format string
	load   func() (*config.Settings, error)
}

// serve runs a node until a signal stops it.
func serve(settings *config.Settings, load func() (*config.Settings, error), namespacesDir string, stderr *logQueue) error {
	stop, hangup := make(chan os.Signal, 1), make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGINT, syscall.SIGTERM)
	signal.Notify(hangup, syscall.SIGHUP)
	signal.Ignore(syscall.SIGPIPE) // losing the log's reader must not end every connection

	s := &service{format: settings.LogFormat, load: load}
	options := &slog.HandlerOptions{Level: &s.level}
	s.log = slog.New(slog.NewTextHandler(stderr, options))
	if s.format == "json" {
		s.log = slog.New(slog.NewJSONHandler(stderr, options))
	}
	stderr.log.Store(s.log)
	if err := s.level.UnmarshalText([]byte(settings.LogLevel)); err != nil {
		return err
	}

	settings.Node.Log, settings.Node.Profiles = s.log, http.DefaultServeMux
	settings.Node.OnThreads, settings.Node.OnShrink = priority.MakeRoomFor, priority.ReturnMemory
	priority.Raise()
	priority.CollectRarely()
	if namespacesDir != "" {
		return s.serveNamespaces(settings, namespacesDir, stop)
	}

	// Reloads from the admin API go through the loop below, one at a time.
	reloads, stopping := make(chan chan error), make(chan struct{})
	settings.Node.Reload = func() error {
		result := make(chan error)
		select {
		case reloads <- result:
			return <-result
		case <-stopping:
			return errors.New("roced is stopping")
		}
	}
	var err error
	s.node, err = controlplane.Start(settings.Node)
	if err != nil {
		return err
	}
	s.log.Info("serving", "version", version.String(), "run_dir", settings.Node.RunDir)
	s.notify(daemon.SdNotifyReady, s.status())

	var watchdog <-chan time.Time
	if interval, _ := daemon.SdWatchdogEnabled(false); interval > 0 {
		watchdog = time.Tick(interval / 3)
	}
	for {
		select {
		case <-watchdog:
			s.node.Ping()
			s.notify(daemon.SdNotifyWatchdog, s.status())
		case <-hangup:
			_ = s.reload() // logged
		case result := <-reloads:
			result <- s.reload()
		case sig := <-stop:
			signal.Reset(syscall.SIGINT, syscall.SIGTERM) // a second one ends roced at once
			close(stopping)
			s.log.Info("stopping", "signal", sig.String())
			s.notify(daemon.SdNotifyStopping)
			return s.node.Close()
		}
	}
}

// serveNamespaces takes no reloads: Kubernetes restarts a pod whose settings change.
func (s *service) serveNamespaces(settings *config.Settings, dir string, stop <-chan os.Signal) error {
	namespaces, err := controlplane.StartNamespaces(settings.Node, dir)
	if err != nil {
		return err
	}
	s.log.Info("serving network namespaces", "version", version.String(), "dir", dir)
	sig := <-stop
	signal.Reset(syscall.SIGINT, syscall.SIGTERM)
	s.log.Info("stopping", "signal", sig.String())
	return namespaces.Close()
}

func (s *service) reload() error {
	s.notify(daemon.SdNotifyReloading, daemon.SdNotifyMonotonicUsec())
	defer func() { s.notify(daemon.SdNotifyReady, s.status()) }()
	settings, err := s.load()
	if err == nil && settings.LogFormat != s.format {
		err = errors.New("log-format cannot change in a reload; restart roced")
	}
	if err == nil {
		err = s.node.Reconfigure(settings.Node)
	}
	if err != nil {
		s.log.Error("reload refused; the running configuration stays", "err", err)
		return fmt.Errorf("%w (the running configuration stays)", err)
	}
	s.log.Info("reloaded")
	return s.level.UnmarshalText([]byte(settings.LogLevel))
}

// status is the line that "systemctl status" shows.
func (s *service) status() string {
	var links []string
	for _, l := range s.node.Links() {
		links = append(links, fmt.Sprintf("%s %s (%s)", l.Netdev, l.State, l.Backend))
	}
	return "STATUS=" + strings.Join(links, ", ")
}

func (s *service) notify(lines ...string) {
	if _, err := daemon.SdNotify(false, strings.Join(lines, "\n")); err != nil {
		s.log.Warn("cannot notify systemd", "err", err)
	}
}
