package backend

import (
	"net/netip"
	"time"

	"github.com/roced/roced/internal/rdma"
)

// CMChannel is an rdma_cm event channel. It and CMID follow librdmacm call by
// call, for a program that owns its QPs: the QP is never attached to the ID.
// All methods may be called from any goroutine, and errors wrap an errno.
type CMChannel interface {
	// CreateID makes an ID in the TCP port space, or in the UDP one for datagrams.
	CreateID(datagram bool) (CMID, error)
	// Event waits for the next event, which needs no acknowledgement. It fails
	// once the channel is closed or its provider has gone. One goroutine calls it.
	Event() (CMEvent, error)
	// Close destroys the remaining IDs and makes Event return.
	Close() error
}

// CMID is an rdma_cm ID. Values are comparable: an event carries the value that
// CreateID, or the connect request, gave. A zone in an address is an interface index in decimal.
type CMID interface {
	Bind(local netip.AddrPort) error
	Listen(backlog int) error
	// ResolveAddr takes the zero AddrPort for a source that the route should choose.
	ResolveAddr(src, dst netip.AddrPort, timeout time.Duration) error
	ResolveRoute(timeout time.Duration) error
	Route() (CMRoute, error)
	// QPAttr is rdma_init_qp_attr.
	QPAttr(state rdma.QPState) (CMQPAttr, error)
	Connect(CMParams) error
	Accept(CMParams) error
	// Establish answers a CMConnectResponse event.
	Establish() error
	Reject(privateData []byte) error
	Disconnect() error
	Destroy() error
}

// CMRoute tells where an ID is bound.
type CMRoute struct {
	Local, Remote netip.AddrPort
	Device        DeviceKey // zero while bound to a wildcard
}

// CMParams is rdma_conn_param.
type CMParams struct {
	PrivateData                        []byte
	QPN                                uint32
	ResponderResources, InitiatorDepth uint8
	RetryCount, RNRRetryCount          uint8
	SRQ                                bool
}

// CMQPAttr is what rdma_init_qp_attr gives.
type CMQPAttr struct {
	rdma.QPAttr
	Mask rdma.AttrMask
}

// CMEvent is rdma_cm_event.
type CMEvent struct {
	Type     rdma.CMEventType
	Status   int  // a negative errno, a reject reason or a SIDR status
	ID       CMID // for a connect request, the new ID
	Listener CMID // for a connect request only
	Params   CMParams
	// Address and QKey, with Params.QPN and Params.PrivateData, are rdma_ud_param.
	Address rdma.Address
	QKey    uint32
}
