package adminapi

import (
	"context"
	"encoding/gob"
	"net/http"
	"strconv"
	"time"

	"github.com/roced/roced/internal/admin"
)

// handleTraces adds the routes of traces. Anyone may trace the programs that they give the token to.
func (a *API) handleTraces(mux *http.ServeMux) {
	mux.HandleFunc("POST "+admin.PathTrace, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Get("everyone") == "true" {
			a.restricted("tracing every program", func(w http.ResponseWriter, r *http.Request) { a.trace(w, r, true) })(w, r)
		} else {
			a.trace(w, r, false)
		}
	})
	mux.HandleFunc("DELETE "+admin.PathTrace, func(w http.ResponseWriter, r *http.Request) {
		finish, found := a.traces.Load(r.URL.Query().Get("token"))
		if !found {
			writeError(w, Refuse(http.StatusNotFound, "no trace has that token"))
			return
		}
		finish.(context.CancelFunc)()
	})
}

// trace records until it is told to finish, or the caller leaves.
func (a *API) trace(w http.ResponseWriter, r *http.Request, everyone bool) {
	nodes, _ := strconv.Atoi(r.URL.Query().Get("nodes")) // it is 1 by default
	recorder, err := a.node.Traces.Start(everyone, nodes)
	if err != nil {
		writeError(w, Refuse(http.StatusConflict, "%v", err))
		return
	}
	ctx, finish := context.WithCancel(r.Context())
	defer finish()
	token := strconv.FormatUint(recorder.Token, 10)
	a.traces.Store(token, finish)
	defer a.traces.Delete(token)

	// A trace outlives the server's time limits.
	control := http.NewResponseController(w)
	_, _ = control.SetReadDeadline(time.Time{}), control.SetWriteDeadline(time.Time{})
	w.Header().Set("Content-Type", "application/x-gob")
	records := gob.NewEncoder(w)
	_, _ = records.Encode(recorder.Token), control.Flush() // if the caller has left, ctx says so
	<-ctx.Done()
	data := a.node.Traces.Finish(recorder)
	_ = control.SetWriteDeadline(time.Now().Add(replyTimeout))
	_ = records.Encode(data) // likewise
}
