// Package uverbs plays the kernel's part for verbs programs. It owns each client's
// objects, charges for them, and frees them when the client's connection ends.
//
// Only the command in progress changes a context's objects. What others may
// look at (links, contexts, the indexes of QPs) is under Server.mu, which is never
// held across a call into the dataplane or the CM. Workers reach this package only through
// eventQueue.post.
package uverbs

import (
	"log/slog"
	"sync"
	"syscall"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/controlplane/internal/session"
	"github.com/roced/roced/controlplane/internal/sysfs"
	"github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/trace"
)

// Config is what a Server needs from its node.
type Config struct {
	Ledger *quota.Ledger
	Tree   *sysfs.Tree // may be nil
	// TreeMounted says that programs may read the tree without the preload library.
	TreeMounted bool
	Faults      *fault.Set // may be nil
	// These serve the rdma tool. The connection is that of the client who asks.
	CMIDs      func() []CMID
	AddLink    func(by syscall.Conn, name, netdev string) error
	DeleteLink func(by syscall.Conn, name string) error

	Traces *trace.Set // may be nil
	Log    *slog.Logger
}

// Server holds the verbs devices of one node. Its methods are safe from any goroutine.
type Server struct {
	config       Config
	stopWatching func()

	mu        sync.Mutex
	lastIndex int64
	opened    uint64 // contexts so far
	links     map[string]*Link

	unacknowledged map[session.Process]unacknowledged
}

// New returns a Server with no links.
func New(config Config) *Server {
	s := &Server{config: config, links: map[string]*Link{}, unacknowledged: map[session.Process]unacknowledged{}}
	s.stopWatching = config.Faults.Watch(fault.Watcher{Changed: s.announceFaults, Event: s.raiseEverywhere})
	return s
}

// OpenListing is the session.Opener for abi.FileList.
func (s *Server) OpenListing(conn *session.Session, _ *session.Call) (session.File, error) {
	return listing{s, conn}, nil
}

// Close stops following the faults. Remove the links first.
func (s *Server) Close() { s.stopWatching() }
