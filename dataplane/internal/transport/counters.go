package transport

// Counter names one of a link's counters.
type Counter int

// The counters. Those up to RDMARecvs have the names and order of kernel rxe's.
const (
	SentPackets Counter = iota
	ReceivedPackets
	DuplicateRequests
	OutOfSequenceRequests
	RNRsReceived
	RNRsSent
	SequenceNAKsReceived
	AcksDeferred
	RetriesExceeded
	RNRRetriesExceeded
	Timeouts
	SendErrors
	LinkDowned
	RDMASends
	RDMARecvs
	SentBytes
	ReceivedBytes
	SentFrames
	ReceivedFrames
	ICRCErrors
	Malformed
	UnknownQP
	WrongSource
	DroppedState
	DroppedService
	BadPKey
	BadQKey
	DroppedUnreliable
	DroppedBacklog
	DroppedMADs
	Retransmits
	Probes
	CEReceived
	CNPsSent
	CNPsReceived
	KeyChecks
	QPErrors
	CQOverflows
	BlockedCopies
	Doorbells
	PortDoorbells
	Sleeps
	RingDrops
	FaultDrops
	QPMoves
	HandedOver
	HeldPackets
	SelectiveAcksSent
	Yields
	YieldBackoffs
	ThreadWakeups
	QuietEvents
	InlineReceives
	CopiedSends
	ThreadMoves
	LentPayloads
	CopiesByPID
	JoinedSegments
	AlignedSegments
	SharedLoads
	CreditWaits
	SmallPathPackets
	RunPacketsSent
	RunPacketsReceived
	AcksSpared
	counterCount
)

// Counters is one worker's share of a link's counters.
type Counters [counterCount]uint64

