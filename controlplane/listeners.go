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
	"syscall"

	"golang.org/x/net/netutil"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/adminapi"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/settings"
)

const (
	lockName       = "roced.pid"
	maxMetricsConn = 64
)

// listeners are a daemon's run directory, the two sockets in it, and the metrics port.
type listeners struct {
	dir     string
	lock    *os.File
	sockets []net.Listener
	servers []*http.Server
	api     *adminapi.API
}

// lockRunDir makes the directory this node's, so that whatever a killed node
// left there may be replaced.
func lockRunDir(dir string) (*listeners, error) {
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
			err = lock.Truncate(0)
			if err == nil {
				_, err = fmt.Fprintln(lock, os.Getpid())
			}
			return &listeners{dir: dir, lock: lock}, err
		}
		_ = lock.Close()
	}
}

func (ls *listeners) unlock() error { return errors.Join(os.Remove(ls.lock.Name()), ls.lock.Close()) }

// open starts to serve. The admin socket comes last: when it answers, all is ready.
func (ls *listeners) open(n *Node) error {
	serve := func(server *http.Server, l net.Listener) {
		ls.servers = append(ls.servers, server)
		n.running.Go(func() { _ = server.Serve(l) }) // ends when stop closes it
	}
	ls.api = n.newAPI()
	if address := n.config.MetricsListen; address != "" {
		l, err := net.Listen("tcp", address)
		if err != nil {
			return fmt.Errorf("metrics-listen: %w", err)
		}
		serve(ls.api.PublicServer(), netutil.LimitListener(l, maxMetricsConn))
	}
	verbs, err := ls.listen("unixpacket", abi.SocketName)
	if err != nil {
		return err
	}
	control, err := ls.listen("unix", admin.SocketName)
	if err != nil {
		return err
	}
	if err := ls.setAccess(n.config); err != nil {
		return err
	}
	n.running.Go(func() { n.sessions.Serve(verbs) }) // likewise
	serve(ls.api.AdminServer(), control)
	return nil
}

// listen makes a socket that only our user can reach until setAccess.
func (ls *listeners) listen(network, name string) (*net.UnixListener, error) {
	path := filepath.Join(ls.dir, name)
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
	ls.sockets = append(ls.sockets, l)
	return l.(*net.UnixListener), nil
}

// setAccess sets who may connect from now on, and who has admin rights.
func (ls *listeners) setAccess(config settings.Node) error {
	group, err := settings.GroupID(config.Group)
	if err != nil {
		return fmt.Errorf("group: %w", err)
	}
	adminGroup, err := settings.GroupID(config.AdminGroup)
	if err != nil {
		return fmt.Errorf("admin-group: %w", err)
	}
	mode := fs.FileMode(0o660)
	if group < 0 {
		group = os.Getegid()
		if os.Geteuid() == 0 {
			mode = 0o666
		}
	}
	for _, l := range ls.sockets {
		path := l.Addr().String()
		if err := os.Lchown(path, -1, group); err != nil {
			return fmt.Errorf("group %s: %w; make roced's user a member of it", config.Group, err)
		}
		if err := os.Chmod(path, mode); err != nil {
			return err
		}
	}
	ls.api.SetAdminGroup(adminGroup)
	return nil
}

// stop stops listening, removes the sockets and ends the admin API's requests.
func (ls *listeners) stop() {
	for _, server := range ls.servers {
		_ = server.Close()
	}
	for _, l := range ls.sockets {
		_ = l.Close()
	}
}
