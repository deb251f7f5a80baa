// Package wire is the RoCEv2 packet format: the opcode table, the headers,
// sequence number arithmetic, the ICRC and the rule that splits a packet train.
// It does no I/O and allocates nothing per packet.
package wire

// Port is the UDP destination port of RoCEv2.
const Port = 4791

// QPN is a 24-bit queue pair number.
type QPN uint32

// The reserved queue pair numbers.
const (
	GSI       QPN = 1        // the connection manager
	Multicast QPN = 0xffffff // every QP attached to the destination group
)

// GSIQKey is the Q_Key of QP 1.
const GSIQKey = 0x80010000

// DefaultPKey is the only partition key: full membership of the default partition.
const DefaultPKey = 0xffff

// MaxPathMTU is the largest payload of one packet.
const MaxPathMTU = 4096
