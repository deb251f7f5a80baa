package controlplane

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"os"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/version"
)

const (
	requestTimeout = 10 * time.Second
	replyTimeout   = 2 * time.Minute
	// maxConnsPerUser keeps one user from taking the daemon's descriptors.
	maxConnsPerUser = 256
)

// api serves the routes of package admin.
type api struct {
	node    *Node
	metrics http.Handler

	mu      sync.Mutex
	callers map[net.Conn]uint32 // the user of each open connection
	conns   map[uint32]int
}

type callerKey struct{}

func newAPI(n *Node) *api {
	return &api{node: n, metrics: metricsHandler(n), callers: map[net.Conn]uint32{}, conns: map[uint32]int{}}
}

func (a *api) server(mux *http.ServeMux) *http.Server {
	mux.Handle("GET "+admin.PathMetrics, a.metrics)
	return &http.Server{
		Handler: mux, ReadTimeout: requestTimeout, WriteTimeout: replyTimeout, IdleTimeout: replyTimeout, MaxHeaderBytes: 16 << 10,
		ErrorLog: slog.NewLogLogger(a.node.log.Handler(), slog.LevelWarn),
	}
}

// publicServer is for TCP, where nobody is known: it has metrics and profiles only.
func (a *api) publicServer() *http.Server {
	mux := http.NewServeMux()
	mux.HandleFunc(admin.PathPprof, a.profiles)
	return a.server(mux)
}

func (a *api) adminServer() *http.Server {
	n := a.node
	mux := http.NewServeMux()
	mux.Handle("GET "+admin.PathStatus, reading(func(admin.Filter) (admin.Status, error) {
		return admin.Status{Version: version.String(), PID: os.Getpid(), Config: n.currentConfig().File}, nil
	}))
	mux.Handle("GET "+admin.PathLinks, reading(n.selectLinks))
	mux.Handle("GET "+admin.PathQPs, reading(n.qps))
	mux.Handle("GET "+admin.PathStats, reading(n.Stats))
	mux.Handle("GET "+admin.PathCM, reading(n.cmIDs))
	mux.Handle("GET "+admin.PathResources, reading(n.resources))
	mux.Handle("GET "+admin.PathCapture, a.restricted("capturing", n.capture))
	mux.Handle(admin.PathPprof, a.restricted("profiling", a.profiles))
	mux.Handle("POST "+admin.PathKillQP, a.restricted("killing a QP", func(w http.ResponseWriter, r *http.Request) {
		reading(func(f admin.Filter) (admin.QP, error) { return n.killQP(f, callerOf(r)) })(w, r)
	}))
	mux.Handle("POST "+admin.PathReload, a.restricted("reloading", reading(func(admin.Filter) ([]admin.Link, error) {
		reload := n.currentConfig().Reload
		if reload == nil {
			return nil, refuse(http.StatusNotImplemented, "this node has no configuration to read again")
		}
		if err := reload(); err != nil {
			return nil, refuse(http.StatusUnprocessableEntity, "%v", err)
		}
		return n.Links(), nil
	})))

	server := a.server(mux)
	server.ConnContext = a.connected
	server.ConnState = func(conn net.Conn, state http.ConnState) {
		if state == http.StateClosed {
			a.disconnected(conn)
		}
	}
	return server
}

func (a *api) connected(ctx context.Context, conn net.Conn) context.Context {
	who, err := identify(conn)
	a.mu.Lock()
	defer a.mu.Unlock()
	if err != nil || a.conns[who.Uid] >= maxConnsPerUser {
		_ = conn.Close()
		return ctx
	}
	a.callers[conn] = who.Uid
	a.conns[who.Uid]++
	return context.WithValue(ctx, callerKey{}, who)
}

func (a *api) disconnected(conn net.Conn) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if uid, counted := a.callers[conn]; counted {
		delete(a.callers, conn)
		if a.conns[uid]--; a.conns[uid] == 0 {
			delete(a.conns, uid)
		}
	}
}

// callerOf cannot fail: a connection with no caller was closed unread.
func callerOf(r *http.Request) caller { return r.Context().Value(callerKey{}).(caller) }

// restricted lets through root, the daemon's own user and the admin group.
func (a *api) restricted(action string, next http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		who, group := callerOf(r), a.node.doors.adminGroup.Load()
		member := group >= 0 && (who.Gid == uint32(group) || slices.Contains(who.groups, uint32(group)))
		if who.Uid != 0 && int(who.Uid) != os.Geteuid() && !member {
			writeError(w, refuse(http.StatusForbidden, "%s needs root, or membership of the group that roced's \"admin-group\" setting names", action))
			return
		}
		a.node.log.Info("admin request", "action", action, "uid", who.Uid, "pid", who.Pid)
		next(w, r)
	}
}

func (a *api) profiles(w http.ResponseWriter, r *http.Request) {
	config := a.node.currentConfig()
	if !config.Pprof || config.Profiles == nil {
		writeError(w, refuse(http.StatusNotFound, "profiling is off; set pprof to true and reload roced"))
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
	f := admin.Filter{Link: query.Get("link")}
	if query.Has("qpn") {
		qpn, err := strconv.ParseUint(query.Get("qpn"), 10, 24)
		if err != nil || qpn == 0 {
			return f, refuse(http.StatusBadRequest, "qpn %q is not a number from 1 to %d", query.Get("qpn"), 1<<24-1)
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
