package uverbs

import (
	"bufio"
	"encoding/json"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
)

const (
	maxIncidents = 4096 // distinct ones that wait to be read; later ones are dropped
	maxLost      = 4096
	maxRequest   = 1024 // bytes
	// reportPause lets a flood of one incident add up to a count.
	reportPause = 10 * time.Millisecond
)

// watch tells the checker of a client what goes wrong on that client's QPs.
type watch struct {
	ours, theirs *os.File
	noted        chan struct{}
	anyLost      atomic.Bool

	mu      sync.Mutex
	waiting []cause.Incident
	counts  map[cause.Incident]int
	lost    map[uint32]cause.Range
}

// openWatch covers the QPs that the client makes from now on.
func (c *context) openWatch(struct{}) error {
	if c.watch != nil {
		return abi.Errorf(unix.EEXIST, "the context already has a watch")
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return err
	}
	w := &watch{
		ours: os.NewFile(uintptr(pair[0]), "watch"), theirs: os.NewFile(uintptr(pair[1]), "watch"),
		noted: make(chan struct{}, 1), counts: map[cause.Incident]int{}, lost: map[uint32]cause.Range{},
	}
	if err := c.Account.Charge(quota.Usage{quota.Descriptors: 2}); err != nil {
		_, _ = w.ours.Close(), w.theirs.Close()
		return err
	}
	c.watch, c.call.Sending = w, []int{pair[1]}
	asked := make(chan struct{})
	go w.readRequests(asked)
	go w.writeReports(asked)
	return nil
}

// watcher is nil for a client that is not being checked.
func (c *context) watcher() cause.Watcher {
	if c.watch == nil {
		return nil
	}
	return c.watch
}

// closeWatch leaves a moment for the last incidents to be written.
func (c *context) closeWatch() {
	if w := c.watch; w != nil {
		_ = w.theirs.Close()
		_ = w.ours.SetReadDeadline(time.Now())
		_ = w.ours.SetWriteDeadline(time.Now().Add(time.Second))
	}
}

func (w *watch) Note(incident cause.Incident) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.counts[incident] == 0 {
		if len(w.waiting) == maxIncidents {
			return
		}
		w.waiting = append(w.waiting, incident)
	}
	w.counts[incident]++
	select {
	case w.noted <- struct{}{}:
	default:
	}
}

func (w *watch) Lost(key uint32, addresses cause.Range) bool {
	if !w.anyLost.Load() {
		return false
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.lost[key].Overlaps(addresses)
}

// readRequests ends at the first line that is not a request.
func (w *watch) readRequests(asked chan<- struct{}) {
	defer close(asked)
	lines := bufio.NewScanner(w.ours)
	lines.Buffer(nil, maxRequest)
	for lines.Scan() {
		var request cause.Request
		if json.Unmarshal(lines.Bytes(), &request) != nil {
			return
		}
		w.mu.Lock()
		delete(w.lost, request.Key)
		if request.Lost.Length > 0 && len(w.lost) < maxLost {
			w.lost[request.Key] = request.Lost
		}
		w.anyLost.Store(len(w.lost) > 0)
		w.mu.Unlock()
		asked <- struct{}{}
	}
}

// writeReports passes over failures to write: they mean that the checker has gone, which ends the requests too.
func (w *watch) writeReports(asked <-chan struct{}) {
	defer w.ours.Close()
	noted, paused := w.noted, (<-chan time.Time)(nil)
	for {
		select {
		case <-noted:
			w.writeIncidents()
			noted, paused = nil, time.After(reportPause)
		case <-paused:
			noted, paused = w.noted, nil
		case _, open := <-asked:
			w.writeIncidents()
			if !open {
				return
			}
			_ = json.NewEncoder(w.ours).Encode(cause.Report{})
		}
	}
}

func (w *watch) writeIncidents() {
	w.mu.Lock()
	waiting, counts := w.waiting, w.counts
	w.waiting, w.counts = nil, map[cause.Incident]int{}
	w.mu.Unlock()
	for _, incident := range waiting {
		_ = json.NewEncoder(w.ours).Encode(cause.Report{Incident: &incident, Count: counts[incident]})
	}
}
