package abi

import "fmt"

//c:export
const (
	// CmdUnacknowledged takes an UnacknowledgedCmd, on a FileList.
	CmdUnacknowledged Command = 0xd8
	// UnacknowledgedEveryMS is how often a client repeats that command while it waits.
	UnacknowledgedEveryMS = 250
)

// AckWaiter is a call that does not return until the events of its object are acknowledged.
type AckWaiter uint32

// The calls, and the kind of event that each waits for.
//
//c:export ack_waiter
const (
	AcksOfCompletions AckWaiter = iota
	AcksOfCQ
	AcksOfQP
	AcksOfSRQ
	AcksOfID
	AcksOfMigration
)

var ackWaiters = map[AckWaiter]struct{ call, ack string }{
	AcksOfCompletions: {"ibv_destroy_cq", "ibv_ack_cq_events"},
	AcksOfCQ:          {"ibv_destroy_cq", "ibv_ack_async_event"},
	AcksOfQP:          {"ibv_destroy_qp", "ibv_ack_async_event"},
	AcksOfSRQ:         {"ibv_destroy_srq", "ibv_ack_async_event"},
	AcksOfID:          {"rdma_destroy_id", "rdma_ack_cm_event"},
	AcksOfMigration:   {"rdma_migrate_id", "rdma_ack_cm_event"},
}

// UnacknowledgedCmd says that a thread is stuck in such a call.
//
//c:export
type UnacknowledgedCmd struct {
	Waiter                      AckWaiter `c:"uint32_t"`
	Got, Acknowledged, WaitedMS uint32
}

func (cmd UnacknowledgedCmd) String() string {
	w := ackWaiters[cmd.Waiter]
	return fmt.Sprintf("%s does not return: the program has got %d of the object's events, and acknowledged %d with %s", w.call, cmd.Got, cmd.Acknowledged, w.ack)
}
