package ucm

import "github.com/roced/roced/internal/rdma"

type linkStats struct {
	noListener, badHeader, badMTU, backlogFull, unresolved, sendErrors uint64
}

// Counters returns the link's counters, always in the same order.
func (l *Link) Counters() []rdma.Counter {
	l.s.mu.Lock()
	defer l.s.mu.Unlock()
	m, own := &l.manager.Stats, &l.stats
	return []rdma.Counter{
		{Name: "cm_requests_sent", Help: "Connection and SIDR requests sent, without retries.", Value: m.RequestsSent},
		{Name: "cm_requests_rcvd", Help: "Connection and SIDR requests received, without duplicates.", Value: m.RequestsReceived},
		{Name: "cm_established", Help: "Connections established.", Value: m.Established},
		{Name: "cm_rejects_sent", Help: "Requests and replies that this node rejected.", Value: m.RejectsSent},
		{Name: "cm_rejects_rcvd", Help: "Requests and replies that a peer rejected.", Value: m.RejectsReceived},
		{Name: "cm_retries", Help: "CM messages sent again for want of an answer.", Value: m.Retries},
		{Name: "cm_timeouts", Help: "CM exchanges given up for want of an answer.", Value: m.Timeouts},
		{Name: "cm_duplicates", Help: "CM messages received a second time.", Value: m.Duplicates},
		{Name: "cm_unexpected", Help: "CM messages that fit no connection, or not its state.", Value: m.Unexpected},
		{Name: "cm_malformed", Help: "MADs dropped for their length or base version.", Value: m.Malformed},
		{Name: "cm_unsupported", Help: "MADs dropped for their class, class version, method or attribute.", Value: m.Unsupported},
		{Name: "cm_stale", Help: "Requests and replies rejected for naming a QP that is still connected.", Value: m.Stale},
		{Name: "cm_no_listener", Help: "Requests rejected because nothing listens on their port.", Value: own.noListener},
		{Name: "cm_bad_ip_header", Help: "Requests rejected for the version or the addresses in their IP header.", Value: own.badHeader},
		{Name: "cm_mtu_too_large", Help: "Requests rejected for a path MTU above the link's.", Value: own.badMTU},
		{Name: "cm_backlog_full", Help: "Requests dropped at a full listen backlog or at the limit on IDs; the peer retries.", Value: own.backlogFull},
		{Name: "cm_half_open_full", Help: "Requests rejected at the limit max-cm-half-open.", Value: m.HalfOpenFull},
		{Name: "cm_unresolved", Help: "Address resolutions that found no next hop.", Value: own.unresolved},
		{Name: "cm_send_errors", Help: "CM messages not sent, for want of a next hop or of room.", Value: own.sendErrors},
	}
}
