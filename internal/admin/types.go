// Package admin holds the types and the client of roced's admin API: HTTP and
// JSON on a Unix socket in the run directory.
//
// Whoever may use RDMA may read. Killing a QP, capturing, reloading and
// profiling need root, the daemon's own user or the admin group.
package admin

import (
	"cmp"
	"encoding/json"
	"maps"
	"net/netip"
	"slices"
	"strconv"

	"github.com/roced/roced/internal/cause"
)

// SocketName is the admin API's socket in the run directory.
const SocketName = "admin.sock"

// Values of Link.State.
const (
	StateActive   = "ACTIVE"
	StateImpaired = "IMPAIRED" // up, but it cannot carry all its traffic; Problem says why
	StateDown     = "DOWN"     // no carrier, or an MTU too small for RoCE
	StateAbsent   = "ABSENT"   // the interface does not exist yet
	StateFailed   = "FAILED"   // it cannot be served; Reason says why
)

// Values of Link.Backend.
const (
	BackendXDP      = "xdp"
	BackendSocket   = "socket"
	BackendMemory   = "memory"
	BackendHardware = "hardware"
	BackendNone     = "none" // the link is absent or failed
)

// Status describes the daemon.
type Status struct {
	Version string `json:"version"`
	PID     int    `json:"pid"`
	Config  string `json:"config,omitempty"` // the configuration file
}

// OnHost is part of each kind of row. A client that joins the rows of several nodes fills it in.
type OnHost struct {
	Host string `json:"host,omitzero"`
}

// SetHost names the row's host.
func (h *OnHost) SetHost(name string) { h.Host = name }

// Link is one configured interface and the verbs device that serves it.
type Link struct {
	OnHost
	Name      string `json:"name"` // the verbs device; on hardware, the kernel's
	Port      int    `json:"port"` // 1, except on multi-port hardware
	Netdev    string `json:"netdev"`
	State     string `json:"state"`
	Backend   string `json:"backend"`
	Reason    string `json:"reason"`           // why this back end, or why none
	Offload   string `json:"offload"`          // the policy: auto, require or off
	Driver    string `json:"driver,omitempty"` // hardware: mlx5, hns, ...
	MAC       string `json:"mac"`
	MTU       int    `json:"mtu"`        // the interface's
	ActiveMTU int    `json:"active_mtu"` // RoCE's, in bytes
	XDPMode   string `json:"xdp_mode"`   // native, generic or off
	Trains    bool   `json:"trains"`
	ZeroCopy  bool   `json:"zero_copy"`
	Queues    int    `json:"queues"`
	Workers   int    `json:"workers"`
	GIDs      []GID  `json:"gids"`

	// Reason repeats these two.
	Fallback string `json:"fallback,omitempty"` // why it has left the back end or the trains that it wanted
	Problem  string `json:"problem,omitempty"`  // why it cannot carry all its traffic

	Faults []string `json:"faults,omitempty"` // the node's injected faults that have not ended
}

// LinkWith returns the link that has an address, or the zero Link.
func LinkWith(links []Link, address netip.Addr) Link {
	for _, link := range links {
		if slices.ContainsFunc(link.GIDs, func(g GID) bool { return g.Addr == address }) {
			return link
		}
	}
	return Link{}
}

// GID is one entry of a link's GID table.
type GID struct {
	Index  int        `json:"index"`
	Addr   netip.Addr `json:"address"` // IPv4 addresses are unmapped
	Netdev string     `json:"netdev"`  // the link's interface, or one above it
	VLAN   uint16     `json:"vlan,omitempty"`
}

// QP is one queue pair.
type QP struct {
	OnHost
	Link    string    `json:"link"`
	Netdev  string    `json:"netdev"`
	LQPN    uint32    `json:"lqpn"`
	RQPN    uint32    `json:"rqpn"`
	Type    string    `json:"type"`  // RC, UC, UD; hardware has more
	State   string    `json:"state"` // RESET, INIT, RTR, RTS, SQD, SQE, ERR
	SQPSN   uint32    `json:"sq_psn"`
	RQPSN   uint32    `json:"rq_psn"`
	PID     int       `json:"pid"`              // 0 for the kernel's own
	Command string    `json:"comm"`             // chosen by the client: escape it for terminals
	Detail  *QPDetail `json:"detail,omitempty"` // nil on hardware links
}

