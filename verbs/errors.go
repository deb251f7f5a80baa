package verbs

import (
	"errors"
	"fmt"
	"net"

	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/cause"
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

// A Cause is the reason for a refused call or a failed QP. Find it with [errors.As].
// Its message has the values involved.
type Cause struct {
	// Kind is a name that never changes, such as "key-range" or "attribute-missing".
	// It is the one under which rocectl run --check reports the same mistake.
	Kind string
	err  error
}

func (c *Cause) Error() string { return c.err.Error() }

func (c *Cause) Unwrap() error { return c.err }

// withCause shows callers the cause that err has, if any.
func withCause(err error) error {
	if c, ok := errors.AsType[*cause.Cause](cause.Classify(err)); ok {
		return &Cause{Kind: string(c.Kind), err: err}
	}
	return err
}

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
	return fmt.Errorf("verbs: %s: %w", op, withCause(err))
}
