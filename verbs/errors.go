package verbs

import (
	"errors"
	"fmt"
	"net"

	"github.com/roced/roced/internal/backend"
)

// Errors to test for with [errors.Is]. A failed completion gives its [Status], and
// an operation that the device lacks gives [errors.ErrUnsupported].
var (
	// ErrClosed reports the use of a closed object. It also matches [net.ErrClosed].
	ErrClosed error = closedError{}
	// ErrNoDevice reports that no device has the name or the address asked for.
	ErrNoDevice = errors.New("no RDMA device")
	// ErrDeviceLost reports that the node has stopped or the device has gone.
	// Close the device and open it again.
	ErrDeviceLost = backend.ErrDeviceLost
	// ErrQueueFull reports a work queue with no room. Take completions and post again.
	ErrQueueFull = backend.ErrQueueFull
	// ErrCQOverflow reports that completions were lost because their CQ was full.
	ErrCQOverflow = errors.New("completion queue overflowed; make it as deep as the work queues that use it")
)

type closedError struct{}

func (closedError) Error() string        { return "use of a closed RDMA object" }
func (closedError) Is(target error) bool { return target == net.ErrClosed }

// A PostError names the first request of a chain that was not posted. Those
// before it were posted, and those after it were not.
type PostError struct {
	Index int    // its place in the chain
	ID    uint64 // its ID
	Err   error
}

func (e *PostError) Error() string {
	return fmt.Sprintf("verbs: post request %d of the chain (ID %d): %v", e.Index, e.ID, e.Err)
}

func (e *PostError) Unwrap() error { return e.Err }

// failed says which operation err belongs to.
func failed(op string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("verbs: %s: %w", op, err)
}
