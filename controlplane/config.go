package controlplane

import (
	"fmt"
	"log/slog"
	"net/http"
	"os/user"
	"strconv"

	"github.com/roced/roced/controlplane/internal/offload"
	"github.com/roced/roced/controlplane/internal/ucm"
	"github.com/roced/roced/controlplane/internal/uverbs"
	"github.com/roced/roced/internal/admin"
)

// Config is everything that a node can be told. Start from DefaultConfig.
type Config struct {
	Links  []LinkConfig
	Limits Limits

	// Embedded makes a node for the calling process alone: nothing on disk, no
	// admin API, and engines that run on their callers' polling. It must be
	// started in its links' network namespace. The fields from RunDir to
	// Reload are then unused.
	Embedded bool

	RunDir        string
	Group         string // may use RDMA; "": everybody if the node is root's, else its own group
	AdminGroup    string // may capture and make changes, beside root and the node's user
	MetricsListen string // TCP address for metrics; "": none
	Pprof         bool
	// Profiles serves /debug/pprof/ while Pprof is set. This package does not import
	// net/http/pprof, which would add itself to an embedding program's default mux.
	Profiles http.Handler
	File     string       // where this came from, for the admin API
	Reload   func() error // reads the configuration again and calls Node.Reconfigure

	Log *slog.Logger // nil: discard
}

// LinkConfig is what can differ between links. Start from DefaultLink.
type LinkConfig struct {
	Interface      string
	XDPMode        string // auto, native, generic, off
	Trains         string // auto, on, off
	Offload        string // auto, require, off
	OffloadDrivers []string
	Workers        int   // 0: by CPU count
	CPUs           []int // worker i is pinned to CPUs[i%len]
	DSCP           uint8
	ECN            bool
	MaxMessage     uint32
	CMRate         int // CM packets accepted per second
}

// Limits bound what clients and peers can make the node hold. A client is a
// process; the other fields count the whole node.
type Limits struct {
	Connections, ClientConnections int // open devices and CM event channels
	QPs, ClientQPs                 int
	Regions, ClientRegions         int   // memory regions and windows
	ClientObjects                  int   // of each other kind
	RingBytes, ClientRingBytes     int64 // memory of queues
	CMIDs, ClientCMIDs             int
	CMBacklog                      int // unread requests of one listener
	CMHalfOpen                     int // incoming connections being set up, on one link
}

func (l Limits) verbs() uverbs.Limits {
	return uverbs.Limits{
		Connections: l.Connections, ClientConnections: l.ClientConnections,
		QPs: l.QPs, ClientQPs: l.ClientQPs,
		Regions: l.Regions, ClientRegions: l.ClientRegions, ClientObjects: l.ClientObjects,
		RingBytes: l.RingBytes, ClientRingBytes: l.ClientRingBytes,
	}
}

func (l Limits) cm() ucm.Limits {
	return ucm.Limits{IDs: l.CMIDs, IDsPerClient: l.ClientCMIDs, Backlog: l.CMBacklog, HalfOpen: l.CMHalfOpen}
}

// DefaultConfig returns the defaults, with no link.
func DefaultConfig() Config {
	v, cm := uverbs.DefaultLimits(), ucm.DefaultLimits
	return Config{
		RunDir: admin.DefaultRunDir,
		Limits: Limits{
			Connections: v.Connections, ClientConnections: v.ClientConnections,
			QPs: v.QPs, ClientQPs: v.ClientQPs,
			Regions: v.Regions, ClientRegions: v.ClientRegions, ClientObjects: v.ClientObjects,
			RingBytes: v.RingBytes, ClientRingBytes: v.ClientRingBytes,
			CMIDs: cm.IDs, ClientCMIDs: cm.IDsPerClient, CMBacklog: cm.Backlog, CMHalfOpen: cm.HalfOpen,
		},
	}
}

// OffloadDrivers returns the names that LinkConfig.OffloadDrivers may hold.
func OffloadDrivers() []string { return offload.Drivers() }

// DefaultLink returns the default settings for an interface.
func DefaultLink(name string) LinkConfig {
	return LinkConfig{
		Interface: name, XDPMode: "auto", Trains: "auto",
		Offload: "auto", OffloadDrivers: []string{"mlx5", "hns"},
		ECN: true, MaxMessage: 1 << 31, CMRate: 50000,
	}
}

// GroupID returns the ID of a group given by name or number, and -1 for "".
func GroupID(name string) (int, error) {
	if name == "" {
		return -1, nil
	}
	if id, err := strconv.ParseUint(name, 10, 31); err == nil {
		return int(id), nil
	}
	group, err := user.LookupGroup(name)
	if err != nil {
		return 0, fmt.Errorf("%w; create it with groupadd, or give a group's number", err)
	}
	return strconv.Atoi(group.Gid)
}
