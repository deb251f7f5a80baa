package ipc

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

// A batch is one message that holds several commands, of any kind of file. They
// run in order, and the data of its reply holds their replies. Each part of
// either is led by its length, in 32 bits. No descriptor travels with a batch.
const (
	// MaxBatch is how many commands a batch may hold.
	MaxBatch = 32

	lengthBytes       = 4
	batchHeaderBytes  = 4 // abi.CmdBatch
	maxPartReplyBytes = (abi.MaxReplyBytes-replyHeaderBytes)/MaxBatch - lengthBytes
)

func appendPart(b, part []byte) []byte {
	return append(binary.NativeEndian.AppendUint32(b, uint32(len(part))), part...)
}

// splitParts appends slices of b to parts.
func splitParts(parts [][]byte, b []byte) ([][]byte, error) {
	for len(b) > 0 {
		if len(parts) == MaxBatch {
			return nil, abi.Errorf(unix.E2BIG, "a batch holds at most %d commands", MaxBatch)
		}
		if len(b) < lengthBytes || uint64(binary.NativeEndian.Uint32(b)) > uint64(len(b)-lengthBytes) {
			return nil, abi.Errorf(unix.EINVAL, "part %d of a batch is cut short", len(parts))
		}
		end := lengthBytes + int(binary.NativeEndian.Uint32(b))
		parts, b = append(parts, b[lengthBytes:end:end]), b[end:]
	}
	return parts, nil
}

// IsBatch reports whether a message is a batch.
func IsBatch(msg []byte) bool { return Leads(msg, abi.CmdBatch) }

// Leads reports whether a message begins with a command's number.
func Leads(msg []byte, command abi.Command) bool {
	return len(msg) >= batchHeaderBytes && abi.Command(binary.NativeEndian.Uint32(msg)) == command
}

// Answer runs the command that msg is, or each command of a batch, and returns the data of the reply.
func Answer(msg []byte, run func(command []byte) ([]byte, error)) ([]byte, error) {
	if !IsBatch(msg) {
		return run(msg)
	}
	commands, err := splitParts(make([][]byte, 0, MaxBatch), msg[batchHeaderBytes:])
	var headers [MaxBatch]abi.ReplyHeader
	bodies, size := commands, 0 // each takes its command's place
	for i, command := range commands {
		data, err := run(command)
		if replyHeaderBytes+len(data) > maxPartReplyBytes {
			err = abi.Errorf(unix.EMSGSIZE, "a reply of %d bytes is too long for a batch; send its command alone", len(data))
		}
		headers[i], bodies[i] = replyOf(data, err, maxPartReplyBytes)
		size += lengthBytes + replyHeaderBytes + len(bodies[i])
	}
	replies := make([]byte, 0, size)
	for i, body := range bodies {
		replies = append(appendHeader(binary.NativeEndian.AppendUint32(replies, uint32(replyHeaderBytes+len(body))), headers[i]), body...)
	}
	return replies, err
}
