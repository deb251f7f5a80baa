package abi

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/cause"
)

// The declarations marked c:export are shared with the preload library.
//go:generate go run github.com/roced/roced/internal/cheader ../../preload/daemon/protocol.h

// The client protocol runs over a SOCK_SEQPACKET socket. One connection stands for one open file
// of the kernel: a verbs context, an rdma_cm channel, or a device listing. The client sends a
// Hello and then messages, one at a time; each gets one reply. Numbers are in host order.
//
//c:export
const (
	SocketName    = "verbs.sock" // in the run directory
	SysfsName     = "sys"        // in the run directory: the tree that stands in for /sys
	DefaultRunDir = "/run/roced"
	RunDirEnv     = "ROCED_RUN_DIR"
	TraceEnv      = "ROCED_TRACE" // Hello.Trace, in decimal
	// NamespacesName is in the run directory of a daemon that has a node for each network namespace.
	// Each node's SysfsName is then in there, under the inode number of its namespace.
	NamespacesName = "netns"
	ReadyName      = "ready" // beside such a tree, once it is complete
	// LabSettingsDir exists only in a lab. Each link in it has the name and the value of one of roced's variables.
	LabSettingsDir = "/etc/roced-lab"

	ProtocolMagic   = 0x64636f72 // "rocd"
	ProtocolVersion = 3          // raised by every change to what clients and the daemon share

	// LastReleaseOfVersion1 stands in for the release of a peer with that version, which does not tell it.
	LastReleaseOfVersion1 = "0.0.0+272.gc470adf"

	MaxCommandBytes = 4096
	MaxReplyBytes   = 49152
	MaxFiles        = 1 + MaxWorkers // descriptors in one message: the ring file and an eventfd per worker
)

// FileKind says what a connection stands for.
type FileKind uint32

//c:export
const (
	// FileVerbs is /dev/infiniband/uverbsN. The Hello names the device and carries the client's
	// /proc/self/mem and /proc/self/maps, or no descriptor if it registers only shared regions.
	// The Welcome carries the ring file, then one eventfd for each worker.
	FileVerbs FileKind = 1 + iota
	// FileCM is /dev/infiniband/rdma_cm, with the commands of rdma_user_cm.h. The Welcome carries
	// one descriptor, to be polled and never read: it is readable while an event waits, and hangs
	// up when the daemon goes. GET_EVENT never blocks; it fails with EAGAIN.
	FileCM
	// FileList takes only CmdListDevices and CmdDescribeDevice.
	FileList
)

// Identity begins a Hello, and keeps its layout in every later version of the protocol.
// The daemon refuses any version but its own with EPROTONOSUPPORT.
type Identity struct {
	Magic   uint32
	Version uint32
	Release [64]byte // padded with zeros
}

// Hello opens a connection.
//
//c:export
type Hello struct {
	Identity
	// Canary is 0, or the address of a private, writable page that the client has mapped at random,
	// never uses, and does not pass on to a forked child. The daemon tells that address space
	// from any other by the page, and can then copy by PID.
	Canary uint64
	Trace  uint64 // 0, or the token of a trace that the client is to be part of
	Kind   FileKind
	_      uint32
	Device [64]byte // FileVerbs only; padded with zeros
}

// Welcome is the data of the reply to a Hello.
//
//c:export
type Welcome struct {
	// Token names this connection. MIGRATE_ID takes the old channel's token in its fd field.
	Token uint32
}

// ReplyHeader leads every reply. Data follows it, and the rest of the message is the error's text.
// The data is what the kernel would write at the command's response pointer, which is ignored.
// EINPROGRESS says that the command is still waiting: the client repeats it until it gets another reply.
//
//c:export
type ReplyHeader struct {
	Errno   uint32
	DataLen uint32
}

// roced's own commands. They are framed like the kernel's plain ones.
//
//c:export
const (
	// CmdListDevices replies with a JSON array of device names.
	CmdListDevices Command = 0xc0 + iota
	// CmdDescribeDevice takes a DescribeDeviceCmd and replies with a DeviceInfo in JSON.
	// Ask again after a GID_CHANGE event.
	CmdDescribeDevice
	// CmdRegSharedMR takes a RegSharedMRCmd with a sealed memfd, and replies with a RegMRResp.
	CmdRegSharedMR
	// CmdDestroyCompChannel takes a HandleCmd. It stands for closing the channel's descriptor.
	CmdDestroyCompChannel
	// CmdLocateRange takes a LocateRangeCmd and replies with a LocateRangeResp. It is the daemon's
	// half of a prefetch.
	CmdLocateRange
	// CmdWatch takes nothing. Its reply brings a watch (see package cause) on the QPs that are made afterwards.
	CmdWatch Command = 0xc8
	// CmdAskFault takes an AskFaultCmd and replies with an AskFaultResp. See Doorbells.Faulty.
	CmdAskFault Command = 0xc9
	// CmdQPFailure takes a HandleCmd. It is refused with the cause for which that QP last failed, if it has.
	CmdQPFailure Command = 0xca
	// CmdJoin carries a socket, on which a forked child then sends a Hello to use the same file.
	// It has no sizes after it, and gets no reply.
	CmdJoin Command = 0xc7
	// CmdLinger takes a HandleCmd. If the client goes without destroying that QP, the daemon keeps the QP
	// and its rdma_cm connection until its sends have completed, for LingerTime at most.
	// Only sends from shared regions can complete then.
	CmdLinger Command = 0xcd
	// CmdNoteCore is followed by the core, in 32 bits, from which the client gives its next commands.
	// It has no sizes after it, and gets no reply.
	CmdNoteCore Command = 0xce
)

