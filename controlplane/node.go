// Package controlplane is a roced node: its links, the services that clients
// reach, and the admin API. It is not part of roced's Go API; programs use the
// packages verbs and embedded.
package controlplane

import (
	"errors"
	"net"

	"github.com/roced/roced/internal/admin"
)

var errNoEngine = errors.New("this build has no engine")

// Node is a running node. Its methods are safe from any goroutine.
type Node struct{}

// Engine runs an embedded link's workers on the caller's goroutine.
type Engine interface {
	// Drive does one step, unless another goroutine is doing one.
	Drive()
	// Release says that the caller is about to block.
	Release()
}

// Start opens the links and begins to serve.
func Start(Config) (*Node, error) { return nil, errNoEngine }

// Close ends every client and frees the links.
func (*Node) Close() error { return nil }

// Connect returns an in-process connection that is served as one to verbs.sock
// is. Its contexts use this process's addresses directly.
func (*Node) Connect() (*net.UnixConn, error) { return nil, errNoEngine }

// Engine returns the engine of the verbs device of that name, or nil.
func (*Node) Engine(string) Engine { return nil }

// Links describes every configured link.
func (*Node) Links() []admin.Link { return nil }

// Stats returns the counters of the links that match f.
func (*Node) Stats(admin.Filter) ([]admin.Stats, error) { return nil, errNoEngine }

// Reconfigure applies a new configuration.
func (*Node) Reconfigure(Config) error { return errNoEngine }

// Ping returns once the node's engines have answered.
func (*Node) Ping() {}
