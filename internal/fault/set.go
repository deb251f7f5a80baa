package fault

import (
	"cmp"
	"errors"
	"fmt"
	"hash/fnv"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/roced/roced/internal/rdma"
)

// Config describes a node.
type Config struct {
	Host string
	// Hosts has the addresses of each host of a lab, by which faults can name them. Outside a lab it is nil.
	Hosts map[string][]netip.Addr
	Seed  uint64
	// Settle carries out the faults that reach beyond RoCE, which are refused without it. It follows each change, with the set unlocked.
	Settle func()
	// Remedy goes with that refusal.
	Remedy string
}

// maxFaults bounds the work for each packet.
const maxFaults = 64

// maxCleared bounds the faults that are remembered after they have gone. The latest stay.
const maxCleared = 4096

// Set is the faults of one node. Its methods are safe from any goroutine. A nil Set answers every question with no fault.
type Set struct {
	cfg    Config
	active atomic.Pointer[Active]
	qps    [256]atomic.Uint64 // how many QPs were made, by a hash of their program's name

	mu       sync.Mutex
	links    map[string]string
	standIns map[string]int64
	cleared  []*fault
	faults   []*fault
	watchers map[*Watcher]struct{}
}

// fault is a spec on one node.
type fault struct {
	spec
	key             uint64 // the seed of its decisions
	occasions, hits atomic.Uint64
	queue           bottleneck // of a Rate

	// These are guarded by Set.mu.
	state        State
	began, ended time.Time
	timer        *time.Timer
}

// State says where a fault is in its time.
type State string

// The states.
const (
	Waiting State = "waiting"
	InForce State = "active"
	Ended   State = "ended"
)

// NewSet makes a set that has no faults.
func NewSet(cfg Config) *Set {
	cfg.Host = strings.ToLower(cfg.Host)
	if cfg.Hosts == nil {
		cfg.Hosts = hostTable{cfg.Host: nil}
	}
	return &Set{cfg: cfg, watchers: map[*Watcher]struct{}{}, standIns: map[string]int64{}}
}

// SetLinks gives the interface for each name by which a fault can call a link. Until then, any name is taken for an interface's.
func (s *Set) SetLinks(links map[string]string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.links = links
}

// findLink turns the name of a device into that of its interface.
func (s *Set) findLink(sp *spec) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if sp.link != "" && s.links != nil && s.links[sp.link] == "" {
		return fmt.Errorf("fault %q: link needs one of %s", sp.text, list(s.links))
	}
	sp.link = cmp.Or(s.links[sp.link], sp.link)
	return nil
}

// Check says what is wrong with a fault that is given before any program runs.
func (s *Set) Check(text string) error {
	specs, err := parse(text, s.cfg.Hosts)
	if slices.ContainsFunc(specs, func(sp spec) bool { return sp.kind == Event && sp.verb == "" && sp.after == 0 }) {
		return fmt.Errorf("fault %q: no program runs yet, so the event needs verb= or after=; a right one is %s", text, rules[Event].example)
	}
	for _, sp := range specs {
		err = cmp.Or(err, s.findLink(&sp))
	}
	return err
}

// Add adds the faults in the texts, or none. It passes over those for other hosts. One that the set has already starts anew.
func (s *Set) Add(texts ...string) error {
	added := map[string]spec{}
	var order []string
	for _, text := range texts {
		specs, err := parse(text, s.cfg.Hosts)
		if err != nil {
			return err
		}
		for _, sp := range specs {
			if sp.beyondRoCE() && s.cfg.Settle == nil {
				return fmt.Errorf("fault %q: only a lab with namespaces can strike a whole host, or traffic other than RoCE%s", sp.text, s.cfg.Remedy)
			}
			if _, again := added[sp.text]; !again && (sp.hosts == nil || slices.Contains(sp.hosts, s.cfg.Host)) {
				if err := s.findLink(&sp); err != nil {
					return err
				}
				added[sp.text], order = sp, append(order, sp.text)
			}
		}
	}
	s.mu.Lock()
	defer s.unlockAndSettle()
	replaced := func(f *fault) bool { return added[f.text].text != "" }
	if len(slices.DeleteFunc(slices.Clone(s.faults), replaced))+len(added) > maxFaults {
		return fmt.Errorf("a node has at most %d faults; clear some", maxFaults)
	}
	s.remove(replaced)
	for _, text := range order {
		f := &fault{spec: added[text], state: Waiting}
		f.seed, f.standIn = cmp.Or(f.seed, s.cfg.Seed), new(atomic.Int64)
		f.standIn.Store(s.standIns[f.process])
		f.key = mix(f.seed, hashText(s.cfg.Host+" "+string(f.kind)), uint64(f.chance*(1<<53)))
		s.faults = append(s.faults, f)
		s.moveOn(f, f.after)
	}
	s.publish()
	return nil
}

func (s *Set) unlockAndSettle() {
	s.mu.Unlock()
	if s.cfg.Settle != nil {
		s.cfg.Settle()
	}
}

