package adminapi

import (
	"encoding/json"
	"errors"
	"net/http"
	"strings"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/fault"
)

// handleFaults adds the routes of the faults. Each answers with those that the node has afterwards.
func (a *API) handleFaults(mux *http.ServeMux) {
	list := reading(func(admin.Filter) ([]fault.Report, error) { return a.node.Faults(), nil })
	change := func(action string, apply func(texts ...string) error) http.HandlerFunc {
		return a.restricted(action, func(w http.ResponseWriter, r *http.Request) {
			texts := r.URL.Query()["fault"]
			switch err := apply(texts...); {
			case errors.Is(err, fault.ErrNoSuchFault):
				writeError(w, Refuse(http.StatusNotFound, "%v", err))
			case err != nil:
				writeError(w, Refuse(http.StatusBadRequest, "%v", err))
			default:
				a.node.Log.Info("faults changed", "action", action, "faults", texts)
				list(w, r)
			}
		})
	}
	mux.Handle("GET "+admin.PathFaults, list)
	mux.HandleFunc("GET "+admin.PathFaultHistory, func(w http.ResponseWriter, r *http.Request) {
		var who *fault.Subject
		if err := json.Unmarshal([]byte(r.URL.Query().Get("subject")), &who); err != nil {
			writeError(w, Refuse(http.StatusBadRequest, "subject: %v", err))
			return
		}
		writeJSON(w, http.StatusOK, a.node.FaultHistory(who))
	})
	mux.Handle("POST "+admin.PathFaults, change("adding a fault", a.node.AddFaults))
	mux.Handle("DELETE "+admin.PathFaults, change("clearing a fault", func(texts ...string) error {
		return a.node.ClearFaults(strings.Join(texts, ","))
	}))
}
