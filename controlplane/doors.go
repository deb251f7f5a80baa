package controlplane

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"

	"golang.org/x/net/netutil"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/admin"
)

const (
	lockName       = "roced.pid"
	maxMetricsConn = 64
)

// doors are the ways into a daemon: its run directory, the two sockets in it,
// and the metrics port.
type doors struct {
	dir        string
	lock       *os.File
	listeners  []net.Listener
	servers    []*http.Server
	adminGroup atomic.Int64 // -1: none
}

// lockRunDir makes the directory this node's, so that whatever a killed node
// left there may be replaced.
func lockRunDir(dir string) (*doors, error) {
	for {
		err := os.MkdirAll(dir, 0o755)
		var lock *os.File
		if err == nil {
			lock, err = os.OpenFile(filepath.Join(dir, lockName), os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
		}
		if err != nil {
			return nil, fmt.Errorf("%w; give --run-dir a directory that this user may write and no other roced uses", err)
		}
		if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
			defer lock.Close()
			if !errors.Is(err, unix.EWOULDBLOCK) {
				return nil, fmt.Errorf("locking %s: %w", lock.Name(), err)
			}
			pid, _ := io.ReadAll(io.LimitReader(lock, 16))
			return nil, fmt.Errorf("another roced (pid %s) uses the run directory %s; stop it, or give this one its own --run-dir", strings.TrimSpace(string(pid)), dir)
		}
		// The last holder removes the file, perhaps after we opened it.
		held, err1 := lock.Stat()
		named, err2 := os.Stat(lock.Name())
		if err1 == nil && err2 == nil && os.SameFile(held, named) {
			if err = lock.Truncate(0); err == nil {
				_, err = fmt.Fprintln(lock, os.Getpid())
			}
			return &doors{dir: dir, lock: lock}, err
		}
		_ = lock.Close()
	}
}

func (d *doors) unlock() error { return errors.Join(os.Remove(d.lock.Name()), d.lock.Close()) }

// open starts to serve. The admin socket comes last: when it answers, all is ready.
func (d *doors) open(n *Node) error {
	serve := func(server *http.Server, l net.Listener) {
		d.servers = append(d.servers, server)
		n.running.Go(func() { _ = server.Serve(l) }) // ends when shut closes it
	}
	api := newAPI(n)
	if address := n.config.MetricsListen; address != "" {
		l, err := net.Listen("tcp", address)
		if err != nil {
			return fmt.Errorf("metrics-listen: %w", err)
		}
		serve(api.publicServer(), netutil.LimitListener(l, maxMetricsConn))
	}
	verbs, err := d.listen("unixpacket", admin.VerbsSocket)
	if err != nil {
		return err
	}
	control, err := d.listen("unix", admin.SocketName)
	if err != nil {
		return err
	}
	if err := d.admit(n.config); err != nil {
		return err
	}
	n.running.Go(func() { _ = n.verbs.Serve(verbs) }) // likewise
	serve(api.adminServer(), control)
	return nil
}

// listen makes a socket that only our user can reach until admit.
func (d *doors) listen(network, name string) (*net.UnixListener, error) {
	path := filepath.Join(d.dir, name)
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	private := net.ListenConfig{Control: func(_, _ string, c syscall.RawConn) (err error) {
		return errors.Join(c.Control(func(fd uintptr) { err = unix.Fchmod(int(fd), 0o600) }), err)
	}}
	l, err := private.Listen(context.Background(), network, path)
	if err != nil {
		return nil, err
	}
	d.listeners = append(d.listeners, l)
	return l.(*net.UnixListener), nil
}

// admit sets who may connect from now on, and who has admin rights.
func (d *doors) admit(config Config) error {
	group, err := GroupID(config.Group)
	if err != nil {
		return fmt.Errorf("group: %w", err)
	}
	adminGroup, err := GroupID(config.AdminGroup)
	if err != nil {
		return fmt.Errorf("admin-group: %w", err)
	}
	mode := fs.FileMode(0o660)
	if group < 0 {
		if group = os.Getegid(); os.Geteuid() == 0 {
			mode = 0o666
		}
	}
	for _, l := range d.listeners {
		path := l.Addr().String()
		if err := os.Lchown(path, -1, group); err != nil {
			return fmt.Errorf("group %s: %w; make roced's user a member of it", config.Group, err)
		}
		if err := os.Chmod(path, mode); err != nil {
			return err
		}
	}
	d.adminGroup.Store(int64(adminGroup))
	return nil
}

// shut stops listening, removes the sockets and ends the admin API's requests.
func (d *doors) shut() {
	for _, server := range d.servers {
		_ = server.Close()
	}
	for _, l := range d.listeners {
		_ = l.Close()
	}
}
