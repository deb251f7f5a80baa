// Package adminapi serves the admin API over HTTP, and decides who may call what.
package adminapi

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/settings"
	"github.com/roced/roced/internal/trace"
	"github.com/roced/roced/internal/version"
)

const (
	requestTimeout = 10 * time.Second
	replyTimeout   = 2 * time.Minute
	// maxConnsPerUser keeps one user from taking the daemon's descriptors.
	maxConnsPerUser = 256
)

// Node is what the API serves. An error that is not an *admin.Error is sent with status 500.
type Node struct {
	Config        func() settings.Node
	Links         func(admin.Filter) ([]admin.Link, error)
	QPs           func(admin.Filter) ([]admin.QP, error)
	Stats         func(admin.Filter) ([]admin.Stats, error)
	CMIDs         func(admin.Filter) ([]admin.CMID, error)
	Resources     func(admin.Filter) ([]admin.Resources, error)
	KillQP        func(f admin.Filter, byUID uint32) (admin.QP, error)
	OpenTaps      func(admin.Filter) ([]Source, error)
	TapLaterLinks func(f admin.Filter, add func(Source)) (stop func())
	Faults        func() []fault.Report
	AddFaults     func(texts ...string) error
	ClearFaults   func(text string) error
	FaultHistory  func(*fault.Subject) []fault.Episode
	Waits         func() []cause.Wait
	Traces        *trace.Set
	Metrics       http.Handler
	Log           *slog.Logger
}

// API serves the routes of package admin.
type API struct {
	node       Node
	adminGroup atomic.Int64 // -1: none
	traces     sync.Map     // what finishes each, by its token

	mu      sync.Mutex
	callers map[net.Conn]uint32 // the user of each open connection
}

type callerKey struct{}

// New returns an API with no admin group.
func New(n Node) *API {
	a := &API{node: n, callers: map[net.Conn]uint32{}}
	a.SetAdminGroup(-1)
	return a
}

// SetAdminGroup names the group that may capture and make changes; -1 is none.
func (a *API) SetAdminGroup(gid int) { a.adminGroup.Store(int64(gid)) }

// Refuse makes an error that is sent with the given HTTP status.
func Refuse(status int, format string, args ...any) error {
	return &admin.Error{Status: status, Message: fmt.Sprintf(format, args...)}
}

func (a *API) server(mux *http.ServeMux) *http.Server {
	mux.Handle("GET "+admin.PathMetrics, a.node.Metrics)
	return &http.Server{
		Handler: mux, ReadTimeout: requestTimeout, WriteTimeout: replyTimeout, IdleTimeout: replyTimeout, MaxHeaderBytes: 16 << 10,
		ErrorLog: slog.NewLogLogger(a.node.Log.Handler(), slog.LevelWarn),
	}
}

// PublicServer is for TCP, where nobody is known: it has metrics and profiles only.
func (a *API) PublicServer() *http.Server {
	mux := http.NewServeMux()
	mux.HandleFunc(admin.PathPprof, a.profiles)
	return a.server(mux)
}

// AdminServer is for a Unix socket, and has every route.
func (a *API) AdminServer() *http.Server {
	n := a.node
	mux := http.NewServeMux()
	mux.Handle("GET "+admin.PathStatus, reading(func(admin.Filter) (admin.Status, error) {
		return admin.Status{Version: version.String(), PID: os.Getpid(), Config: n.Config().File}, nil
	}))
	mux.Handle("GET "+admin.PathLinks, reading(n.Links))
	mux.Handle("GET "+admin.PathQPs, reading(n.QPs))
	mux.Handle("GET "+admin.PathStats, reading(n.Stats))
	mux.Handle("GET "+admin.PathCM, reading(n.CMIDs))
	mux.Handle("GET "+admin.PathResources, reading(n.Resources))
	mux.Handle("GET "+admin.PathWaits, reading(func(admin.Filter) ([]cause.Wait, error) { return n.Waits(), nil }))
	mux.Handle("GET "+admin.PathCapture, a.restricted("capturing", a.capture))
	mux.Handle(admin.PathPprof, a.restricted("profiling", a.profiles))
	mux.Handle("POST "+admin.PathKillQP, a.restricted("killing a QP", func(w http.ResponseWriter, r *http.Request) {
		reading(func(f admin.Filter) (admin.QP, error) { return n.KillQP(f, callerOf(r).Uid) })(w, r)
	}))
	mux.Handle("POST "+admin.PathReload, a.restricted("reloading", reading(func(admin.Filter) ([]admin.Link, error) {
		reload := n.Config().Reload
		if reload == nil {
			return nil, Refuse(http.StatusNotImplemented, "this node has no configuration to read again")
		}
		if err := reload(); err != nil {
			return nil, Refuse(http.StatusUnprocessableEntity, "%v", err)
		}
		return n.Links(admin.Filter{})
	})))
	a.handleFaults(mux)
	a.handleTraces(mux)

	server := a.server(mux)
	server.ConnContext = a.connected
	server.ConnState = func(conn net.Conn, state http.ConnState) {
		if state == http.StateClosed {
			a.mu.Lock()
			defer a.mu.Unlock()
			delete(a.callers, conn)
		}
	}
	return server
}

