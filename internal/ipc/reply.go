package ipc

import (
	"encoding/binary"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

const replyHeaderBytes = 8

// replyOf returns a reply's header and the rest. It cuts an error's text to fit the room.
func replyOf(data []byte, err error, room int) (abi.ReplyHeader, []byte) {
	if err == nil {
		return abi.ReplyHeader{DataLen: uint32(len(data))}, data
	}
	errno, text := unix.EIO, err.Error()
	errors.As(err, &errno)
	return abi.ReplyHeader{Errno: uint32(errno)}, []byte(text[:min(len(text), room-replyHeaderBytes)])
}

func appendHeader(b []byte, h abi.ReplyHeader) []byte {
	return binary.NativeEndian.AppendUint32(binary.NativeEndian.AppendUint32(b, h.Errno), h.DataLen)
}

// AppendReply adds the reply to a command. An error that wraps no errno is sent as EIO.
func AppendReply(b, data []byte, err error) []byte {
	h, rest := replyOf(data, err, abi.MaxReplyBytes)
	return append(appendHeader(b, h), rest...)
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
		return nil, &abi.Error{Errno: unix.Errno(h.Errno), Text: string(b[h.DataLen:])}
	}
	return b[:h.DataLen], nil
}
