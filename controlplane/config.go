package controlplane

import (
	"log/slog"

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
	Group         string // may use RDMA; "": whoever can reach RunDir
	AdminGroup    string // may capture and make changes, beside root and the node's user
	MetricsListen string // TCP address for metrics; "": none
	Pprof         bool
	Version, File string                 // reported by the admin API
	Reload        func() (Config, error) // reads the configuration again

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

// Limits bound what clients may hold. A client is one open device or one CM
// event channel.
type Limits struct {
	Clients, ClientsPerUser         int
	QPs, QPsPerClient               int
	Regions, RegionsPerClient       int
	CMIDs, CMIDsPerClient           int
	RingMemory, RingMemoryPerClient int64 // bytes
}

// DefaultConfig returns the defaults, with no link.
func DefaultConfig() Config {
	return Config{
		RunDir: admin.DefaultRunDir,
		Limits: Limits{
			Clients: 4096, ClientsPerUser: 2048,
			QPs: 1 << 18, QPsPerClient: 1 << 16,
			Regions: 1 << 20, RegionsPerClient: 1 << 18,
			CMIDs: 1 << 18, CMIDsPerClient: 1 << 16,
			RingMemory: 16 << 30, RingMemoryPerClient: 4 << 30,
		},
	}
}

// DefaultLink returns the default settings for an interface.
func DefaultLink(name string) LinkConfig {
	return LinkConfig{
		Interface: name, XDPMode: "auto", Trains: "auto",
		Offload: "auto", OffloadDrivers: []string{"mlx5", "hns"},
		ECN: true, MaxMessage: 1 << 31, CMRate: 50000,
	}
}
