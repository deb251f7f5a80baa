package ipc

import (
	"encoding/binary"
	"encoding/json"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
)

const replyHeaderBytes = 8

// AppendReply adds the reply to a command. An error that wraps no errno is sent as EIO. The data of a
// refusal is its cause in JSON, if it has one and that leaves half of the room. The text is cut to fit.
func AppendReply(b, data []byte, err error) []byte {
	var errno unix.Errno
	var text string
	if err != nil {
		errno, text, data = unix.EIO, err.Error(), nil
		errors.As(err, &errno)
		if c, ok := errors.AsType[*cause.Cause](err); ok {
			if encoded, _ := json.Marshal(c); len(encoded) <= abi.MaxReplyBytes/2 {
				data = encoded
			}
		}
		text = text[:min(len(text), abi.MaxReplyBytes-replyHeaderBytes-len(data))]
	}
	b = binary.NativeEndian.AppendUint32(b, uint32(errno))
	b = binary.NativeEndian.AppendUint32(b, uint32(len(data)))
	return append(append(b, data...), text...)
}

// ParseReply returns a reply's data, which aliases b, or its *Error.
func ParseReply(b []byte) ([]byte, error) {
	if len(b) < replyHeaderBytes {
		return nil, abi.Errorf(unix.EPROTO, "a reply of %d bytes has no room for its header", len(b))
	}
	h := abi.ReplyHeader{Errno: binary.NativeEndian.Uint32(b), DataLen: binary.NativeEndian.Uint32(b[4:])}
	b = b[replyHeaderBytes:]
	if uint64(h.DataLen) > uint64(len(b)) {
		return nil, abi.Errorf(unix.EPROTO, "reply announces %d bytes and has %d", h.DataLen, len(b))
	}
	if h.Errno != 0 {
		refusal := &abi.Error{Errno: unix.Errno(h.Errno), Text: string(b[h.DataLen:])}
		if json.Unmarshal(b[:h.DataLen], &refusal.Cause) != nil {
			refusal.Cause = nil
		}
		return nil, refusal
	}
	return b[:h.DataLen], nil
}