// StandIn makes the faults that name one process strike another too. Those that are added after end has been called do not.
func (s *Set) StandIn(named, struck int) (end func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	name := strconv.Itoa(named)
	s.standIns[name] = int64(struck)
	for _, f := range s.faults {
		if f.process == name {
			f.standIn.Store(int64(struck))
		}
	}
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.standIns, name)
	}
}

// moveOn takes a fault to its next state, now or after a time. It is called with mu held.
func (s *Set) moveOn(f *fault, after time.Duration) {
	switch {
	case after > 0:
		f.timer = time.AfterFunc(after, func() {
			s.mu.Lock()
			defer s.unlockAndSettle()
			if slices.Contains(s.faults, f) {
				s.moveOn(f, 0)
				s.publish()
			}
		})
	case f.state == InForce:
		f.state, f.ended = Ended, time.Now()
	case f.kind == Event && f.verb == "":
		f.state, f.began, f.ended = Ended, time.Now(), time.Now()
		s.raise(f)
	default:
		f.state, f.began = InForce, time.Now()
		if f.kind == PortDown || f.beyondRoCE() {
			f.hits.Add(1)
		}
		if f.lasts > 0 {
			s.moveOn(f, f.lasts)
		}
	}
}

// ErrNoSuchFault is the error of Clear that finds nothing.
var ErrNoSuchFault = errors.New("no such fault is set")

// Clear removes the faults in the text. A kind alone stands for all of that kind, and no text for all.
func (s *Set) Clear(text string) error {
	terms := split(text)
	chosen := func(f *fault) bool { return len(terms) == 0 || terms[0].name == string(f.kind) }
	if len(terms) > 1 || len(terms) == 1 && (terms[0].value != "" || rules[Kind(terms[0].name)].example == "") {
		specs, err := parse(text, s.cfg.Hosts)
		if err != nil {
			return err
		}
		chosen = func(f *fault) bool {
			return slices.ContainsFunc(specs, func(sp spec) bool { return sp.text == f.text })
		}
	}
	s.mu.Lock()
	defer s.unlockAndSettle()
	if len(terms) > 0 && !slices.ContainsFunc(s.faults, chosen) {
		return fmt.Errorf("fault %q: %w", text, ErrNoSuchFault)
	}
	s.remove(chosen)
	s.publish()
	return nil
}

func (s *Set) remove(chosen func(*fault) bool) {
	for _, f := range s.faults {
		if chosen(f) {
			if f.timer != nil {
				f.timer.Stop()
			}
			f.ended, s.cleared = cmp.Or(f.ended, time.Now()), append(s.cleared, f)
		}
	}
	s.faults, s.cleared = slices.DeleteFunc(s.faults, chosen), s.cleared[max(len(s.cleared)-maxCleared, 0):]
}

// Report describes a fault of a node.
type Report struct {
	Fault string `json:"fault"`
	Host  string `json:"host"`
	State State  `json:"state"`
	Hits  uint64 `json:"hits"`
	Seed  uint64 `json:"seed,omitempty,string"` // 0 if nothing is left to chance
}

// List returns the faults, in the order in which they were added.
func (s *Set) List() []Report {
	if s == nil {
		return []Report{}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.report(s.faults)
}

// ListAll is List, after the faults that were cleared or replaced.
func (s *Set) ListAll() []Report {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.report(slices.Concat(s.cleared, s.faults))
}

func (s *Set) report(faults []*fault) []Report {
	reports := make([]Report, len(faults))
	for i, f := range faults {
		reports[i] = Report{Fault: f.text, Host: s.cfg.Host, State: f.state, Hits: f.hits.Load()}
		if f.chance < 1 || f.kind == Jitter || f.kind == Corrupt {
			reports[i].Seed = f.seed
		}
	}
	return reports
}

// Watcher is a part of a node that acts when faults begin and end. Either function may be nil.
// They run with the set locked: they may ask what is in force, but not list, add, clear or watch.
type Watcher struct {
	// Changed follows each change of the faults that are in force.
	Changed func()
	// Event is to raise an event on each object of its kind for which chosen holds.
	Event func(event rdma.EventType, chosen func(Subject) bool)
}

// Watch adds a watcher, until stop is called.
func (s *Set) Watch(w Watcher) (stop func()) {
	if s == nil {
		return func() {}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.watchers[&w] = struct{}{}
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.watchers, &w)
	}
}

func (s *Set) raise(f *fault) {
	for w := range s.watchers {
		if w.Event != nil {
			w.Event(rdma.EventType(f.code), func(who Subject) bool { return f.covers(&who) && f.strikes(0) })
		}
	}
}

func (s *Set) publish() {
	var active *Active
	for _, f := range s.faults {
		if f.state == InForce {
			active = cmp.Or(active, new(Active))
			active.faults, active.frozen = append(active.faults, f), active.frozen || f.kind == Freeze
		}
	}
	s.active.Store(active)
	for w := range s.watchers {
		if w.Changed != nil {
			w.Changed()
		}
	}
}

func hashText(text string) uint64 {
	h := fnv.New64a()
	_, _ = h.Write([]byte(text)) // cannot fail
	return h.Sum64()
}