// LingerTime bounds the effect of CmdLinger.
const LingerTime = time.Minute

// ProgramVerb is a verb that a client carries out by itself.
type ProgramVerb uint32

// The verbs, in the order of fault.ProgramVerbs.
//
//c:export program_verb
const (
	VerbPostSend ProgramVerb = iota
	VerbPostRecv
	VerbPostSRQRecv
	VerbPollCQ
	VerbReqNotifyCQ
)

// AskFaultCmd announces a call of a verb on a QP, an SRQ or a CQ.
//
//c:export
type AskFaultCmd struct {
	Verb   ProgramVerb
	Handle uint32
}

// AskFaultResp has the errno with which that call is to fail, or 0.
type AskFaultResp struct{ Errno uint32 }

// LocateRangeCmd names a range of an on-demand region, which must allow Access.
//
//c:export
type LocateRangeCmd struct {
	Addr                           uint64
	Length, LKey, PDHandle, Access uint32
}

// LocateRangeResp is where the range lies in the client's memory.
type LocateRangeResp struct{ Addr uint64 }

// DescribeDeviceCmd names a device.
type DescribeDeviceCmd struct{ Device [64]byte }

// RegSharedMRCmd registers a region, some or all of whose pages are those of the attached file.
//
//c:export
type RegSharedMRCmd struct {
	RegMRCmd `c:"struct ib_uverbs_reg_mr"`
	SharedPages
}

// SharedPages says that the client's addresses from SharedAddr on, for SharedLength bytes, are a mapping of a file at SharedOffset.
type SharedPages struct{ SharedOffset, SharedAddr, SharedLength uint64 }

// DeviceInfo describes a device and its one port.
type DeviceInfo struct {
	Name   string `json:"name"`
	Netdev string `json:"netdev"`
	// Hardware marks a kernel device: open it through the system's libibverbs, not through roced.
	Hardware bool   `json:"hardware"`
	GUID     uint64 `json:"guid"`
	Active   bool   `json:"active"`
	MTU      int    `json:"mtu"` // the active RoCE MTU, in bytes
	GIDs     []GID  `json:"gids"`
}

// GID is a used entry of a GID table.
type GID struct {
	Index   int        `json:"index"`
	Addr    netip.Addr `json:"addr"`   // unmapped, no zone
	Netdev  string     `json:"netdev"` // the link itself, or a VLAN above it
	Ifindex int        `json:"ifindex"`
}

// Error is a refused command: the errno that the kernel would give, and the cause in words.
type Error struct {
	Errno unix.Errno
	Text  string
	Cause *cause.Cause // may be nil
}

// Errorf makes an *Error.
func Errorf(errno unix.Errno, format string, args ...any) error {
	return &Error{Errno: errno, Text: fmt.Sprintf(format, args...)}
}

func (e *Error) Error() string {
	if e.Text == "" {
		return e.Errno.Error()
	}
	return e.Text
}

// Unwrap gives the errno, and the cause if there is one.
func (e *Error) Unwrap() []error {
	if e.Cause == nil {
		return []error{e.Errno}
	}
	return []error{e.Errno, e.Cause}
}

// Pad pads a name for a Hello or a DescribeDeviceCmd.
func Pad(name string) (padded [64]byte) {
	copy(padded[:], name)
	return padded
}

// Marshal lays structs of this package end to end, as C does. Nil parts are left out.
func Marshal(parts ...any) []byte {
	pieces := make([][]byte, 0, 4)
	for _, part := range parts {
		piece := flatBytes(part)
		if piece == nil && part != nil {
			var err error
			piece, err = binary.Append(nil, binary.NativeEndian, part)
			if err != nil {
				panic(err) // only a type with no fixed size does this, whatever the input
			}
		}
		pieces = append(pieces, piece)
	}
	return slices.Concat(pieces...)
}

// Unmarshal fills the structs that parts point to from the start of b. It fails with ENOSPC, as the
// kernel does, if b is too short.
func Unmarshal(b []byte, parts ...any) error {
	for _, part := range parts {
		if flat := flatBytes(part); flat != nil && len(flat) <= len(b) {
			b = b[copy(flat, b):]
			continue
		}
		n, err := binary.Decode(b, binary.NativeEndian, part)
		if err != nil {
			return Errorf(unix.ENOSPC, "message too short: %T needs %d bytes and has %d", part, binary.Size(part), len(b))
		}
		b = b[n:]
	}
	return nil
}
