package check

import (
	"cmp"

	"github.com/roced/roced/internal/cause"
)

// The kinds that only the checker can tell. Like those of package cause, their names never change.
const (
	keyDeregistered   cause.Kind = "key-deregistered"
	windowDeallocated cause.Kind = "window-deallocated"
	sameHostOnly      cause.Kind = "same-host-only"
	postRefused       cause.Kind = "post-refused"
	queueFull         cause.Kind = "queue-full"
	sendOverrun       cause.Kind = "send-queue-overrun"
	bufferChanged     cause.Kind = "buffer-changed"
	iovaOffset        cause.Kind = "iova-offset"
	memlock           cause.Kind = "memlock"
	beyondNIC         cause.Kind = "beyond-nic"
	leak              cause.Kind = "leak"
	failed            cause.Kind = "failed" // for any other cause
)

// remedies has every kind of finding, with what to change.
var remedies = map[cause.Kind]string{
	cause.KeyUnknown:    "give an SGE its region's lkey, and a remote address the peer's rkey; check the byte order of keys that were exchanged",
	keyDeregistered:     "deregister a region only after all requests that name it have completed, the peer's too",
	cause.KeyOtherPD:    "register the memory in the PD of the QP or SRQ that uses it",
	cause.KeyNoRight:    "add that access flag to ibv_reg_mr",
	cause.KeyRange:      "keep the address and length inside the region, or register more",
	cause.StaleMemory:   "deregister memory before giving it back, and register new memory anew; a NIC keeps using the old pages",
	cause.Unreachable:   "keep registered memory mapped, with its protection, until it is deregistered",
	cause.BadWindow:     "bind a window within a region that has IBV_ACCESS_MW_BIND, and invalidate it on the QP that it was bound on",
	cause.WindowUnbound: "bind the window, and wait for that to complete, before giving its key to the peer",
	cause.WindowStale:   "give the peer the window's new key after each bind",
	windowDeallocated:   "deallocate a window only after the peer's requests that name it have completed",

	cause.BadOperation:    "use READ and atomics only on RC and not inline, and WRITE only on RC and UC",
	cause.BadLength:       "give the request SGEs of the length that its operation takes",
	cause.QPNoRight:       "add that flag to the responder's qp_access_flags",
	cause.Misaligned:      "use a remote address that is a multiple of 8",
	cause.ReadDepth:       "make max_rd_atomic at least 1, and at most the peer's max_dest_rd_atomic",
	cause.ReceiveTooShort: "post receives as long as the longest message; on UD, add 40 bytes for the GRH",
	cause.MessageTooLong:  "send less in one request",
	cause.NoReceive:       "post receives before the peer can send, and replace each one that completes",
	cause.PeerNoReceive:   "have the peer post its receives first; an rnr_retry of 7 waits for them for ever",
	cause.CQOverflow:      "make the CQ as deep as all the work queues that use it, or poll it sooner",
	cause.WrongQKey:       "send with the receiver's Q_Key as remote_qkey",
	cause.OutOfOrder:      "check that only one QP is connected to this one",
	cause.PeerRefused:     "check the rkey, the address, the length and the peer's access flags and receives; --check at the peer tells which",

	cause.NoSuchQP:     "set dest_qp_num to the peer's qp_num, and keep that QP until all requests to it have completed",
	cause.NotReady:     "have the peer say that it has reached RTR before anything is sent to it",
	cause.PeerFailed:   "mend the peer's failure, or stop sending before it disconnects",
	cause.WrongPeer:    "connect the two QPs to each other",
	cause.WrongService: "give both QPs the same qp_type",
	cause.WrongGID:     "set each end's dgid to the GID that the other end's sgid_index selects",
	cause.PSNMismatch:  "set each end's rq_psn to the other end's sq_psn",
	cause.MTUMismatch:  "set the same path_mtu at both ends",
	cause.NoAnswer:     "check that the peer is running, its GID and QP number, and that UDP port 4791 passes both ways",

	cause.CQNotArmed:    "call ibv_req_notify_cq before each wait, again after each event, and poll once more after it",
	cause.CQNotPolled:   "poll the CQ until it is empty, also after ibv_req_notify_cq",
	cause.WorkDropped:   "move a QP to ERR and poll its flushed requests before resetting or destroying it, or stop waiting for them",
	cause.EventNotAcked: "acknowledge every event, once, before destroying its object",
	cause.NotAccepted:   "read the events of the rdma_cm channel, and accept or reject each request",
	cause.CMNoAnswer:    "check that the peer's program handles its rdma_cm events, and that UDP port 4791 passes both ways",
	cause.CMRejected:    "have the server listen before the client connects, and check the address and the port",
	cause.CMEventUnread: "call rdma_get_cm_event on the ID's channel after each step of setting a connection up",

	cause.BadTransition:      "go from RESET to INIT, RTR and RTS in turn; after ERR, begin again at RESET",
	cause.AttributeMissing:   "set those attributes, and add their IBV_QP_ flags to attr_mask",
	cause.AttributeForbidden: "take their IBV_QP_ flags out of attr_mask",
	cause.AttributeValue:     "give the attribute a value in that range",
	cause.UnknownHandle:      "use an object only with its own context, and not after destroying it",
	cause.InUse:              "destroy objects in the reverse order of their making",
	cause.BadSize:            "take the limits from ibv_query_device",
	cause.NotMapped:          "register only memory that is mapped, and writable if it is to be written",
	cause.BadAccess:          "change the access flags; remote write and atomic access need IBV_ACCESS_LOCAL_WRITE",
	cause.BadAddress:         "set is_global, the peer's GID as dgid, and an sgid_index that can reach it",
	cause.BadArgument:        "correct that argument",
	cause.LimitReached:       "release objects that are no longer used, or raise the limit",
	cause.Unsupported:        "do without that feature on this device",
	cause.NotPermitted:       "use a value that needs no privilege",
	cause.Injected:           "nothing, if the fault is meant; rocectl fault lists the faults",
	postRefused:              "post sends in RTS and receives from INIT on, within the sizes that ibv_create_qp returned",
	queueFull:                "poll completions before posting more, or make the queue deeper",

	sendOverrun:   "set IBV_SEND_SIGNALED at least once in every max_send_wr requests, and poll that completion before posting more",
	bufferChanged: "leave a buffer alone until its request's completion, or a later one's, is polled; or send it inline",
	iovaOffset:    "give the IOVA the same offset within a page as the address",
	memlock:       "register less, or raise ulimit -l wherever the program runs",
	sameHostOnly:  "take path_mtu from the active_mtu that ibv_query_port gives",
	beyondNIC:     "ask for less, or take the limit from ibv_query_device",
	leak:          "destroy what the program has made",
	failed:        "correct what the message names",
}

// Remedy says what to change about a kind of finding.
func Remedy(kind cause.Kind) string { return cmp.Or(remedies[kind], remedies[failed]) }

// kindOf names a finding after its cause. A later daemon may know more causes.
func kindOf(c *cause.Cause) cause.Kind {
	if remedies[c.Kind] == "" {
		return failed
	}
	return c.Kind
}
