package admin

import (
	"context"
	"encoding/json"
	"net/http"
	"net/url"

	"github.com/roced/roced/internal/fault"
)

// Faults returns the node's faults.
func (c *Client) Faults(ctx context.Context) ([]fault.Report, error) {
	return c.faults(ctx, http.MethodGet, nil)
}

// AddFaults adds all the faults or none, and returns those that the node then has.
func (c *Client) AddFaults(ctx context.Context, texts ...string) ([]fault.Report, error) {
	return c.faults(ctx, http.MethodPost, texts)
}

// ClearFaults removes a fault, all of a kind, or with no text all. It returns those that are left.
// If the node has no such fault, the error has the status 404.
func (c *Client) ClearFaults(ctx context.Context, text string) ([]fault.Report, error) {
	return c.faults(ctx, http.MethodDelete, []string{text})
}

func (c *Client) faults(ctx context.Context, method string, texts []string) ([]fault.Report, error) {
	return call[[]fault.Report](ctx, c, method, PathFaults+"?"+url.Values{"fault": texts}.Encode())
}

// FaultHistory returns the latest faults that have covered a subject, also those that have ended or been cleared. A nil subject stands for any.
func (c *Client) FaultHistory(ctx context.Context, who *fault.Subject) ([]fault.Episode, error) {
	subject, _ := json.Marshal(who) // it holds nothing that could fail
	return call[[]fault.Episode](ctx, c, http.MethodGet, PathFaultHistory+"?subject="+url.QueryEscape(string(subject)))
}
