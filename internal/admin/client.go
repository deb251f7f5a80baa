package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
)

// The API's routes. Filters are the query parameters "link" and "qpn".
const (
	PathStatus       = "/v1/status"
	PathLinks        = "/v1/links"
	PathQPs          = "/v1/qps"
	PathKillQP       = "/v1/qps/kill" // POST
	PathStats        = "/v1/stats"
	PathCM           = "/v1/cm"
	PathResources    = "/v1/resources"
	PathWaits        = "/v1/waits"
	PathFaultHistory = "/v1/faults/history" // the query parameter "subject" is a fault.Subject in JSON
	PathTrace        = "/v1/trace"          // POST starts one, and DELETE ends it
	PathCapture      = "/v1/capture"
	PathReload       = "/v1/reload" // POST
	PathFaults       = "/v1/faults" // GET lists, POST adds and DELETE clears those in the query parameters "fault"
	PathMetrics      = "/metrics"
	PathPprof        = "/debug/pprof/"
)

// ErrNotRunning is wrapped by the error of a request that found no daemon.
var ErrNotRunning = errors.New("roced is not running")

var errNoAnswer = errors.New("no answer in time")

// Client talks to one node. It is safe for concurrent use, and holds no
// connection between requests.
type Client struct {
	// Host names the node, for a caller that talks to several.
	Host string
	// Timeout, if set, bounds each request that is not a stream. The socket of a stopped daemon still accepts.
	Timeout time.Duration

	socket string
	http   http.Client
}

// NewClient returns a client of the node in runDir; "" means abi.RunDir().
func NewClient(runDir string) *Client {
	c := &Client{socket: filepath.Join(cmp.Or(runDir, abi.RunDir()), SocketName)}
	c.http.Transport = &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", c.socket)
		},
	}
	return c
}

// Status returns the daemon's version and process ID.
func (c *Client) Status(ctx context.Context) (Status, error) {
	return call[Status](ctx, c, http.MethodGet, PathStatus)
}

// Links returns every configured link. It is also how a client learns which
// links are hardware, and under what device name.
func (c *Client) Links(ctx context.Context) ([]Link, error) {
	return call[[]Link](ctx, c, http.MethodGet, PathLinks)
}

// QPs returns the queue pairs that match f, by link and number.
func (c *Client) QPs(ctx context.Context, f Filter) ([]QP, error) {
	return call[[]QP](ctx, c, http.MethodGet, PathQPs+f.query())
}

// KillQP moves QP f.QPN to the error state and returns it. f.Link is needed
// only if several links have that number.
func (c *Client) KillQP(ctx context.Context, f Filter) (QP, error) {
	return call[QP](ctx, c, http.MethodPost, PathKillQP+f.query())
}

// Stats returns the counters of each link that has a device.
func (c *Client) Stats(ctx context.Context, f Filter) ([]Stats, error) {
	return call[[]Stats](ctx, c, http.MethodGet, PathStats+f.query())
}

// CM returns the connection manager's listeners and connections.
func (c *Client) CM(ctx context.Context, f Filter) ([]CMID, error) {
	return call[[]CMID](ctx, c, http.MethodGet, PathCM+f.query())
}

// Resources returns what each process holds.
func (c *Client) Resources(ctx context.Context, f Filter) ([]Resources, error) {
	return call[[]Resources](ctx, c, http.MethodGet, PathResources+f.query())
}

// Waits returns what stands still, apart from the work requests that QPs shows.
func (c *Client) Waits(ctx context.Context) ([]cause.Wait, error) {
	return call[[]cause.Wait](ctx, c, http.MethodGet, PathWaits)
}

// Reload makes the daemon read its configuration again, and returns the links
// that result. After an error the running configuration stays.
func (c *Client) Reload(ctx context.Context) ([]Link, error) {
	return call[[]Link](ctx, c, http.MethodPost, PathReload)
}

// Get returns the body of a route that is not JSON, such as PathMetrics or
// PathPprof + "profile?seconds=5". The caller closes it.
func (c *Client) Get(ctx context.Context, path string) (io.ReadCloser, error) {
	return c.do(ctx, http.MethodGet, path)
}

func (f Filter) query() string {
	q := url.Values{}
	if f.Link != "" {
		q.Set("link", f.Link)
	}
	if f.QPN != 0 {
		q.Set("qpn", strconv.FormatUint(uint64(f.QPN), 10))
	}
	if f.Outbound {
		q.Set("outbound", "1")
	}
	if f.LaterLinks {
		q.Set("later-links", "1")
	}
	return "?" + q.Encode()
}

func call[T any](ctx context.Context, c *Client, method, path string) (reply T, err error) {
	if c.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, c.Timeout, errNoAnswer)
		defer cancel()
	}
	body, err := c.do(ctx, method, path)
	if err != nil {
		return reply, err
	}
	defer body.Close()
	if err := json.NewDecoder(body).Decode(&reply); err != nil {
		return reply, fmt.Errorf("reading the reply from %s: %w", c.socket, err)
	}
	return reply, nil
}

func (c *Client) do(ctx context.Context, method, path string) (io.ReadCloser, error) {
	req, err := http.NewRequestWithContext(ctx, method, "http://roced"+path, nil)
	if err != nil {
		return nil, err
	}
	resp, err := c.http.Do(req)
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		return nil, fmt.Errorf("%w (nothing listens on %s); start it, or set ROCED_RUN_DIR to its run directory", ErrNotRunning, c.socket)
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("%s: %w; join the group that roced's \"group\" setting names, and log in again", c.socket, fs.ErrPermission)
	case errors.Is(err, errNoAnswer):
		return nil, fmt.Errorf("roced in %s gave no answer for %v; see whether it is stopped, and read its log", filepath.Dir(c.socket), c.Timeout)
	case err != nil:
		return nil, fmt.Errorf("%s: %w", c.socket, errors.Unwrap(err))
	case resp.StatusCode == http.StatusOK:
		return resp.Body, nil
	}
	defer resp.Body.Close()
	refusal := &Error{Status: resp.StatusCode}
	if json.NewDecoder(resp.Body).Decode(refusal) != nil {
		refusal.Message = fmt.Sprintf("%s %s: %s", method, req.URL.Path, resp.Status)
	}
	return nil, refusal
}
