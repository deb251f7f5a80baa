// Package doctor checks whether a host can run roced, and says what to change.
// It only looks: it attaches nothing to an interface and binds no port.
//
// The probe files gather facts; the check files judge them, and do no I/O.
package doctor

import (
	"context"
	"fmt"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/linkmode"
	"github.com/roced/roced/internal/settings"
)

// Status is how serious a finding is.
type Status string

// A warning costs speed or one feature. A failure keeps a link from serving.
const (
	OK      Status = "ok"
	Warning Status = "warning"
	Failure Status = "failure"
)

// Finding is the result of one check. Any but an OK one has a remedy.
type Finding struct {
	Check  string `json:"check"`
	Netdev string `json:"netdev,omitempty"`
	Status Status `json:"status"`
	Detail string `json:"detail"`
	Remedy string `json:"remedy,omitempty"`
}

// Options say what to examine.
type Options struct {
	RunDir string
	// Interfaces are those that the user named. Without any, doctor takes the
	// running daemon's, else Configured, else every Ethernet interface.
	Interfaces []string
	Configured []settings.Link
	XDPMode    string // for an interface that is not configured
	ConfigErr  error
}

// Examine runs every check.
func Examine(ctx context.Context, o Options) []Finding {
	return judge(probe(ctx, o))
}

// host is what the probes found.
type host struct {
	configErr error

	daemon    admin.Status
	daemonErr error
	links     []admin.Link

	release           string
	xdpSocketErr      error
	classifierErr     error // from loading it, if the privileges allow
	missingCaps       []string
	lockedMemoryLimit uint64

	portUsers   []string // local addresses of sockets on UDP 4791
	providerErr error
	preload     string
	preloadErr  error

	interfaces []netdev
	guessed    bool // nobody asked for these interfaces
}

// netdev is what the probes found out about an interface.
type netdev struct {
	settings.Link
	linkmode.Facts
	err         error
	served      *admin.Link // nil unless the daemon has it configured
	up          bool
	queues      int
	addresses   []string // but link-local ones
	xdpProgram  string   // the attached one
	rdmaDevices []string // the kernel's, on this interface
	arpRival    string   // another interface in its subnet that answers ARP for its addresses
}

// report collects findings.
type report struct {
	findings []Finding
	netdev   string
	lenient  bool // failures count as warnings
}

func (r *report) add(status Status, check, remedy, format string, args ...any) {
	if status == Failure && r.lenient {
		status = Warning
	}
	r.findings = append(r.findings, Finding{check, r.netdev, status, fmt.Sprintf(format, args...), remedy})
}

func (r *report) ok(check, format string, args ...any) { r.add(OK, check, "", format, args...) }
