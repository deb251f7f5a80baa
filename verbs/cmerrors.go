package verbs

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/cause"
)

// ErrDisconnected reports that the peer has ended a connection.
var ErrDisconnected = errors.New("the peer has disconnected")

// A RejectError reports that the peer refused a connection or a datagram lookup.
// It matches [syscall.ECONNREFUSED].
type RejectError struct {
	// Reason is the InfiniBand specification's: 8 if nothing listens on the
	// port, 28 if the listening program refused.
	Reason      int
	PrivateData []byte // what the program gave to [Request.Reject], padded with zeros
}

const (
	reasonNoResources = 3
	reasonNoListener  = 8
	reasonProgram     = 28
)

func (e *RejectError) Error() string { return cause.Rejection(e.Reason) }

func (e *RejectError) Unwrap() error { return syscall.ECONNREFUSED }

func unresolved(errno syscall.Errno) error {
	switch errno {
	case syscall.ENODEV:
		return fmt.Errorf("%w is on the route to it", ErrNoDevice)
	case syscall.ETIMEDOUT, syscall.EHOSTUNREACH:
		return fmt.Errorf("the host or its router does not answer ARP or neighbour discovery: %w", syscall.EHOSTUNREACH)
	}
	return fmt.Errorf("find the route: %w", errno)
}

// unanswered explains an event whose status is an errno, or else the status of a SIDR reply.
func unanswered(e backend.CMEvent) error {
	switch {
	case e.Status == -int(syscall.ETIMEDOUT):
		return fmt.Errorf("no answer; check that the peer runs RoCEv2 and that UDP port 4791 reaches it: %w", syscall.ETIMEDOUT)
	case e.Status < 0:
		return syscall.Errno(-e.Status)
	case e.Status == 1:
		return &RejectError{Reason: reasonNoListener}
	case e.Status == 2:
		return &RejectError{Reason: reasonProgram, PrivateData: e.Params.PrivateData}
	}
	return &RejectError{Reason: reasonNoResources}
}

// The private data that fits each message, beside the header that rdma_cm adds.
const (
	maxConnectData = 56
	maxAcceptData  = 196
	maxRejectData  = 148
	maxLookupData  = 180
	maxAnswerData  = 136
)

func checkPrivateData(data []byte, limit int) error {
	if len(data) > limit {
		return invalid("%d bytes of private data are more than the %d that fit", len(data), limit)
	}
	return nil
}

// notOurs marks the errors by which a back end says that a local address, or the route, is on none of its devices.
func notOurs(local netip.Addr, err error) error {
	foreign := local.IsValid() && !local.IsUnspecified() && errors.Is(err, syscall.EADDRNOTAVAIL) && !errors.Is(err, syscall.EADDRINUSE)
	if (foreign || errors.Is(err, syscall.ENODEV)) && !errors.Is(err, ErrNoDevice) {
		return fmt.Errorf("%w: %w", ErrNoDevice, err)
	}
	return err
}

// alongside joins two errors on one line. The first may be nil.
func alongside(first, second error) error {
	if first == nil {
		return second
	}
	return fmt.Errorf("%w; %w", first, second)
}
