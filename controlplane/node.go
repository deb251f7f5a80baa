// Package controlplane is a roced node: its links, the services that clients
// reach, and the admin API. It is not part of roced's Go API; programs use the
// packages verbs and embedded.
//
// One goroutine at a time changes links, holding Node.changing: Start, Close,
// Reconfigure, or follow when the host has changed. Each of them describes what
// is wanted and calls reconcile, which is the only code that opens a back end.
package controlplane

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/roced/roced/controlplane/internal/netwatch"
	"github.com/roced/roced/controlplane/internal/offload"
	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/controlplane/internal/session"
	"github.com/roced/roced/controlplane/internal/sysfs"
	"github.com/roced/roced/controlplane/internal/ucm"
	"github.com/roced/roced/controlplane/internal/uverbs"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/settings"
	"github.com/roced/roced/internal/trace"
)

const (
	// pollInterval is how often the kernel's RDMA devices are listed. Most
	// kernels announce neither their coming and going nor their ports' state.
	pollInterval = 2 * time.Second
	// settleTime is the least pause after a change, so that a burst is taken as one.
	settleTime = 10 * time.Millisecond
)

// roomTaken is what the clients of all the nodes in this process take of the system's limits on it.
var roomTaken quota.Taken

// Node is a running node. Its methods are safe from any goroutine.
type Node struct {
	log       *slog.Logger
	embedded  bool
	virtual   *Virtual // nil if the interfaces are the kernel's
	fabric    *Switch  // nil if the packets take the interfaces
	host      *netwatch.Host
	kernel    offload.Kernel
	tree      *sysfs.Tree // nil if embedded
	ledger    *quota.Ledger
	faults    *fault.Set
	traces    trace.Set
	sessions  *session.Server
	verbs     *uverbs.Server
	cm        *ucm.Service
	listeners *listeners    // nil if embedded
	news      chan struct{} // has a value when a link has changed by itself
	edits     chan func()   // of the links, for follow to make
	closed    chan struct{}
	running   sync.WaitGroup
	close     func() error

	changing sync.Mutex
	ports    []offload.Port
	scanErr  string // the last one logged

	// mu guards what readers see, and is written with changing held too. A back
	// end is taken off its link before it is closed, so a reader may use it.
	mu       sync.RWMutex
	config   settings.Node
	links    []*link
	onOpened map[*func(*link)]bool // told of each new software back end, with mu held
}

// Engine runs an embedded link's workers on the caller's goroutine.
type Engine = interface {
	// Drive does one step, unless another goroutine is doing one.
	Drive()
	// Release says that the caller is about to block.
	Release()
}

// Start opens the links and begins to serve. It fails if an interface exists
// and cannot be served. A daemon waits for one that does not exist yet.
func Start(config settings.Node) (*Node, error) { return start(config, nil, nil) }

func start(config settings.Node, fabric *Switch, virtual *Virtual) (*Node, error) {
	n := &Node{
		log: config.Log, embedded: config.Embedded, config: config, faults: config.Faults, kernel: offload.System(),
		virtual: virtual, fabric: fabric, news: make(chan struct{}, 1), edits: make(chan func()), onOpened: map[*func(*link)]bool{},
		closed: make(chan struct{}),
	}
	if n.faults == nil {
		host, _ := os.Hostname() // without one, no fault can name this host
		n.faults = fault.NewSet(fault.Config{Host: host, Seed: rand.Uint64()})
	}
	if n.log == nil {
		n.log = slog.New(slog.DiscardHandler)
	}
	n.close = sync.OnceValue(n.stop)
	if err := n.start(); err != nil {
		return nil, errors.Join(err, n.Close())
	}
	n.running.Go(n.follow)
	return n, nil
}

func (n *Node) start() (err error) {
	treeDir := ""
	if !n.embedded {
		treeDir = cmp.Or(n.config.TreeDir, n.config.RunDir)
		n.listeners, err = lockRunDir(n.config.RunDir)
		if err != nil {
			return err
		}
	}
	n.host, err = n.openHost()
	if err != nil {
		return err
	}
	n.tree, err = sysfs.New(treeDir)
	if err != nil {
		return err
	}
	n.ledger = quota.NewLedger(n.config.Limits, quota.SystemRoom())
	n.ledger.OnShrink(n.config.OnShrink)
	n.ledger.ShareRoom(&roomTaken)
	n.cm = n.newCM()
	n.verbs = uverbs.New(uverbs.Config{
		Ledger: n.ledger, Tree: n.tree, TreeMounted: n.config.TreeMounted, Faults: n.faults, Traces: &n.traces, Log: n.log,
		CMIDs: n.netlinkCMIDs, AddLink: n.addLink, DeleteLink: n.deleteLink,
	})
	n.sessions = session.New(session.Config{Ledger: n.ledger, Log: n.log, Openers: map[abi.FileKind]session.Opener{
		abi.FileVerbs: n.verbs.OpenContext, abi.FileList: n.verbs.OpenListing, abi.FileCM: n.openCM,
	}})
	if err := n.setLinks(n.config.Links); err != nil || n.embedded {
		return err
	}
	return n.listeners.open(n)
}