func (a *API) connected(ctx context.Context, conn net.Conn) context.Context {
	who, err := Identify(conn.(*net.UnixConn))
	a.mu.Lock()
	defer a.mu.Unlock()
	open := 0
	for _, uid := range a.callers {
		if uid == who.Uid {
			open++
		}
	}
	if err != nil || open >= maxConnsPerUser {
		_ = conn.Close()
		return ctx
	}
	a.callers[conn] = who.Uid
	return context.WithValue(ctx, callerKey{}, who)
}

// callerOf cannot fail: a connection with no caller was closed unread.
func callerOf(r *http.Request) Caller { return r.Context().Value(callerKey{}).(Caller) }

// IsAdmin reports whether an admin is at the other end of a Unix socket.
func (a *API) IsAdmin(conn syscall.Conn) bool {
	who, err := Identify(conn)
	return err == nil && a.isAdmin(who)
}

// isAdmin holds for root, the daemon's own user and the admin group.
func (a *API) isAdmin(who Caller) bool {
	group := a.adminGroup.Load()
	member := group >= 0 && (who.Gid == uint32(group) || slices.Contains(who.groups, uint32(group)))
	return who.Uid == 0 || int(who.Uid) == os.Geteuid() || member
}

func (a *API) restricted(action string, next http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		who := callerOf(r)
		if !a.isAdmin(who) {
			writeError(w, Refuse(http.StatusForbidden, "%s needs root, or membership of the group that roced's \"admin-group\" setting names", action))
			return
		}
		a.node.Log.Info("admin request", "action", action, "uid", who.Uid, "pid", who.Pid)
		next(w, r)
	}
}

func (a *API) profiles(w http.ResponseWriter, r *http.Request) {
	config := a.node.Config()
	if !config.Pprof || config.Profiles == nil {
		writeError(w, Refuse(http.StatusNotFound, "profiling is off; set pprof to true and reload roced"))
		return
	}
	config.Profiles.ServeHTTP(w, r)
}

// reading serves the result of a function of the request's filter as JSON.
func reading[T any](get func(admin.Filter) (T, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var result T
		f, err := filterOf(r)
		if err == nil {
			result, err = get(f)
		}
		if err != nil {
			writeError(w, err)
			return
		}
		writeJSON(w, http.StatusOK, result)
	}
}

func filterOf(r *http.Request) (admin.Filter, error) {
	query := r.URL.Query()
	f := admin.Filter{Link: query.Get("link"), Outbound: query.Has("outbound"), LaterLinks: query.Has("later-links")}
	if query.Has("qpn") {
		qpn, err := strconv.ParseUint(query.Get("qpn"), 10, 24)
		if err != nil || qpn == 0 {
			return f, Refuse(http.StatusBadRequest, "qpn %q is not a number from 1 to %d", query.Get("qpn"), 1<<24-1)
		}
		f.QPN = uint32(qpn)
	}
	return f, nil
}

func writeError(w http.ResponseWriter, err error) {
	refusal, ok := errors.AsType[*admin.Error](err)
	if !ok {
		refusal = &admin.Error{Status: http.StatusInternalServerError, Message: err.Error()}
	}
	writeJSON(w, refusal.Status, refusal)
}

func writeJSON(w http.ResponseWriter, status int, v any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(v) // only the client's leaving can fail it
}