// QPDetail is what roced knows of a QP that it serves itself.
type QPDetail struct {
	Src             netip.Addr   `json:"src,omitzero"`
	Dst             netip.Addr   `json:"dst,omitzero"`
	AltSrc          netip.Addr   `json:"alt_src,omitzero"`
	AltDst          netip.Addr   `json:"alt_dst,omitzero"`
	MigState        string       `json:"path_mig_state,omitzero"` // of a QP that has an alternate path
	PathMTU         int          `json:"path_mtu"`                // bytes
	TrafficClass    uint8        `json:"traffic_class"`
	HopLimit        uint8        `json:"hop_limit"`
	QKey            uint32       `json:"qkey"`
	Access          []string     `json:"access"` // remote_write, remote_read, remote_atomic
	Timeout         uint8        `json:"timeout"`
	RetryCount      uint8        `json:"retry_cnt"`
	RNRRetry        uint8        `json:"rnr_retry"`
	MinRNRTimer     uint8        `json:"min_rnr_timer"`
	MaxRdAtomic     uint8        `json:"max_rd_atomic"`
	MaxDestRdAtomic uint8        `json:"max_dest_rd_atomic"`
	SendDepth       int          `json:"sq_depth"`
	RecvDepth       int          `json:"rq_depth"`
	SendQueued      int          `json:"sq_queued"`
	RecvQueued      int          `json:"rq_queued"`
	SRQ             bool         `json:"srq,omitzero"` // the receive queue is shared
	Oldest          cause.Oldest `json:"oldest,omitzero"`
	Worker          int          `json:"worker"`
	Window          int          `json:"window"` // packets
	RTTMicros       float64      `json:"rtt_us"`
	LastError       string       `json:"last_error"`
	LastCause       *cause.Cause `json:"last_cause,omitempty"`
	Counters        QPCounters   `json:"counters"`
}

// QPCounters count since the QP was created.
type QPCounters struct {
	SentPackets uint64 `json:"sent_pkts"`
	RcvdPackets uint64 `json:"rcvd_pkts"`
	SentBytes   uint64 `json:"sent_bytes"`
	RcvdBytes   uint64 `json:"rcvd_bytes"`
	Retransmits uint64 `json:"retransmits"`
	Timeouts    uint64 `json:"timeouts"`
	NAKsSent    uint64 `json:"naks_sent"`
	NAKsRcvd    uint64 `json:"naks_rcvd"`
	RNRsSent    uint64 `json:"rnrs_sent"`
	RNRsRcvd    uint64 `json:"rnrs_rcvd"`
	CNPsSent    uint64 `json:"cnps_sent"`
	CNPsRcvd    uint64 `json:"cnps_rcvd"`
}

// CMID is a listener or a connection of the connection manager.
type CMID struct {
	OnHost
	Link      string         `json:"link"` // empty for a wildcard listener
	State     string         `json:"state"`
	PortSpace string         `json:"ps"` // TCP or UDP
	Src       netip.AddrPort `json:"src,omitzero"`
	Dst       netip.AddrPort `json:"dst,omitzero"`
	LQPN      uint32         `json:"lqpn"`
	RQPN      uint32         `json:"rqpn"`
	PID       int            `json:"pid"`
	Command   string         `json:"comm"`
}

// Resources are the objects and memory that one process holds on one link.
type Resources struct {
	OnHost
	Link        string `json:"link"`
	PID         int    `json:"pid"`
	UID         int    `json:"uid"` // -1 where the kernel does not tell
	Command     string `json:"comm"`
	Contexts    int    `json:"ctx"`
	PDs         int    `json:"pd"`
	CQs         int    `json:"cq"`
	QPs         int    `json:"qp"`
	SRQs        int    `json:"srq"`
	MRs         int    `json:"mr"`
	MWs         int    `json:"mw"`
	AHs         int    `json:"ah"`
	CMIDs       int    `json:"cm_id"`
	RegionBytes uint64 `json:"mr_bytes"`
	RingBytes   uint64 `json:"ring_bytes"`
	DeviceBytes uint64 `json:"dm_bytes,omitempty"`
}

// Stats are a link's counters. In JSON they are one flat object: "link",
// "netdev" and a number for each counter.
type Stats struct {
	OnHost
	Link     string
	Netdev   string
	Counters map[string]uint64
}

// Names returns the counters' names, sorted.
func (s Stats) Names() []string { return slices.Sorted(maps.Keys(s.Counters)) }

// MarshalJSON writes the flat object.
func (s Stats) MarshalJSON() ([]byte, error) {
	flat := make(map[string]any, len(s.Counters)+2)
	for name, value := range s.Counters {
		flat[name] = value
	}
	flat["link"], flat["netdev"] = s.Link, s.Netdev
	if s.Host != "" {
		flat["host"] = s.Host
	}
	return json.Marshal(flat)
}

// UnmarshalJSON reads the flat object. Members that are not counters are
// skipped, so that a newer daemon may add some.
func (s *Stats) UnmarshalJSON(b []byte) error {
	var names struct{ Link, Netdev string }
	var flat map[string]json.RawMessage
	if err := cmp.Or(json.Unmarshal(b, &names), json.Unmarshal(b, &flat)); err != nil {
		return err
	}
	*s = Stats{Link: names.Link, Netdev: names.Netdev, Counters: make(map[string]uint64, len(flat))}
	for name, raw := range flat {
		if value, err := strconv.ParseUint(string(raw), 10, 64); err == nil {
			s.Counters[name] = value
		}
	}
	return nil
}

// Filter narrows a request. Its zero value selects everything.
type Filter struct {
	Link string // a device or interface name
	QPN  uint32 // for QPs, KillQP and Capture
	// Outbound has Capture leave out the frames that arrive.
	Outbound bool
	// LaterLinks has Capture also take the links that are opened while it runs, and not end with the others.
	LaterLinks bool
}

// Error is a request that the daemon refused.
type Error struct {
	Status  int    `json:"-"` // HTTP status
	Message string `json:"error"`
}

func (e *Error) Error() string { return e.Message }