// Close ends every client and frees the links.
func (n *Node) Close() error { return n.close() }

func (n *Node) stop() error {
	close(n.closed)
	if n.listeners != nil {
		n.listeners.stop()
	}
	n.running.Wait()
	n.changing.Lock()
	defer n.changing.Unlock()
	for _, l := range n.links {
		n.releaseLink(l, "roced is stopping")
	}
	if n.sessions != nil {
		n.verbs.Close()
		n.sessions.Close()
	}
	if err := n.tree.Remove(); err != nil {
		n.log.Warn("cannot remove the device tree", "err", err)
	}
	if n.host != nil {
		n.host.Close()
	}
	if n.listeners != nil {
		return n.listeners.unlock()
	}
	return nil
}

// Connect returns an in-process connection that is served as one to verbs.sock
// is. Its contexts use this process's addresses directly.
func (n *Node) Connect() (*net.UnixConn, error) { return n.sessions.ConnectLocal() }

// Faults lists the faults that the node injects.
func (n *Node) Faults() []fault.Report { return n.faults.List() }

// AddFaults is fault.Set.Add. When it returns, the faults that are due are in force.
func (n *Node) AddFaults(texts ...string) error {
	defer n.followFaults()
	return n.faults.Add(texts...)
}

// ClearFaults is fault.Set.Clear. When it returns, those faults act no more.
func (n *Node) ClearFaults(text string) error {
	defer n.followFaults()
	return n.faults.Clear(text)
}

// followFaults takes the ports down or up now, which follow would do only a little later.
func (n *Node) followFaults() {
	n.changing.Lock()
	defer n.changing.Unlock()
	if !isClosed(n.closed) {
		n.reconcileAll()
	}
}

// Refresh has the links follow their interfaces now, and the engines go on if a fault has held them.
func (n *Node) Refresh() {
	n.changing.Lock()
	defer n.changing.Unlock()
	if !isClosed(n.closed) {
		n.scan(true)
		n.reconcileAll()
		n.eachSoftware(func(s *software) { s.device.Ping() })
	}
}

// Forget ends every QP and connection, and keeps nothing that would tell a peer of that later.
func (n *Node) Forget() {
	for _, qp := range n.verbs.QPs() {
		_ = n.verbs.KillQP(qp.Link, qp.Number, "the host lost its power") // it may have gone meanwhile
	}
	n.eachSoftware(func(s *software) { s.cm.Forget() })
}

// Engine returns the engine of the verbs device of that name, or nil.
func (n *Node) Engine(device string) (engine Engine) {
	n.eachSoftware(func(s *software) {
		if s.name == device {
			engine = s.device
		}
	})
	return engine
}

// Ping returns once every worker has finished a batch. It is what a watchdog
// watches: it hangs if a worker or a change of links does.
func (n *Node) Ping() {
	n.changing.Lock()
	defer n.changing.Unlock()
	n.eachSoftware(func(s *software) { s.device.Ping() })
}

func (n *Node) eachSoftware(f func(*software)) {
	n.mu.RLock()
	defer n.mu.RUnlock()
	for _, l := range n.links {
		if l.software != nil {
			f(l.software)
		}
	}
}

// publish makes a change that readers can see.
func (n *Node) publish(change func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	change()
}

func (n *Node) currentConfig() settings.Node {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return n.config
}

// Reconfigure applies a new configuration. Links whose settings are the same
// are not disturbed. After an error the old configuration is in force.
func (n *Node) Reconfigure(config settings.Node) error {
	n.changing.Lock()
	defer n.changing.Unlock()
	old := n.config
	switch {
	case isClosed(n.closed) || n.embedded:
		return errors.New("the node is stopping, or embedded")
	case config.RunDir != old.RunDir:
		return errors.New("run-dir cannot change in a reload; restart roced")
	case config.MetricsListen != old.MetricsListen:
		return errors.New("metrics-listen cannot change in a reload; restart roced")
	}
	err := n.listeners.setAccess(config)
	if err == nil {
		err = n.setLinks(n.withAddedLinks(config.Links))
	}
	if err != nil {
		return errors.Join(err, n.listeners.setAccess(old))
	}
	n.ledger.SetLimits(config.Limits)
	n.cm.SetLimits(config.Limits)
	config.Reload, config.Profiles, config.OnThreads, config.OnShrink = old.Reload, old.Profiles, old.OnThreads, old.OnShrink
	n.publish(func() { n.config = config })
	return nil
}

