package bpf

import (
	"fmt"

	"github.com/roced/roced/internal/rdma"
)

// counters gives each counter as the sum of a range of outcomes.
var counters = []struct {
	name        string
	first, last xdpOutcome
	help        string
}{
	{"xdp_redirected", xdpOutcomeCLASS_SEND, xdpOutcomeCLASS_CNP, "Frames that XDP steered to the engine; a train counts once."},
	{"xdp_dropped", xdpOutcomeDROP_TRUNCATED, xdpOutcomeDROP_QUEUE, "RoCE frames for this node that XDP dropped."},
	{"xdp_passed", xdpOutcomePASSED, xdpOutcomePASSED, "Frames that XDP left to the kernel."},
	{"xdp_send", xdpOutcomeCLASS_SEND, xdpOutcomeCLASS_SEND, "Steered frames with a SEND opcode."},
	{"xdp_write", xdpOutcomeCLASS_WRITE, xdpOutcomeCLASS_WRITE, "Steered frames with a WRITE opcode."},
	{"xdp_read", xdpOutcomeCLASS_READ, xdpOutcomeCLASS_READ, "Steered READ requests."},
	{"xdp_atomic", xdpOutcomeCLASS_ATOMIC, xdpOutcomeCLASS_ATOMIC, "Steered atomic and ATOMIC_WRITE requests."},
	{"xdp_flush", xdpOutcomeCLASS_FLUSH, xdpOutcomeCLASS_FLUSH, "Steered FLUSH requests."},
	{"xdp_response", xdpOutcomeCLASS_RESPONSE, xdpOutcomeCLASS_RESPONSE, "Steered acknowledgements and READ responses."},
	{"xdp_cnp", xdpOutcomeCLASS_CNP, xdpOutcomeCLASS_CNP, "Steered congestion notifications."},
	{"xdp_drop_truncated", xdpOutcomeDROP_TRUNCATED, xdpOutcomeDROP_TRUNCATED, "Frames dropped for being shorter than their headers say."},
	{"xdp_drop_unknown_opcode", xdpOutcomeDROP_OPCODE, xdpOutcomeDROP_OPCODE, "Frames dropped for an unknown opcode."},
	{"xdp_drop_unknown_qp", xdpOutcomeDROP_QP, xdpOutcomeDROP_QP, "Frames dropped for a QP that does not exist."},
	{"xdp_drop_no_socket", xdpOutcomeDROP_QUEUE, xdpOutcomeDROP_QUEUE, "Frames dropped because their RX queue has no socket."},
}

// CounterNames lists the counters of frames (a train is one), at zero: the three totals, then steered frames by class,
// then dropped frames by reason.
func CounterNames() []rdma.Counter {
	list := make([]rdma.Counter, len(counters))
	for i, c := range counters {
		list[i] = rdma.Counter{Name: c.name, Help: c.help}
	}
	return list
}

// Counters reads the counters, in the order of [CounterNames].
func (c *Classifier) Counters() ([]rdma.Counter, error) {
	list := CounterNames()
	for outcome := range xdpOutcomeOUTCOMES {
		var perCPU []uint64
		if err := c.objects.RocedCounters.Lookup(outcome, &perCPU); err != nil {
			return nil, fmt.Errorf("read the XDP counters: %w", err)
		}
		for i, counter := range counters {
			if outcome < counter.first || outcome > counter.last {
				continue
			}
			for _, n := range perCPU {
				list[i].Value += n
			}
		}
	}
	return list, nil
}

// Steered returns how many frames the classifier has sent to a socket, and how many it has dropped for want of one.
func (c *Classifier) Steered() (redirected, noSocket uint64, err error) {
	list, err := c.Counters()
	for i := range list {
		switch counter := counters[i]; {
		case counter.first == xdpOutcomeCLASS_SEND && counter.last == xdpOutcomeCLASS_CNP:
			redirected = list[i].Value
		case counter.first == xdpOutcomeDROP_QUEUE:
			noSocket = list[i].Value
		}
	}
	return redirected, noSocket, err
}
