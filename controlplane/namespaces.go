package controlplane

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/net/netutil"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/netwatch"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/settings"
)

// maxNamespaces is several times the most pods that a Kubernetes node runs.
const maxNamespaces = 1024

// Namespaces runs a node in each network namespace from which a client connects, such as a Kubernetes pod's.
//
// All clients share one directory. It has one verbs.sock, and the kernel tells the namespace of each connection, so
// no client can reach another namespace's node. It also has each node's device tree, under the inode number of the
// namespace. The nodes' own sockets are under the same number in the run directory, which clients do not see.
type Namespaces struct {
	config  settings.Node
	private *listeners
	shared  *listeners
	closed  chan struct{}
	running sync.WaitGroup

	mu    sync.Mutex // held while a node starts or stops
	nodes map[string]*Node
}

// StartNamespaces serves the clients that connect in dir. Each node has the given configuration.
func StartNamespaces(config settings.Node, dir string) (*Namespaces, error) {
	private, err := lockRunDir(config.RunDir)
	if err != nil {
		return nil, err
	}
	s := &Namespaces{config: config, private: private, shared: &listeners{dir: dir}, closed: make(chan struct{}), nodes: map[string]*Node{}}
	if err := s.start(); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (s *Namespaces) start() error {
	if s.config.Group != "" {
		return errors.New("group has no meaning with --namespaces-dir: whoever can enter that directory may use RDMA")
	}
	// A daemon that was killed has left its nodes' directories. The one above the trees stays, since it tells clients where to look.
	if err := os.MkdirAll(s.treeDir(""), 0o755); err != nil {
		return err
	}
	left, err := os.ReadDir(s.treeDir(""))
	for _, tree := range left {
		err = errors.Join(err, s.removeDirs(tree.Name()))
	}
	if err != nil {
		return err
	}
	verbs, err := s.shared.listen("unixpacket", abi.SocketName)
	if err != nil {
		return err
	}
	if err := os.Chmod(verbs.Addr().String(), 0o666); err != nil {
		return err
	}
	s.running.Go(func() { s.accept(verbs) })
	s.running.Go(s.sweep)
	if s.config.MetricsListen == "" {
		return nil
	}
	l, err := net.Listen("tcp", s.config.MetricsListen)
	if err != nil {
		return fmt.Errorf("metrics-listen: %w", err)
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", metricsHandler(s.config.Log, s))
	mux.HandleFunc("GET /healthz", func(http.ResponseWriter, *http.Request) { s.ping() })
	server := &http.Server{Handler: mux, ReadTimeout: time.Minute, WriteTimeout: time.Minute}
	s.shared.servers = append(s.shared.servers, server)
	s.running.Go(func() { _ = server.Serve(netutil.LimitListener(l, maxMetricsConn)) }) // ends when stop closes it
	return nil
}

func (s *Namespaces) treeDir(namespace string) string {
	return filepath.Join(s.shared.dir, abi.NamespacesName, namespace)
}

func (s *Namespaces) accept(l *net.UnixListener) {
	for {
		client, err := l.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err == nil {
			err = s.admit(client)
		}
		if err != nil {
			s.config.Log.Warn("cannot serve a client", "err", err)
			time.Sleep(settleTime)
		}
	}
}

// admit hands a client to the node of its namespace, or closes its connection.
func (s *Namespaces) admit(client *net.UnixConn) error {
	namespace, err := namespaceOf(client)
	if err != nil {
		return errors.Join(fmt.Errorf("finding its network namespace, which takes CAP_NET_ADMIN: %w", err), client.Close())
	}
	defer unix.Close(namespace)
	s.mu.Lock()
	defer s.mu.Unlock()
	node, err := s.nodeIn(namespace)
	if err != nil {
		return errors.Join(err, client.Close())
	}
	node.sessions.Admit(client)
	return nil
}

// namespaceOf opens a client's network namespace. The kernel makes both ends of a connection in that of the one who connects.
func namespaceOf(client *net.UnixConn) (namespace int, err error) {
	raw, err := client.SyscallConn()
	if err != nil {
		return -1, err
	}
	closed := raw.Control(func(fd uintptr) { namespace, err = unix.IoctlRetInt(int(fd), unix.SIOCGSKNS) })
	return namespace, errors.Join(closed, err)
}

// nodeIn needs mu. A node keeps its namespace alive, so no other can get the same number meanwhile.
func (s *Namespaces) nodeIn(namespace int) (node *Node, err error) {
	var stat unix.Stat_t
	if err := unix.Fstat(namespace, &stat); err != nil {
		return nil, err
	}
	name := strconv.FormatUint(stat.Ino, 10)
	if node := s.nodes[name]; node != nil {
		return node, nil
	}
	if len(s.nodes) >= maxNamespaces {
		return nil, fmt.Errorf("%d network namespaces have a node already", len(s.nodes))
	}
	config := s.config
	config.RunDir, config.TreeDir, config.MetricsListen = filepath.Join(config.RunDir, name), s.treeDir(name), ""
	config.Log = config.Log.With("netns", name)
	if report, nodes := s.config.OnThreads, len(s.nodes)+1; report != nil {
		config.OnThreads = func(threads int) { report(threads * nodes) }
	}
	err = netwatch.InNamespace(namespace, func() (err error) {
		node, err = Start(config)
		return err
	})
	if err == nil {
		err = os.WriteFile(filepath.Join(config.TreeDir, abi.ReadyName), nil, 0o644)
		if err != nil {
			err = errors.Join(err, node.Close())
		}
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("namespace %s: %w", name, err), s.removeDirs(name))
	}
	s.nodes[name] = node
	config.Log.Info("serving", "address", addressOf(node), "run_dir", config.RunDir)
	return node, nil
}

// sweep stops the nodes that have no interface to serve, as when their pod is gone. That frees the namespace.
func (s *Namespaces) sweep() {
	for {
		select {
		case <-s.closed:
			return
		case <-time.After(pollInterval):
			s.stopNodes(func(n *Node) bool {
				return !slices.ContainsFunc(n.Links(), func(l admin.Link) bool { return l.Backend != admin.BackendNone })
			})
		}
	}
}

func (s *Namespaces) stopNodes(chosen func(*Node) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var stopping sync.WaitGroup
	for name, node := range s.nodes {
		if !chosen(node) {
			continue
		}
		delete(s.nodes, name)
		stopping.Go(func() {
			if err := errors.Join(os.Remove(filepath.Join(s.treeDir(name), abi.ReadyName)), node.Close(), s.removeDirs(name)); err != nil {
				node.log.Warn("cannot stop cleanly", "err", err)
			}
			node.log.Info("stopped")
		})
	}
	stopping.Wait()
}

func (s *Namespaces) removeDirs(namespace string) error {
	return errors.Join(os.RemoveAll(s.treeDir(namespace)), os.RemoveAll(filepath.Join(s.config.RunDir, namespace)))
}

func (s *Namespaces) current() map[string]*Node {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.nodes)
}

// Describe sends nothing, because nodes come and go.
func (*Namespaces) Describe(chan<- *prometheus.Desc) {}

// Collect gives the metrics of every node, with its namespace and its address as labels.
func (s *Namespaces) Collect(out chan<- prometheus.Metric) {
	for name, node := range s.current() {
		prometheus.WrapCollectorWith(prometheus.Labels{"netns": name, "address": addressOf(node)}, collector{node}).Collect(out)
	}
}

// ping hangs if any node does.
func (s *Namespaces) ping() {
	for _, node := range s.current() {
		node.Ping()
	}
}

// addressOf returns the address by which an operator knows a node's pod, or "".
func addressOf(n *Node) string {
	for _, link := range n.Links() {
		for _, gid := range link.GIDs {
			if gid.Addr.IsGlobalUnicast() {
				return gid.Addr.String()
			}
		}
	}
	return ""
}

// Close stops every node.
func (s *Namespaces) Close() error {
	close(s.closed)
	s.shared.stop()
	s.running.Wait()
	s.stopNodes(func(*Node) bool { return true })
	return s.private.unlock()
}