// setLinks makes the links those of configs, or leaves them as they were. New
// links are tried first and old ones removed last, so that a failure costs no
// connection but those on a link that had to be reopened.
func (n *Node) setLinks(configs []settings.Link) (err error) {
	n.scan(true)
	before := n.links
	var after, added []*link
	changes := map[*link]settings.Link{}
	for _, config := range configs {
		i := slices.IndexFunc(before, func(l *link) bool { return l.config.Interface == config.Interface })
		if i >= 0 {
			after = append(after, before[i])
			changes[before[i]] = config
			continue
		}
		l := &link{config: config, defaultName: freeName(slices.Concat(before, added), configs)}
		after, added = append(after, l), append(added, l)
	}

	final, undo := after, map[*link]settings.Link{}
	defer func() {
		if err != nil {
			final = before
		}
		for _, l := range n.links {
			if !slices.Contains(final, l) {
				n.releaseLink(l, "the link is no longer configured")
			}
		}
		n.publish(func() {
			n.links = final
			for l, config := range undo {
				l.config = config
			}
		})
		n.reconcileAll() // a VLAN may have become, or ceased to be, a link of its own
		n.faults.SetLinks(n.interfacesByName())
	}()

	n.publish(func() { n.links = slices.Concat(before, added) })
	for _, l := range added {
		if err := n.reconcile(l); err != nil && (n.embedded || !errors.Is(err, errAbsent)) {
			return l.named(err)
		}
	}
	for l, config := range changes {
		undo[l] = l.config
		n.publish(func() { l.config = config })
		// A link that had failed already does not hold up the rest.
		served := l.software != nil || l.hardware != nil
		l.retryAt = time.Time{}
		if err := n.reconcile(l); err != nil && served && !errors.Is(err, errAbsent) {
			l.retryAt = time.Time{}
			return l.named(err)
		}
	}
	clear(undo)
	return nil
}

// interfacesByName has the interface of each link, under its own name and its device's.
func (n *Node) interfacesByName() map[string]string {
	names := map[string]string{}
	for _, l := range n.links {
		netdev := l.config.Interface
		if l.iface != nil {
			netdev = l.iface.Name
		}
		names[l.name], names[l.config.Interface], names[netdev] = netdev, netdev, netdev
	}
	return names
}

// freeName returns a device name that no link has or is to get.
func freeName(links []*link, configs []settings.Link) string {
	for i := 0; ; i++ {
		name := fmt.Sprint(settings.DevicePrefix, i)
		if !slices.ContainsFunc(links, func(l *link) bool { return l.name == name || l.defaultName == name }) &&
			!slices.ContainsFunc(configs, func(c settings.Link) bool { return c.Name == name }) {
			return name
		}
	}
}

// follow keeps the links in step with the host.
func (n *Node) follow() {
	poll := time.NewTicker(pollInterval)
	defer poll.Stop()
	defer n.faults.Watch(fault.Watcher{Changed: n.nudge})()
	n.nudge() // for the faults that came before the watcher
	for {
		interfaces, edit := false, func() {}
		select {
		case <-n.closed:
			return
		case <-poll.C:
		case <-n.news:
		case edit = <-n.edits:
		case <-n.host.Changed():
			interfaces = true
		}
		n.changing.Lock()
		edit()
		n.scan(interfaces)
		n.reconcileAll()
		n.changing.Unlock()
		time.Sleep(settleTime)
	}
}

// nudge has follow look at the links soon. It never blocks.
func (n *Node) nudge() {
	select {
	case n.news <- struct{}{}:
	default:
	}
}

// scan reads the kernel's RDMA devices, and the interfaces if asked. After a
// failure the last good reading stands, and the next scan reads both.
func (n *Node) scan(interfaces bool) {
	if n.virtual != nil {
		return
	}
	var err error
	if interfaces || n.scanErr != "" {
		_, err = n.host.Scan()
	}
	if n.fabric == nil { // no hardware can take the packets of a Switch
		err = errors.Join(err, n.host.Do(n.scanKernel))
	}
	if err == nil {
		n.scanErr = ""
	} else if n.scanErr != err.Error() {
		n.scanErr = err.Error()
		n.log.Warn("cannot read the host's devices", "err", err)
	}
}

func (n *Node) scanKernel() error {
	ports, err := n.kernel.Ports()
	if err == nil {
		n.ports = ports
	}
	return err
}

func (n *Node) reconcileAll() {
	for _, l := range n.links {
		err := n.reconcile(l)
		if err != nil && l.logged != l.reason {
			n.log.Warn("link not served", "netdev", l.config.Interface, "err", err)
			l.logged = l.reason
		}
	}
}

// reportThreads tells the daemon how many goroutines may now keep a P for long: the workers, and busy sessions.
func (n *Node) reportThreads() {
	threads := session.MaxBlocking
	if n.fabric != nil {
		threads += n.fabric.MaxThreads()
	} else {
		n.eachSoftware(func(s *software) { threads += s.device.Info().Workers })
	}
	if report := n.config.OnThreads; report != nil {
		report(threads)
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
