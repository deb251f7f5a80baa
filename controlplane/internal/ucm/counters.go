package ucm

import "github.com/roced/roced/controlplane/internal/cm"

type linkStats struct {
	noListener, badHeader, badMTU, backlogFull, unresolved, sendErrors uint64
}

// CounterNames lists a link's counters, with zero values.
func CounterNames() []Counter { return counters(cm.Stats{}, linkStats{}) }

// Counters returns the link's counters, always in the same order.
func (l *Link) Counters() []Counter {
	l.s.mu.Lock()
	defer l.s.mu.Unlock()
	return counters(l.manager.Stats, l.stats)
}

func counters(m cm.Stats, l linkStats) []Counter {
	return []Counter{
		{"cm_requests_sent", "Connection and SIDR requests sent, without retries.", m.RequestsSent},
		{"cm_requests_rcvd", "Connection and SIDR requests received, without duplicates.", m.RequestsReceived},
		{"cm_established", "Connections established.", m.Established},
		{"cm_rejects_sent", "Requests and replies that this node rejected.", m.RejectsSent},
		{"cm_rejects_rcvd", "Requests and replies that a peer rejected.", m.RejectsReceived},
		{"cm_retries", "CM messages sent again for want of an answer.", m.Retries},
		{"cm_timeouts", "CM exchanges given up for want of an answer.", m.Timeouts},
		{"cm_duplicates", "CM messages received a second time.", m.Duplicates},
		{"cm_unexpected", "CM messages that fit no connection, or not its state.", m.Unexpected},
		{"cm_malformed", "MADs dropped for their length or base version.", m.Malformed},
		{"cm_unsupported", "MADs dropped for their class, class version, method or attribute.", m.Unsupported},
		{"cm_stale", "Requests and replies rejected for naming a QP that is still connected.", m.Stale},
		{"cm_no_listener", "Requests rejected because nothing listens on their port.", l.noListener},
		{"cm_bad_ip_header", "Requests rejected for the version or the addresses in their IP header.", l.badHeader},
		{"cm_mtu_too_large", "Requests rejected for a path MTU above the link's.", l.badMTU},
		{"cm_backlog_full", "Requests dropped at a full listen backlog or at the limit on IDs; the peer retries.", l.backlogFull},
		{"cm_half_open_full", "Requests rejected at the limit max-cm-half-open.", m.HalfOpenFull},
		{"cm_unresolved", "Address resolutions that found no next hop.", l.unresolved},
		{"cm_send_errors", "CM messages not sent, for want of a next hop or of room.", l.sendErrors},
	}
}