// CounterInfo holds each counter's name, which is a promise to users, and meaning.
var CounterInfo = [counterCount]struct{ Name, Help string }{
	SentPackets:           {"sent_pkts", "RoCE packets sent"},
	ReceivedPackets:       {"rcvd_pkts", "RoCE packets received with a good ICRC"},
	DuplicateRequests:     {"duplicate_request", "Request packets that had arrived before"},
	OutOfSequenceRequests: {"out_of_seq_request", "Gaps seen in arriving requests"},
	RNRsReceived:          {"rcvd_rnr_err", "RNR NAKs received"},
	RNRsSent:              {"send_rnr_err", "RNR NAKs sent because no receive was posted"},
	SequenceNAKsReceived:  {"rcvd_seq_err", "Sequence error NAKs received, gaps seen in responses, and gaps that selective repeat took for lost"},
	AcksDeferred:          {"ack_deferred", "Requests for an ACK that a later ACK answered"},
	RetriesExceeded:       {"retry_exceeded_err", "QPs that failed because the peer did not answer"},
	RNRRetriesExceeded:    {"retry_rnr_exceeded_err", "QPs that failed because the peer posted no receive"},
	Timeouts:              {"completer_retry_err", "ACK timeouts"},
	SendErrors:            {"send_err", "Packets that the interface did not take"},
	LinkDowned:            {"link_downed", "Times that the link went down"},
	RDMASends:             {"rdma_sends", "SEND work requests completed"},
	RDMARecvs:             {"rdma_recvs", "Receive work requests completed"},
	SentBytes:             {"sent_bytes", "Payload bytes sent"},
	ReceivedBytes:         {"rcvd_bytes", "Payload bytes received"},
	SentFrames:            {"sent_frames", "Frames given to the interface; a train counts once"},
	ReceivedFrames:        {"rcvd_frames", "Frames taken from the interface; a train counts once"},
	ICRCErrors:            {"icrc_errors", "Packets dropped for a wrong ICRC"},
	Malformed:             {"malformed_pkts", "Packets dropped for a wrong length, pad count, opcode or header"},
	UnknownQP:             {"unknown_qp_pkts", "Packets dropped because their QP or multicast group is not here"},
	WrongSource:           {"wrong_source_pkts", "Packets dropped because they were not between a connected QP's addresses"},
	DroppedState:          {"wrong_state_pkts", "Packets dropped because their QP was not in a state to receive"},
	DroppedService:        {"wrong_service_pkts", "Packets dropped because their opcode is for another type of QP"},
	BadPKey:               {"bad_pkey_pkts", "Packets dropped for a wrong P_Key"},
	BadQKey:               {"bad_qkey_pkts", "Datagrams dropped for a wrong Q_Key"},
	DroppedUnreliable:     {"unreliable_drops", "UC and UD packets dropped for a gap, a refused access or want of a receive"},
	DroppedBacklog:        {"backlog_drops", "Frames dropped because a worker's backlog was full"},
	DroppedMADs:           {"mad_drops", "Packets for QP 1 dropped by the rate limit or a full queue"},
	Retransmits:           {"retransmitted_pkts", "Request packets sent again, and packets of responses asked for again"},
	Probes:                {"tail_probes", "Probes sent because an ACK was overdue"},
	CEReceived:            {"np_ecn_marked_roce_packets", "Frames received with a congestion mark"},
	CNPsSent:              {"np_cnp_sent", "Congestion notifications sent"},
	CNPsReceived:          {"rp_cnp_handled", "Congestion notifications received"},
	KeyChecks:             {"rkey_checks", "Request packets that entered the R_Key check"},
	QPErrors:              {"qp_errors", "QPs that failed"},
	CQOverflows:           {"cq_overflows", "Times that a completion found its CQ full"},
	BlockedCopies:         {"blocked_copies", "Copies that ended off the worker, as they do when a client's pages block or lately have"},
	Doorbells:             {"doorbells", "Send queue doorbells taken from clients"},
	PortDoorbells:         {"port_doorbells", "Batches given to the interface"},
	Sleeps:                {"worker_sleeps", "Times that a worker ran out of work and slept"},
	RingDrops:             {"rx_ring_drops", "Frames that the kernel dropped because the receive ring was full"},
	FaultDrops:            {"fault_drops", "Packets that a fault on demand dropped"},
	QPMoves:               {"qp_moves", "QPs that moved to the worker of their RX queue"},
	HandedOver:            {"handed_over_dgrams", "Datagrams copied from one worker to another"},
	HeldPackets:           {"held_pkts", "Packets that came early, and were kept until their turn"},
	SelectiveAcksSent:     {"sent_selective_acks", "ACKs that told another roced which later packets had arrived"},
	Yields:                {"worker_yields", "Times that a worker yielded its core"},
	YieldBackoffs:         {"yield_backoffs", "Times that a worker found the machine busy, and stopped yielding for a while"},
	ThreadWakeups:         {"thread_wakeups", "Times that a worker woke threads that slept in a poll"},
	QuietEvents:           {"quiet_events", "Completion events that were left in shared memory for an epoll loop"},
	InlineReceives:        {"inline_recvs", "Short messages that travelled with their completion"},
	CopiedSends:           {"copied_sends", "Short payloads that the post had copied into the send queue"},
	ThreadMoves:           {"thread_moves", "Times that a busy lab gave a worker to another thread"},
	CopiesByPID:           {"pid_copies", "System calls that reached a client's memory by its PID"},
	JoinedSegments:        {"joined_segments", "Parts of those calls that adjoined the part before, so that the kernel pinned their pages once"},
	AlignedSegments:       {"aligned_segments", "Long copies through /proc/PID/mem that were cut at a page boundary"},
	SharedLoads:           {"shared_loads", "Short payloads that had been read with the one before, from the same page"},
	LentPayloads:          {"lent_payloads", "Packets and runs whose payload was passed on in memory without a copy"},
	CreditWaits:           {"credit_waits", "Times that a QP had to wait because enough was in flight to its peer"},
	SmallPathPackets:      {"small_path_pkts", "Messages of one packet that were sent the short way"},
	RunPacketsSent:        {"sent_run_pkts", "Packets from the middle of a long message that were sent in runs"},
	RunPacketsReceived:    {"rcvd_run_pkts", "Packets from the middle of a long message that were checked and placed in runs"},
	AcksSpared:            {"acks_spared", "Unsignalled messages that asked for no ACK"},
}

// Stats are one QP's counters.
type Stats struct {
	SentPackets, RcvdPackets uint64
	SentBytes, RcvdBytes     uint64
	Retransmits, Timeouts    uint64
	NAKsSent, NAKsRcvd       uint64
	RNRsSent, RNRsRcvd       uint64
	CNPsSent, CNPsRcvd       uint64
}
