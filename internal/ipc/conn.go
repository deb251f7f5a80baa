package ipc

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/version"
)

// ErrDisconnected is wrapped by the errors of a Conn whose other end has gone.
var ErrDisconnected = abi.Errorf(unix.EIO, "the connection to roced is lost")

// Conn is the client's end of a connection. Its methods are safe from any goroutine.
type Conn struct {
	abi.Welcome

	sock *Socket
	mu   sync.Mutex // one message at a time
	buf  []byte
}

// Options say which file to open. abi.FileKind says what goes in Files.
type Options struct {
	Kind   abi.FileKind
	Device string
	Files  []*os.File
	Canary uint64 // as in abi.Hello
}

// repeatAfter is how soon a command that is still waiting in the daemon is sent again.
const repeatAfter = time.Millisecond

// Open opens a file on a connected socket ("unixpacket"), which it takes over, also on failure.
// It returns the Welcome's descriptors.
func Open(sock *net.UnixConn, o Options) (*Conn, []int, error) {
	c := &Conn{sock: NewSocket(sock), buf: make([]byte, abi.MaxReplyBytes)}
	identity := abi.Identity{Magic: abi.ProtocolMagic, Version: abi.ProtocolVersion, Release: abi.Pad(version.String())}
	trace, _ := strconv.ParseUint(os.Getenv(abi.TraceEnv), 10, 64) // as a rule there is none
	hello := abi.Marshal(abi.Hello{Identity: identity, Trace: trace, Kind: o.Kind, Canary: o.Canary, Device: abi.Pad(o.Device)})
	var send []int
	for _, f := range o.Files {
		send = append(send, int(f.Fd()))
	}
	data, fds, err := c.Exchange(hello, send...)
	if err == nil {
		err = abi.Unmarshal(data, &c.Welcome)
	} else if errors.Is(err, unix.EPROTONOSUPPORT) && strings.Contains(err.Error(), "roced speaks 1;") {
		err = VersionError(abi.ProtocolVersion, version.String(), 1, "")
	}
	if err != nil {
		CloseFDs(fds)
		_ = sock.Close()
		return nil, nil, err
	}
	return c, fds, nil
}

// VersionError refuses a client whose protocol version is not the daemon's.
func VersionError(client uint32, clientRelease string, daemon uint32, daemonRelease string) error {
	describe := func(protocol uint32, release string) string {
		if protocol == 1 {
			release = abi.LastReleaseOfVersion1 + " or earlier"
		}
		return fmt.Sprintf("release %s (protocol %d)", release, protocol)
	}
	remedy := "use the rocectl and preload library of the daemon's release, and rebuild Go programs with that release"
	if client > daemon {
		remedy = "upgrade roced to the client's release, and restart it"
	}
	return abi.Errorf(unix.EPROTONOSUPPORT, "the client is from %s, and the daemon from %s; %s",
		describe(client, clientRelease), describe(daemon, daemonRelease), remedy)
}

// Exchange sends a message as it is, and returns the reply's data and descriptors.
// While the command waits in the daemon, other goroutines can give theirs.
func (c *Conn) Exchange(msg []byte, send ...int) (data []byte, fds []int, err error) {
	for {
		data, fds, err = c.exchangeOnce(msg, send)
		if !errors.Is(err, unix.EINPROGRESS) {
			return data, fds, err
		}
		time.Sleep(repeatAfter)
	}
}

func (c *Conn) exchangeOnce(msg []byte, send []int) (data []byte, fds []int, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	err = WriteMessage(c.sock, msg, send...)
	if err == nil {
		msg, fds, err = ReadMessage(c.sock, c.buf)
	}
	if _, refused := errors.AsType[*abi.Error](err); refused {
		return nil, nil, err
	} else if err != nil {
		return nil, nil, fmt.Errorf("%w: %w", ErrDisconnected, err)
	}
	data, err = ParseReply(msg)
	if err != nil {
		CloseFDs(fds)
		return nil, nil, err
	}
	return bytes.Clone(data), fds, nil
}

// Call runs a verbs command. resp points to the kernel's response struct and then, where the
// command has it, to rxe's.
func (c *Conn) Call(cmd abi.Command, req any, resp ...any) error {
	fds, err := c.CallFDs(cmd, nil, req, resp...)
	CloseFDs(fds)
	return err
}

// CallFDs is Call for the commands that send or return descriptors.
func (c *Conn) CallFDs(cmd abi.Command, send []int, req any, resp ...any) ([]int, error) {
	data, fds, err := c.Exchange(abi.MarshalCommand(cmd, req, resp...), send...)
	if err == nil {
		err = abi.Unmarshal(data, resp...)
	}
	if err != nil {
		CloseFDs(fds)
		return nil, err
	}
	return fds, nil
}

// Describe returns a device's present state. It works on FileList and FileVerbs.
func (c *Conn) Describe(device string) (abi.DeviceInfo, error) {
	var info abi.DeviceInfo
	err := c.callJSON(abi.CmdDescribeDevice, abi.DescribeDeviceCmd{Device: abi.Pad(device)}, &info)
	return info, err
}

// Devices describes every device. It works on FileList and FileVerbs.
func (c *Conn) Devices() ([]abi.DeviceInfo, error) {
	var names []string
	if err := c.callJSON(abi.CmdListDevices, nil, &names); err != nil {
		return nil, err
	}
	var devices []abi.DeviceInfo
	for _, name := range names {
		info, err := c.Describe(name)
		if errors.Is(err, unix.ENODEV) {
			continue // removed since the listing
		} else if err != nil {
			return nil, err
		}
		devices = append(devices, info)
	}
	return devices, nil
}

func (c *Conn) callJSON(cmd abi.Command, req, resp any) error {
	data, fds, err := c.Exchange(abi.MarshalCommand(cmd, req))
	CloseFDs(fds)
	if err != nil {
		return err
	}
	return json.Unmarshal(data, resp)
}

// Close ends the connection, and with it everything that was made through it.
func (c *Conn) Close() error { return c.sock.Close() }
