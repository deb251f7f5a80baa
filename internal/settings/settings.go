// Package settings declares what a node can be told, and the defaults. Package
// config reads these from flags and files, and package controlplane acts on them.
package settings

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os/user"
	"regexp"
	"slices"
	"strconv"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/fault"
)

// Node is everything that a node can be told. Start from DefaultNode.
type Node struct {
	Links   []Link
	NewLink Link // the settings of a link that "rdma link add" makes
	Limits  Limits
	Faults  *fault.Set // nil: the node makes an empty set; a reload keeps it

	// Embedded makes a node for the calling process alone: nothing on disk, no
	// admin API, and engines that run on their callers' polling. It must be
	// started in its links' network namespace. The fields from RunDir to
	// OnThreads are then unused.
	Embedded bool

	RunDir        string
	TreeDir       string // holds the device tree; "": RunDir
	Group         string // may use RDMA; "": everybody if the node is root's, else its own group
	AdminGroup    string // may capture and make changes, beside root and the node's user
	MetricsListen string // TCP address for metrics; "": none
	Pprof         bool
	TreeMounted   bool // the run directory's device tree is mounted in /sys, so its counters must keep up by themselves
	// Profiles serves /debug/pprof/ while Pprof is set. The node does not import
	// net/http/pprof, which would add itself to an embedding program's default mux.
	Profiles http.Handler
	File     string       // where this came from, for the admin API
	Reload   func() error // reads the configuration again and applies it
	// OnThreads, if set, is told how many goroutines may keep a P of the Go scheduler
	// for long, each time that a link begins to be served.
	OnThreads func(int)
	// OnShrink, if set, is told when clients have freed many objects. It must not block.
	OnShrink func()

	Log *slog.Logger // nil: discard
}

// Link is what can differ between links. Start from DefaultLink.
type Link struct {
	Interface      string
	Name           string // of its device; "": DevicePrefix and a number
	Added          bool   // by "rdma link add"
	NIC            string // of package nic, whose limits the device takes on; "": none
	XDPMode        string // auto, native, generic, off
	Trains         string // auto, on, off
	ZeroCopy       string // auto, on, off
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

// DefaultNode returns the defaults, with no link.
func DefaultNode() Node {
	return Node{RunDir: abi.DefaultRunDir, NewLink: DefaultLink(""), Limits: Limits{}.WithDefaults()}
}

// WithDefaults gives each zero field its default, which lies well above what real programs use.
func (l Limits) WithDefaults() Limits {
	return Limits{
		Connections: cmp.Or(l.Connections, 32768), ClientConnections: cmp.Or(l.ClientConnections, 16384),
		QPs: cmp.Or(l.QPs, 131072), ClientQPs: cmp.Or(l.ClientQPs, 32768),
		Regions: cmp.Or(l.Regions, 1<<20), ClientRegions: cmp.Or(l.ClientRegions, 1<<18),
		ClientObjects: cmp.Or(l.ClientObjects, 65536),
		RingBytes:     cmp.Or(l.RingBytes, 48<<30), ClientRingBytes: cmp.Or(l.ClientRingBytes, 12<<30),
		CMIDs: cmp.Or(l.CMIDs, 262144), ClientCMIDs: cmp.Or(l.ClientCMIDs, 65536),
		CMBacklog: cmp.Or(l.CMBacklog, 1024), CMHalfOpen: cmp.Or(l.CMHalfOpen, 16384),
	}
}

// OffloadDrivers returns the names that Link.OffloadDrivers may hold.
func OffloadDrivers() []string { return slices.Sorted(slices.Values(KernelDrivers[1:])) }

// DefaultLink returns the default settings for an interface.
func DefaultLink(name string) Link {
	return Link{
		Interface: name, XDPMode: "auto", Trains: "auto", ZeroCopy: "auto",
		Offload: "auto", OffloadDrivers: []string{"mlx5", "hns"},
		ECN: true, MaxMessage: 1 << 31, CMRate: 50000,
	}
}

// DevicePrefix begins the name of a device that has not been given one.
const DevicePrefix = "rxe_roced"

var deviceName = regexp.MustCompile(`^\w[\w.+@-]{0,62}$`)

// CheckDeviceName refuses what cannot be the name of a verbs device.
func CheckDeviceName(name string) error {
	if !deviceName.MatchString(name) {
		return errors.New("a device's name has 1 to 63 letters, digits and characters of _.+@-, and begins with a letter, a digit or _")
	}
	return nil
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

// KernelDrivers are the names of the kernel's RDMA drivers, indexed by enum rdma_driver_id.
var KernelDrivers = []string{
	"unknown", "mlx5", "mlx4", "cxgb3", "cxgb4", "mthca", "bnxt_re", "ocrdma", "nes", "irdma", "vmw_pvrdma",
	"qedr", "hns", "usnic", "rxe", "hfi1", "qib", "efa", "siw", "erdma", "mana", "ionic",
}
